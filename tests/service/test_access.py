from contextlib import closing

import httpx
import pytest
from fastapi.testclient import TestClient

from tests.making import matmul
from tests.service.servers import TOKENS, Service, free_port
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
