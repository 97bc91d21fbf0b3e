import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import warptune
from tests.making import assert_close, conv, gemv, matmul, problem, span
from tests.service.filing import file_record
from tests.service.servers import WARPTUNE, Process, Service
from tests.waiting import until
from tests.workers.harness import GPU
from warptune.internal.bundle import Bundle
from warptune_service.store.database import Database
from warptune_workers.devices import cpu_device

SMALL = matmul(24, 24, 24)


def count(table):
    if not Path("home/warptune.db").exists():
        return 0
    with closing(sqlite3.connect("home/warptune.db", timeout=30)) as connection:
        made = connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchone()
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] if made else 0


def test_tune_then_best_then_export_and_import(cli):
    done = cli("tune", SMALL.to_json(), "--target", "cpu", "--trials", 5, "-o", "tuned.wtk")
    assert "tuning on cpu-" in done.stderr
    assert done.stdout.endswith("  trials  5, of which none failed\n  wrote   tuned.wtk\n")
    inputs, expected = problem(SMALL)
    assert_close(warptune.load("tuned.wtk")(**inputs), expected, SMALL)
    assert cli("export", "all.zip", "--json") == {"exported": 1}
    assert cli("import", "all.zip", "--db", "other.db", "--json") == {"added": 1, "present": 0}
    found = cli(
        "best", "task.json", "--target", "cpu", "--db", "other.db", "-o", "found.wtk", "--json"
    )
    assert (found["match"], Path("found.wtk").read_bytes()) == (
        "exact",
        Path("tuned.wtk").read_bytes(),
    )
    both = [SMALL.to_json(), matmul(8, 8, 8).to_json()]
    assert "no record on this target" in cli("best", both, "--target", "cpu", status=1).stderr
    found = cli(
        "best", both, "--target", "cpu", "--fallback", "--format", "c", "-o", "kernels", "--json"
    )["items"]
    assert [each["match"] for each in found] == ["exact", "nearest"]
    assert sorted(each.suffix for each in Path("kernels").iterdir()) == [".c", ".c", ".h", ".h"]


@pytest.mark.parametrize("target", ["emulator:sm_80", GPU])
def test_the_same_loop_runs_through_the_cuda_worker(cli, target):
    workloads = [
        matmul(32, 32, 64, "float16").to_json(),
        conv(6, 8, 8, algorithm="winograd").to_json(),
    ]
    for task in cli(
        "tune", workloads, "--target", target, "--trials", 4, "-o", "kernels", "--json"
    )["items"]:
        assert (task["state"], task["trials_by_status"], task["best"]["emulated"]) == (
            "done",
            {"ok": 4},
            target != "cuda",
        )
        assert "kernel.cubin" in Bundle.read(task["files"][0]).files


@pytest.mark.parametrize(
    "how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_an_interrupted_tune_loses_nothing(cli, how):
    Path("task.json").write_text(json.dumps(SMALL.to_json()))
    with Process([*WARPTUNE, "tune", "task.json", "--target", "cpu", "--trials", 12]) as tuning:
        measured = until(lambda: (seen := count("trials")) >= 2 and seen)
        assert tuning.stop(how) == (1 if how == signal.SIGINT else -9)
    assert cli("best", "task.json", "--target", "cpu", "--json")["match"] == "exact"
    assert measured <= count("trials") < 12
    if how == signal.SIGKILL:  # a service takes the orphan up
        with Service("home/warptune.db", environment={"WARPTUNE_LEASE_S": "2"}) as service:
            assert service.client.wait(1, timeout=90).trials_done == 12
            assert (
                cli(
                    "tune",
                    "task.json",
                    "--target",
                    "cpu",
                    "--trials",
                    1,
                    "--server",
                    service.url,
                    "--json",
                )["id"]
                == 2
            )


def test_an_interrupted_range_is_assembled_with_defaults_and_written(cli):
    workload = gemv(span(1, 4), 16, 64, "float32")
    Path("task.json").write_text(json.dumps(workload.to_json()))
    command = [*WARPTUNE, "tune", "task.json", "--target", "cpu", "-o", "kept.wtk", "--json"]
    with Process(command) as tuning:
        until(lambda: count("trials"))
        assert tuning.stop(signal.SIGINT) == 1
        task = json.load(tuning.popen.stdout)
    assert (task["state"], len(task["best"]["schedule"]["buckets"])) == ("cancelled", 3)
    assert task["best"]["latency_us"] == task["latency_us"] > 0
    for m in (1, 2, 3):
        inputs, expected = problem(workload, m=m)
        assert_close(warptune.load("kept.wtk")(**inputs), expected, workload)


FAILING_DRIVER = """
import sys
if "serve(" in " ".join(sys.orig_argv):
    from cuda.bindings import driver
    driver.cuDeviceGetUuid = lambda device: (driver.CUresult.CUDA_ERROR_INVALID_DEVICE, None)
"""


def test_a_device_that_cannot_be_set_up_fails_the_task_with_the_drivers_message(cli, monkeypatch):
    Path("sitecustomize.py").write_text(FAILING_DRIVER)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    done = cli("tune", SMALL.to_json(), "--target", "emulator:sm_80", "--trials", 1, status=1)
    assert "failed: " in done.stderr
    assert "could not be set up: cuDeviceGetUuid: CUDA_ERROR_INVALID_DEVICE" in done.stderr


def test_records_are_listed_withdrawn_restored_and_pruned(cli):
    with closing(Database("home/warptune.db")) as database:
        file_record(database, SMALL, 1.0)
        file_record(database, SMALL, 2.0, disturbed=True)
        file_record(database, matmul(8, 8, 8), 3.0)
    assert "now gives record 2" in cli("withdraw", 1, "--reason", "too slow").stdout
    first, second = cli("records", SMALL.to_json(), "--all").stdout.splitlines()[2:]
    assert (first.split()[0], first.strip().endswith("withdrawn: too slow")) == ("1", True)
    assert (second.split()[:2], second.split()[-1]) == (["2", "*"], "disturbed")
    assert "(disturbed" in cli("best", "task.json", "--target", "cpu").stdout
    assert cli("restore", 1, "--json")["preferred"]
    assert "would delete 0 finished batches" in cli("prune", "--dry-run").stdout


@pytest.mark.parametrize(
    "command", [["tune", "--trials", 1], ["best", "--fallback"], ["build"]], ids=lambda c: c[0]
)
def test_an_output_that_ends_in_a_slash_is_a_folder(cli, command):
    cli(*command, [SMALL.to_json()], "--target", "cpu", "-o", "kernels/")
    (file,) = Path("kernels").iterdir()
    assert warptune.load(file).workload == SMALL


def test_help_shows_no_type_for_a_flag(cli):
    shown = cli("tune", "--help").stdout
    assert "--json" in shown
    assert "bool" not in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["tune", [SMALL.to_json(), {**SMALL.to_json(), "kk": 1}]],
            "[1].kk: unknown field; did you mean k?",
        ),
        (["tune", SMALL.to_json(), "--trials", 0], "trials: "),
        (["tune", SMALL.to_json(), "--target", "sm_80"], "on offer: "),
        (["tune", SMALL.to_json(), "-o", "task.json/x.wtk"], "output: task.json is a file"),
        (["tune", SMALL.to_json(), "--dtype", "float16"], "dtype: applies only to a model"),
        (["tune", "absent.json"], "absent.json: No such file"),
        (["best", SMALL.to_json(), "--db", "task.json"], "db: "),
        (
            [
                "build",
                SMALL.to_json(),
                "--target",
                "cpu",
                "-o",
                "x",
                "--schedule",
                '{"template": "cpu_matmul", "knobs": {"rows": 99}}',
            ],
            "knobs.rows: 99",
        ),
    ],
)
def test_bad_input_gives_status_2_and_stores_nothing(cli, arguments, message):
    assert message in cli(*arguments, status=2).stderr
    assert count("tasks") == 0


