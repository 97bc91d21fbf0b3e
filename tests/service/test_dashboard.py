"""In headless Chromium, over PostgreSQL, Redis and a separate worker, with tokens on."""

import io
import json
import re
import shutil
import signal
import zipfile
from contextlib import ExitStack, closing

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.making import assert_close, conv, gemv, matmul, problem, span
from tests.needs import require
from tests.service.filing import file_record
from tests.service.fleet import Fleet
from tests.service.scripted import ScriptedWorker, kernel
from tests.service.servers import Redis, Service, free_port
from warptune import api, parse_workload
from warptune_service.store import searching
from warptune_service.store.database import Database, now
from warptune_service.store.tables import leader

MARKUP = "<img src=x onerror=alert(1)>"
NO_WORKER = "cuda"  # a task for it waits
LAYER = gemv(1, 48, 64, "float32", bias=True)
WINOGRAD = conv(8, 16, 16, padding=1, algorithm="winograd")


@pytest.fixture(scope="module")
def service(postgres):
    """Records 1 and 2 are of one layer, 3 differs in its constants, and 4 has several kernels."""
    location = postgres.new_database()
    with closing(Database(location)) as database:
        quiet = {"timed_from": "memory", "exact": True, "default_latency_us": 30.0}
        file_record(database, LAYER, 10.0, **quiet)
        file_record(database, LAYER, 20.0, disturbed=True, timed_from="cache")
        file_record(database, gemv(1, 48, 64, "float32", bias=True, constants=[]), 15.0)
        file_record(database, WINOGRAD, 5.0, "emulator:sm_80", algorithm="winograd")
    with closing(Redis()) as redis, ExitStack() as exits:
        fleet = Fleet(location, redis, exits, WARPTUNE_LEASE_S="60")
        fleet.attach()
        yield fleet.service


