"""Celery, as the way that a batch's id gets to a worker. Nothing else goes through the broker."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from warptune.errors import InputError, WarptuneError
from warptune_workers.node.protocol import Unreachable

TASK = "warptune.batch"
_SCHEMES = ("redis", "rediss", "amqp", "amqps")
_TIMEOUT_S = 3  # without one, a frozen broker would block its caller for ever


def check_url(url: str) -> None:
    scheme, _, rest = url.partition("://")
    try:
        sound = scheme in _SCHEMES and bool(rest) and urlsplit(url).port != 0
    except ValueError:
        sound = False
    if not sound:
        raise InputError("broker", f"must be a URL that starts with one of {', '.join(_SCHEMES)}")
    try:
        import celery  # noqa: F401
    except ImportError:
        raise WarptuneError("a broker needs Celery: pip install 'warptune[fleet]'") from None


def queue_of(device: str) -> str:
    return f"warptune.{device}"


def celery_app(url: str) -> Any:
    """Messages are acknowledged early: the service's leases bring back lost work, and sooner."""
    check_url(url)
    from celery import Celery

    redis = url.startswith("redis")
    timeouts = (
        ("socket_timeout", "socket_connect_timeout") if redis else ("read_timeout", "write_timeout")
    )
    app = Celery("warptune", broker=url, set_as_current=False)
    app.conf.update(
        accept_content=["json"],
        task_serializer="json",
        task_acks_late=False,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_disable_prefetch=redis,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        broker_connection_timeout=_TIMEOUT_S,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options=dict.fromkeys(timeouts, _TIMEOUT_S),
    )
    return app


class Publisher:
    def __init__(self, url: str) -> None:
        self._app = celery_app(url)
        self._producer: Any = None

    def publish(self, device: str, batch_id: int) -> None:
        try:
            if self._producer is None:
                connection = self._app.connection_for_write(transport_options={"max_retries": 0})
                self._producer = self._app.amqp.Producer(connection, auto_declare=False)
            self._app.send_task(
                TASK, (device, batch_id), queue=queue_of(device), producer=self._producer
            )
        except Exception as error:  # each transport has errors of its own
            self.close()
            raise Unreachable(f"the broker cannot be reached: {error}") from error

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            producer.connection.collect(socket_timeout=0.1)
