import itertools
import stat
from contextlib import closing

import httpx
import pytest
from fastapi.testclient import TestClient

from tests.making import ROOT, matmul
from tests.service.servers import TOKENS, Service, free_port
from warptune import Client, InputError
from warptune.internal.http import IMPORT_PATH, open_http
from warptune.internal.secret import ensure_secret, secret_path
from warptune_service.api.access import Tokens
from warptune_service.api.app import create_app
from warptune_service.store import work
from warptune_service.store.database import Database
from warptune_service.tuning_service import TuningService


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    broker = f"redis://127.0.0.1:{free_port()}"
    with Service(
        tmp_path_factory.mktemp("access") / "warptune.db", "--broker", broker, environment=TOKENS
    ) as running:
        yield running
        running.stop()
        assert "secret" not in running.log


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("GET", "/v1/tasks", {"read", "submit"}),
        ("GET", "/metrics", {"read", "submit"}),
        ("GET", "/v1/records/1/bundle", {"read", "submit"}),
        ("POST", "/v1/records/lookup", {"read", "submit"}),
        ("POST", "/v1/tasks", {"submit"}),
        ("POST", "/v1/jobs", {"submit"}),
        ("POST", "/v1/tasks/1/cancel", {"submit"}),
        ("POST", "/v1/records/import", {"worker"}),
        ("POST", "/internal/report", {"worker"}),
    ],
)
def test_each_token_opens_only_its_own_routes(service, method, path, allowed):
    def status(authorization):
        return httpx.request(
            method,
            service.url + path,
            headers={"Authorization": authorization} if authorization else {},
        ).status_code

    assert [
        status(each)
        for each in (None, "Bearer wrong", "Bearer", "Basic submit-secret", b"Bearer \xe9")
    ] == [401] * 5
    answers = {role: status(f"Bearer {role}-secret") for role in ("read", "submit", "worker")}
    assert {role for role, code in answers.items() if code != 403} == allowed
    assert all(code < 500 and code != 401 for code in answers.values())


@pytest.mark.parametrize("path", ["/", "/assets/main.js", "/healthz", "/openapi.json"])
def test_what_holds_no_data_needs_no_token(service, path):
    assert httpx.get(service.url + path).status_code == 200


def test_a_caller_can_learn_its_roles(service):
    for token, roles in (("read", ["read"]), ("submit", ["read", "submit"])):
        answer = service.http.get("/v1/access", headers={"Authorization": f"Bearer {token}-secret"})
        assert answer.json() == {"roles": roles, "tokens_required": True}


def test_browsers_revalidate_the_dashboards_files(service):
    assert service.http.get("/assets/main.js").headers["Cache-Control"] == "no-cache"


def test_a_full_queue_says_when_to_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(work, "MAX_QUEUED_TASKS", 0)
    with closing(Database(str(tmp_path / "warptune.db"))) as database:
        app = create_app(TuningService(database, None), Tokens())
        http = TestClient(app, base_url="http://localhost")
        answer = http.post("/v1/tasks", json={"workload": matmul(8, 8, 8).to_json()})
    assert (answer.status_code, answer.headers["Retry-After"]) == (429, "30")


def test_without_tokens_only_loopback_is_served(cli):
    assert "is not a loopback address" in cli("serve", "--host", "0.0.0.0", status=2).stderr


def test_a_worker_with_the_wrong_token_or_version_is_told_so(service, cli, monkeypatch):
    monkeypatch.setenv("WARPTUNE_TOKEN", "read-secret")
    done = cli(
        "worker", "--server", service.url, "--broker", f"redis://127.0.0.1:{free_port()}", status=1
    )
    assert "this needs the worker token" in done.stderr
    headers = {"Authorization": "Bearer worker-secret", "Warptune-Version": "7.0.1"}
    answer = httpx.post(f"{service.url}/internal/register", json={"new": "field"}, headers=headers)
    assert answer.status_code == 409
    assert "the worker is warptune 7.0.1" in answer.json()["detail"]


def test_without_tokens_only_the_homes_owner_may_store_code(cli, monkeypatch):
    archive = ROOT / "tests" / "fixtures" / "archive_2.zip"
    with Service("warptune.db") as service:
        for path in ("/v1/records/import", "/internal/register"):
            answer = service.http.post(path, content=archive.read_bytes())
            assert (answer.status_code, "worker-secret" in answer.text) == (401, True)
        assert service.items("/v1/records") == []
        assert stat.S_IMODE(secret_path().stat().st_mode) == 0o600
        assert cli("import", archive, "--server", service.url, "--json")["added"] == 1
        monkeypatch.setenv("WARPTUNE_HOME", "another-users-home")
        refused = cli("import", archive, "--server", service.url, status=1)
        assert "needs the secret" in refused.stderr


def test_a_secret_that_others_can_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPTUNE_HOME", str(tmp_path))
    assert ensure_secret() == ensure_secret()
    secret_path().chmod(0o644)
    with pytest.raises(InputError, match="of mode 600"):
        Tokens.from_environment()


@pytest.mark.parametrize(
    ("address", "url", "is_local"),
    [
        ("localhost:8000", "http://localhost:8000", True),
        (" 127.0.0.1:8000/ ", "http://127.0.0.1:8000", True),
        ("[::1]:8000", "http://[::1]:8000", True),
        ("tuning.example:8000", "https://tuning.example:8000", False),
        ("localhost.example", "https://localhost.example", False),
        ("localhost:x@tuning.example", "https://localhost:x@tuning.example", False),
        ("http://tuning.example", "http://tuning.example", False),
    ],
)
def test_only_loopback_gets_plain_http_by_default_or_the_secret(address, url, is_local):
    """Nothing is sent."""
    ensure_secret()
    with open_http(address, None, 1) as http:
        assert str(http.base_url).rstrip("/") == url
        requests = [http.build_request("POST", path) for path in (IMPORT_PATH, "/v1/tasks")]
        for request, hook in itertools.product(requests, http.event_hooks["request"]):
            hook(request)
    assert ["Authorization" in each.headers for each in requests] == [is_local, False]


def test_a_loopback_request_passes_no_proxy(service, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    with Client(service.url, "read-secret") as client:
        assert list(client.records()) == []