@pytest.fixture(scope="module")
def browser():
    program = require(shutil.which("chromium") or shutil.which("chromium-browser"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-sandbox"])


@pytest.fixture
def tab(browser):
    """Fails on a script's error, a breach of the page's policy, or a request to elsewhere."""
    expect.set_options(timeout=90_000)
    page, troubles = browser.new_page(), []
    page.set_default_timeout(90_000)
    page.on("pageerror", troubles.append)
    page.on("console", lambda line: "Content Security" in line.text and troubles.append(line.text))
    page.on("request", lambda sent: "//127.0.0.1:" in sent.url or troubles.append(sent.url))
    yield page
    page.close()
    assert troubles == []


@pytest.fixture
def page(tab, service):
    return signed_in(tab, service)


def signed_in(page, service, token="submit-secret"):
    page.goto(service.url)
    expect(page.get_by_text("This service needs a token.")).to_be_visible()
    page.get_by_label("Token").fill(token)
    press(page, "Sign in")
    expect(page.get_by_role("heading", name="Tasks")).to_be_visible()
    return page


def go(page, path):
    page.evaluate("path => location.hash = `#/${path}`", path)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    button(page, name).click()


def shows(page, *texts):
    for text in texts:
        expect(page.locator("#app")).to_contain_text(text)


def fill_form(page, work, target, trials=""):
    page.get_by_role("navigation").get_by_role("link", name="Submit").click()
    page.get_by_label("Workload").fill(json.dumps(work))
    page.get_by_label("Target").select_option(target)
    page.get_by_label("Trials").fill(str(trials))


def typed(page):
    return json.loads(page.get_by_label("Workload").input_value())


def cpu_key(service):
    return next(each["key"] for each in service.items("/v1/devices") if each["kind"] == "cpu")


def test_a_task_goes_from_the_form_to_a_kernel_that_its_own_lines_load(
    page, service, tmp_path, monkeypatch
):
    workload = gemv(span(1, 2), 32, 64, "float32", bias=True)
    fill_form(page, workload.to_json(), cpu_key(service), trials=1)
    page.get_by_label("Time limit").fill("900.5")
    button(page, "Tune").dblclick()
    shows(page, "lookups give this", "1 asked for, but every bucket", "the mean of 2 buckets")
    (task,) = (t for t in service.items("/v1/tasks") if t["description"] == workload.describe())
    assert task["time_limit_s"] == 900.5
    expect(page.get_by_role("heading", level=3)).to_have_text(task["buckets"])
    page.get_by_label("Sizes").select_option("1")
    expect(page.get_by_role("img", name="Trials").locator("circle")).to_have_count(1)

    with page.expect_download() as download:
        press(page, "Download")
    download.value.save_as(tmp_path / download.value.suggested_filename)
    monkeypatch.chdir(tmp_path)
    names, expected = problem(workload, m=2)
    exec(page.locator(".python").inner_text(), names)
    assert_close(np.asarray(names["out"]), expected, workload)

    service.client.withdraw(task["best"]["id"], "too slow")
    shows(page, "Withdrawn: too slow")
    page.reload()
    page.get_by_role("link", name="Find it").click()
    expect(page.locator(".badge.withdrawn")).to_be_visible()


def test_a_refusal_names_its_cause_and_keeps_the_text(page):
    go(page, "submit")
    for label, text, message in [
        ("Workload", '{"op": "gemv", "n": 1e400, "k": 8}', "n: is too large"),
        ("Workload", "{", "workload: "),
        ("Workload", json.dumps({**LAYER.to_json(), MARKUP: 1}), f"{MARKUP}: unknown field"),
        ("Time limit", "soon", "time limit: must be a number"),
        ("Trials", "1e400", "trials: is too large"),
    ]:
        page.get_by_label(label).fill(text)
        press(page, "Tune")
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.get_by_label(label)).to_have_value(text)
        assert page.locator("img").count() == 0


def test_the_options_edit_the_workload_and_every_example_is_valid(page):
    go(page, "submit")
    press(page, "Gated int4 GEMV")
    page.get_by_label("act_order").check()
    page.get_by_role("combobox", name="residual").select_option("after_activation")
    page.get_by_role("combobox", name="activation", exact=True).select_option("gelu_erf")
    page.get_by_role("combobox", name="out_dtype").select_option("float32")
    page.get_by_label("alpha").fill("0.5")
    page.get_by_label("alpha").blur()
    described = "gptq/128 act_order float16 +alpha=0.5 +gelu_erf gate +residual +out=float32"
    assert parse_workload(typed(page)).describe().endswith(described)
    press(page, "Depthwise convolution")
    page.get_by_label("padding", exact=True).fill("0, 0, 1, 1")
    page.get_by_label("padding", exact=True).blur()
    assert "p0,0,1,1 g144" in parse_workload(typed(page)).describe()
    press(page, "A job")
    assert [parse_workload(each["workload"]).op for each in typed(page)] == ["conv2d", "conv2d"]


def test_a_task_updates_in_place_asks_before_cancelling_and_can_be_edited(page, service):
    task = service.client.submit(matmul(8, 8, 8), NO_WORKER, trials=7)
    go(page, f"tasks/{task.id}")
    press(page, "Cancel")
    press(page, "Keep tuning")
    page.get_by_text("The workload as JSON").click()
    press(page, "Cancel")
    button(page, "Yes, cancel the task").focus()
    for _ in range(2):
        with page.expect_response(re.compile(rf"/v1/tasks/{task.id}\?")):
            pass
    assert service.client.refresh(task).state == "queued"
    page.keyboard.press("Enter")
    expect(page.locator(".badge.cancelled")).to_be_visible()
    expect(page.locator("details pre")).to_be_visible()
    page.get_by_role("link", name="Edit and submit again").click()
    expect(page.get_by_label("Trials")).to_have_value("7")
    assert parse_workload(typed(page)) == task.workload


def test_ticking_an_option_of_an_earlier_workload_is_the_same_as_typing_it(page, service):
    job = service.client.submit_job([(matmul(8, 8, 24), 1)], NO_WORKER)
    (work,) = job.tasks
    go(page, f"submit?job={job.id}")
    expect(page.get_by_label("Name")).to_be_visible()
    assert "constants" not in typed(page)[0]["workload"]
    go(page, f"submit?task={work.id}")
    page.get_by_label("bias").check()
    press(page, "Tune")
    shows(page, "1x8x8x24 nt float32 +bias")
    assert service.client.refresh(work.id + 1).workload == matmul(8, 8, 24, bias=True)


def test_changing_an_option_keeps_the_rest(page):
    quant = {"format": "gptq", "group_size": 32, "act_order": True}
    constants = ["a", "qweight", "scales", "qzeros", "g_idx", "bias"]
    workload = {**LAYER.stated_fields(), "quant": quant, "constants": constants}
    go(page, "submit")
    page.get_by_label("Workload").fill(json.dumps(workload))
    page.get_by_label("bias").uncheck()
    assert typed(page)["constants"] == constants[:-1]
    page.get_by_label("int8 activations").check()
    for format, kept, act_order in [
        ("gptq_v2", constants[:-1], True),
        ("mlc", constants[:3], False),
        ("fp8", constants[:3], False),
        ("awq", constants[:4], False),
        ("none", ["a", "b"], None),
    ]:
        page.get_by_role("combobox", name="quant").select_option(format)
        changed = parse_workload(typed(page))
        assert format == "none" or changed.quant.rounds_activations
        assert (list(changed.constants), changed.quant and changed.quant.act_order) == (
            kept,
            act_order,
        )


def test_a_typed_workload_comes_back_with_back_and_reload(page):
    fill_form(page, {"op": "unfinished"}, "", trials=9)
    page.get_by_role("navigation").get_by_role("link", name="Workers").click()
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(page.get_by_label("Workload")).to_have_value('{"op": "unfinished"}')
        expect(page.get_by_label("Trials")).to_have_value("9")


def test_an_error_never_covers_tune_and_goes_when_the_workload_is_mended(page):
    page.set_viewport_size({"width": 1280, "height": 720})
    fill_form(page, {"op": "gemv", "quant": {"format": "gptq"}}, "")
    press(page, "Tune")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(button(page, "Tune")).to_be_in_viewport(ratio=1)
    alert, tune = page.get_by_role("alert").bounding_box(), button(page, "Tune").bounding_box()
    assert alert["y"] + alert["height"] < tune["y"]
    page.get_by_label("Workload").fill(json.dumps(LAYER.stated_fields()))
    expect(page.get_by_role("alert")).to_have_count(0)


@pytest.fixture
def scripted(tab, tmp_path):
    """A service with no workers but the test's, which dictates the times."""
    broker = f"redis://127.0.0.1:{free_port()}"
    environment = {"WARPTUNE_LEASE_S": "600"}
    with closing(Database(str(tmp_path / "db"))) as database:
        # Holding the lease keeps the service's own coordinator out of it.
        with database.writing() as connection:
            connection.execute(leader.insert().values(id=1, holder="test", seen_at=now() + 600))
        with Service(tmp_path / "db", "--broker", broker, environment=environment) as service:
            tab.goto(service.url)
            yield ScriptedWorker(database)


def submit_job(worker, *workloads):
    items = [api.JobItem(workload=each) for each in workloads]
    return worker.service.submit_job(api.JobRequest(items=items, name="model"))


def downloaded(page, name):
    with page.expect_download() as download:
        press(page, name)
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_after_a_withdrawal_the_time_shown_is_that_of_the_download(tab, scripted):
    job = submit_job(scripted, LAYER)
    slow = scripted.trials(job.tasks[0], {1: 14000})
    fast = scripted.trials(job.tasks[0], {2: 2.4})
    go(tab, "tasks/1")
    expect(tab.locator(".figures")).to_contain_text("2.4 µs")
    scripted.service.withdraw(fast.id, api.Withdrawal(reason="wrong"))
    for path in ("jobs/1", "tasks/1"):
        go(tab, path)
        expect(tab.get_by_role("status")).to_contain_text("was withdrawn")
        expect(tab.locator(".figures")).to_contain_text("14 ms")
        expect(tab.locator(".figures")).not_to_contain_text("2.4 µs")
    assert downloaded(tab, "Download") == (slow.file_name, scripted.service.record_bundle(slow.id))


def test_a_download_of_some_bundles_says_how_many_and_why(tab, scripted):
    job = submit_job(scripted, LAYER, gemv(span(1, 2), 8, 8))
    scripted.trials(job.tasks[0], {1: 5})
    with scripted.database.writing() as connection:
        searching.update(connection, (2, 0), best_us=1.0, best_schedule=kernel(1))
    go(tab, "jobs/1")
    shows(tab, "Download 1 of 2 bundles", "a range gets its record at the end")
    scripted.service.cancel_job(job.id)
    shows(tab, "has no bundle: the best kernels of its range are being checked")
    name, data = downloaded(tab, "Download 1 of 2 bundles")
    assert name == "job-1-1-of-2.zip"
    assert b"are being checked" in zipfile.ZipFile(io.BytesIO(data)).read("MISSING.txt")


def test_the_list_follows_a_cancelled_job_and_shows_no_gain_over_a_disturbed_time(tab, scripted):
    job = submit_job(scripted, LAYER, matmul(8, 8, 8))
    with scripted.database.writing() as connection:
        searching.update(connection, (1, 0), default_schedule=kernel(1))
    scripted.trials(job.tasks[0], {1: 14000}, disturbed=True)
    quiet = scripted.trials(job.tasks[0], {2: 7})
    scripted.service.cancel_job(job.id)
    go(tab, "jobs")
    row = tab.get_by_role("row").filter(has_text="model")
    expect(row).to_contain_text(re.compile(r"7 µsfor 1 of 2 workloads1\.00"))
    scripted.service.withdraw(quiet.id, api.Withdrawal(reason="wrong"))
    expect(row).to_contain_text("14 ms")


def test_a_search_finds_that_shape_or_type_and_no_other(tab, scripted):
    for workload in (matmul(8, 8, 8, "bfloat16"), matmul(128, 8, 80, "float16")):
        file_record(scripted.database, workload)
    go(tab, "records")
    for words, found in [
        ("8x8x8", "1x8x8x8"),
        ("float16", "x80"),
        ("bf16", "1x8x8x8"),
        ("fp16", "x80"),
    ]:
        tab.get_by_label("Shape or words").fill(words)
        expect(tab.locator("tbody tr")).to_have_text([re.compile(found)])


def test_progress_goes_on_while_a_menu_has_the_focus(page, service):
    task = service.client.submit(gemv(span(1, 8), 8, 8), NO_WORKER)
    go(page, f"tasks/{task.id}")
    page.get_by_label("Sizes").click()
    service.client.cancel(task)
    expect(page.locator(".badge.cancelled")).to_be_visible()
    expect(page.get_by_label("Sizes")).to_be_focused()


def test_records_are_searched_sorted_counted_and_told_apart(page):
    go(page, "records")
    page.get_by_label("Shape or words").press_sequentially("48x64 gemv")
    shows(page, "3 records")
    rows = page.locator("tbody tr")
    press(page, "Time")
    expect(rows).to_contain_text(["10 µs", "15 µs", "20 µs"])
    expect(rows).to_contain_text(["constants: b, bias", "constants: none", "disturbed"])
    expect(rows.first).to_contain_text("lookups give this")
    expect(rows.last).to_contain_text("another is preferred")
    press(page, "Time ↑")
    expect(rows).to_contain_text(["20 µs", "15 µs", "10 µs"])
    page.get_by_label("Operator").select_option("conv2d")
    shows(page, "No record matches")


def test_a_record_says_what_it_passed_and_is_withdrawn_and_restored(page):
    go(page, "records/2")
    shows(page, "Disturbed.", "timed from the cache", "gives record 1, at 10 µs")
    page.get_by_role("link", name="record 1", exact=True).click()
    shows(page, "Exact.", "3.00×", "1.0e-7 against a float64 reference, and the bound is 1.0e-4")  # noqa: RUF001
    press(page, "Withdraw")
    page.get_by_label("Reason").fill(MARKUP)
    press(page, "Withdraw this record")
    shows(page, f"Withdrawn: {MARKUP}", "A lookup of this workload gives record")
    press(page, "Restore")
    shows(page, "lookups give this")


def test_a_record_of_several_kernels_shows_their_split_and_their_shared_memory(page, service):
    kernels = service.http.get("/v1/records/4/code").json()["kernels"]
    go(page, "records/4")
    shows(page, f"split into {len(kernels)} kernels", "merged into one allocation", "Emulated.")
    merged = max(kernels, key=lambda each: each["unmerged_bytes"] - each["shared_bytes"])
    saved = merged["unmerged_bytes"] - merged["shared_bytes"]
    shows(page, f"Merging saved {saved:,} of", "reusing the bytes of")
    bars = page.get_by_role("group", name="Shared memory").first.locator(".bar")
    widest = max(each.bounding_box()["width"] for each in bars.locator("i").all())
    assert widest > bars.first.bounding_box()["width"] / 4


def test_the_page_follows_the_tokens_role(tab, service):
    task = service.client.submit(matmul(8, 8, 16), NO_WORKER)
    signed_in(tab, service, "read-secret")
    shows(tab, "read only")
    for path, name in [
        ("submit", "Tune"),
        (f"tasks/{task.id}", "Cancel"),
        ("records/1", "Withdraw"),
    ]:
        go(tab, path)
        expect(button(tab, name)).to_be_disabled()
    press(tab, "Sign out")
    for token, message in [("wrong", "was not accepted"), ("worker-secret", "is for workers")]:
        tab.get_by_label("Token").fill(token)
        press(tab, "Sign in")
        shows(tab, message)


def test_a_frozen_service_gets_a_true_notice(page, service):
    service.popen.send_signal(signal.SIGSTOP)
    try:
        notice = re.compile(r"not answering\. This page is as it was at .* Trying again\.")
        expect(page.get_by_role("alert")).to_have_text(notice)
    finally:
        service.popen.send_signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_no_page_is_wider_than_a_phone(page, service):
    job = service.client.submit_job([(WINOGRAD, 2)], NO_WORKER, name="a_long_name_" * 8)
    page.set_viewport_size({"width": 360, "height": 740})
    paths = ["jobs", "tasks", f"jobs/{job.id}", "records", "records/4", "workers", "submit"]
    for path in paths:
        with page.expect_response(re.compile("/v1/")):
            go(page, path)
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        overflowing = page.evaluate(
            """[document.documentElement, ...document.querySelectorAll(".card")]
               .filter((each) => each.scrollWidth > each.clientWidth).length"""
        )
        assert overflowing == 0, path


def test_without_tokens_there_is_no_signing_in_and_empty_pages_say_what_to_do(tab, tmp_path):
    with Service(tmp_path / "warptune.db") as service:
        tab.goto(service.url)
        for path, text in [
            ("tasks", "No tasks yet"),
            ("jobs", "warptune tune model.onnx"),
            ("records", "No records yet"),
            ("records/7", "there is no record 7"),
            ("nowhere", "there is no such page"),
        ]:
            go(tab, path)
            shows(tab, text)
        go(tab, "submit")
        expect(button(tab, "Tune")).to_be_enabled()
        expect(button(tab, "Sign out")).to_have_count(0)


def test_a_job_from_the_form_keeps_its_total_when_a_task_fails(page, service):
    workloads = matmul(32, 32, 32), matmul(16, 16, 16, "float16", max_error=1e-9)
    items = [{"workload": each.to_json(), "count": 3} for each in workloads]
    fill_form(page, {"items": items, "skipped": [{}]}, cpu_key(service), trials=2)
    page.get_by_label("Name").fill(MARKUP)
    press(page, "Tune")
    expect(page.get_by_role("link", name="Edit and submit again")).to_be_visible()
    shows(page, "for 1 of 2 workloads")
    expect(page.get_by_role("row").filter(has_text="32x32x32")).to_contain_text("100%")
    go(page, "jobs")
    shows(page, "for 1 of 2 workloads")
    page.get_by_role("link", name=MARKUP).click()
    page.get_by_role("link", name="batch_matmul 1x16x16x16").click()
    failure = page.get_by_role("row").filter(has_text="wrong result")
    expect(failure).to_contain_text("against a bound of 1e-09")
