"""In headless Chromium, with tokens on."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.making import matmul
from tests.needs import require
from tests.service.servers import TOKENS, Service
from warptune.internal.bundle import Bundle

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(
        tmp_path_factory.mktemp("dashboard") / "warptune.db", environment=TOKENS
    ) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    program = require(shutil.which("chromium") or shutil.which("chromium-browser"), "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-sandbox"])


@pytest.fixture
def page(browser, service):
    expect.set_options(timeout=90_000)
    page, troubles = browser.new_page(), []
    page.on("pageerror", troubles.append)
    page.on(
        "console",
        lambda line: "Content Security Policy" in line.text and troubles.append(line.text),
    )
    page.on("request", lambda sent: service.url in sent.url or troubles.append(sent.url))
    page.goto(service.url)
    expect(page.get_by_text("This service needs a token.")).to_be_visible()
    page.get_by_label("Token").fill("submit-secret")
    page.get_by_role("button", name="Use this token").click()
    expect(page.get_by_role("heading", name="Tasks")).to_be_visible()
    yield page
    page.close()
    assert troubles == []


def visit(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def test_empty_pages_say_what_to_do(page):
    for name, advice in [
        ("Jobs", "warptune tune model.onnx"),
        ("Records", "No records yet"),
        ("Tasks", "No tasks yet"),
    ]:
        visit(page, name)
        expect(page.locator(".empty")).to_contain_text(advice)
    visit(page, "Workers")
    expect(page.get_by_role("row").filter(has_text="emulator:sm_80")).to_contain_text("emulated")


def test_a_task_goes_from_the_form_to_a_download(page):
    workload = matmul(32, 32, 64, "float16")
    visit(page, "Submit")
    page.get_by_label("Workload").fill(json.dumps({**workload.to_json(), MARKUP: 1}))
    page.get_by_role("button", name="Tune").click()
    expect(page.locator("form .error")).to_contain_text(f"workload.{MARKUP}: unknown field")
    page.get_by_label("Workload").fill(json.dumps(workload.to_json()))
    page.get_by_label("Target").select_option("emulator:sm_80")
    page.get_by_label("Trials").fill("10")
    page.get_by_role("button", name="Tune").click()
    expect(page.locator(".badge.done")).to_be_visible()
    expect(page.get_by_role("img", name="Trials").locator("circle")).to_have_count(10)
    expect(page.get_by_role("img", name="Predictions").locator("circle")).to_have_count(2)
    expect(page.get_by_role("img", name="Shared memory")).to_contain_text("a_tile")
    expect(page.locator("main")).to_contain_text("% of 163 KiB")
    page.get_by_text("kernel.cu").click()
    expect(page.locator("pre")).to_contain_text("mma.sync")
    visit(page, "Records")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").last.click()
    assert Bundle.read(download.value.path()).manifest.workload == workload
    page.get_by_label("Operator").select_option("gemv")
    expect(page.locator(".empty")).to_contain_text("No record matches")


def test_a_jobs_name_is_text_and_its_failures_are_counted_by_kind(page, service):
    service.client.submit_job(
        [(matmul(16, 16, 16, "float16", max_error=1e-9), 2)], "cpu", trials=2, name=MARKUP
    )
    visit(page, "Jobs")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator(".badge.failed").first).to_be_visible()
    assert page.locator("img").count() == 0
    page.get_by_role("link", name="batch_matmul 1x16x16x16").click()
    expect(page.get_by_role("row").filter(has_text="wrong result")).to_contain_text(
        "against a bound of 1e-09"
    )