def test_build_takes_a_sample_or_a_schedule_and_warns_once_of_an_unknown_limit(cli):
    workload, target = (
        gemv(span(1, 2), 128, 128).to_json(),
        '{"kind": "cuda", "max_threads_per_block": 1024}',
    )
    done = cli("build", workload, "--target", target, "--sample", 3, "-o", "sampled.wtk")
    assert done.stderr.count("warning") == 1
    schedule = json.dumps({"buckets": Bundle.read("sampled.wtk").manifest.schedules})
    cli("build", workload, "--target", target, "--schedule", schedule, "-o", "again.wtk", "--json")
    assert Path("again.wtk").read_bytes() == Path("sampled.wtk").read_bytes()


def test_check_prints_launches_shared_maps_and_the_ir(cli):
    done = cli(
        "check",
        conv(6, 8, 8, algorithm="winograd").to_json(),
        "--target",
        "sm_80",
        "--samples",
        2,
        "--dump-ir",
    )
    assert done.stdout.count(": ok, error") == 2
    assert "kernel transform_weights: 1 blocks of 128 threads, 0 shared bytes" in done.stdout
    assert " a_tile\n" in done.stdout
    assert all(
        f"=== after {name}" in done.stderr for name in ("split", "merge_shared", "insert_barriers")
    )


def test_doctor_names_what_is_missing(cli, monkeypatch):
    assert cli("doctor", "--json")["ok"]
    monkeypatch.setenv("CC", "absent-cc")
    assert (
        "FAILED C compiler: no C compiler: install one as absent-cc"
        in cli("doctor", status=1).stdout
    )


def test_shell_completion():
    environment = {
        "_WARPTUNE_COMPLETE": "complete_bash",
        "COMP_WORDS": "warptune tune --ti",
        "COMP_CWORD": "2",
    }
    done = subprocess.run(
        [sys.executable, "-m", "warptune_service"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["--time-limit"]


def test_a_result_is_a_few_labelled_lines(cli):
    with closing(Database()) as database:
        limit = {"limit_us": 1.0, "limited_by": "arithmetic", "timed_from": "cache"}
        file_record(database, SMALL, 2.0, default_latency_us=3.0, **limit)
    assert cli("best", SMALL.to_json(), "--target", "cpu", "-o", "x.wtk").stdout.splitlines() == [
        "batch_matmul 1x24x24x24 nt float32",
        "  match   exact, record 1",
        f"  device  {cpu_device().key}",
        "  time    2.00 us (from cache)",
        "  gain    1.50x as fast as the default schedule",
        "  speed   50% of the device's measured arithmetic limit",
        "  error   1.0e-07, of 1.0e-04 allowed",
        "  wrote   x.wtk",
    ]


def test_a_table_of_records_has_the_newest_and_says_that_there_are_more(cli):
    with closing(Database()) as database:
        for _ in range(52):
            file_record(database, SMALL)
        file_record(database, SMALL, target="emulator:sm_80")
    done = cli("records", "--target", "CPU")
    assert [int(line.split()[0]) for line in done.stdout.splitlines()[2:]] == list(range(3, 53))
    assert "--limit 0 lists them all" in done.stderr
    assert len(cli("records", "--json")["items"]) == 53
    with Service("home/warptune.db") as service:
        shown = cli("records", "--server", service.url, "--target", "cpu", "--limit", 2, "--json")
    assert [each["id"] for each in shown["items"]] == [51, 52]
