"""A broker that is the wrong one, or cannot be trusted; and passwords in URLs."""

from contextlib import ExitStack, closing

import pytest

from tests.service.fleet import Fleet
from tests.service.servers import LOOPBACKS, free_port
from tests.waiting import until
from warptune import Client, InputError, WarptuneError
from warptune_service.store.database import Database
from warptune_workers.node.broker import Publisher
from warptune_workers.node.protocol import Unreachable


def ping(url):
    with closing(Publisher(url)) as publisher:
        publisher.ping()


def test_a_worker_on_another_redis_database_is_named_and_no_trial_fails(
    postgres, redis, certificate
):
    right = f"{redis.tls_url}?ssl_ca_certs={certificate.file}"
    wrong = redis.url.removesuffix("/0") + "/1"
    with ExitStack() as exits:
        # Were Celery's variable obeyed, the service would send to the stray worker.
        fleet = Fleet(postgres.new_database(), redis, exits, CELERY_BROKER_URL=wrong)
        task, stray = fleet.submit(trials=2), fleet.attach(wrong)
        until(lambda: "database number" in (fleet.service.client.refresh(task).reason or ""))
        assert "not receiving batches" in fleet.entry(stray)["reason"]
        until(lambda: "not receiving batches" in fleet.health().get("reason", ""))
        assert fleet.trials(task) == []

        fleet.attach(right, CELERY_BROKER_URL=wrong, CELERY_BROKER_READ_URL=wrong)
        fleet.assert_ends_whole(task)
        until(lambda: fleet.health()["status"] == "ok")


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)
def test_tls_verifies_the_certificate_and_its_name_unless_told_otherwise(broker, certificate):
    trusted = f"{broker.tls_url}?ssl_ca_certs={certificate.file}"
    misnamed = trusted.replace(*LOOPBACKS)
    for url, cause in ((broker.tls_url, "self.signed"), (misnamed, "mismatch")):
        with pytest.raises(Unreachable, match=f"certificate verify failed: .*{cause}"):
            ping(url)
    ping(trusted)
    ping(f"{misnamed}&ssl_check_hostname=false")
    ping(f"{broker.tls_url}?ssl_cert_reqs=none")


def test_a_misspelt_way_of_verifying_is_refused():
    with pytest.raises(InputError, match="ssl_cert_reqs must be one of required, optional, none"):
        Publisher("rediss://127.0.0.1?ssl_cert_reqs=no")


def list_trials(url):
    with Client(url) as client:
        list(client.trials(1))


@pytest.mark.parametrize(
    ("use", "url"),
    [
        (Database, "postgresql://user@HOST/db?password=hunter2"),
        (Database, "postgresql://user:hunter2@HOST/db?sslpassword=hunter2"),
        (Database, "postgresql://user@HOST/db?pasword=hunter2"),
        (Database, "postgresql://user:a@hunter2@HOST/db"),
        (ping, "redis://HOST/0?password=hunter2"),
        (ping, "rediss://:hunter2@HOST/0?ssl_password=hunter2"),
        (ping, "amqp://user:hunter2@HOST//"),
        (ping, "amqp://HOST//?password=hunter2"),
        (list_trials, "http://user:hunter2@HOST/?token=hunter2"),
        (list_trials, "user:hunter2@HOST"),
        (list_trials, "ftp://HOST/?password=a@hunter2"),
        (list_trials, "http://user:hunter2@HOST:port/"),
    ],
)
def test_no_error_or_log_shows_a_password(use, url, caplog):
    with pytest.raises(WarptuneError) as caught:
        use(url.replace("HOST", f"127.0.0.1:{free_port()}"))
    assert "hunter2" not in str(caught.value) + caplog.text
