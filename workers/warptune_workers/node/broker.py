"""Celery, as the way that a batch's id gets to a worker. Nothing else goes through the broker."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warptune.errors import WarptuneError
from warptune_workers.node.broker_url import parse_broker_url
from warptune_workers.node.protocol import Unreachable

TASK = "warptune.batch"
_PING_QUEUE = "warptune.ping"  # always empty
_TIMEOUT_S = 3  # without one, a frozen broker would block its caller for ever
_POLL_S = 0.05  # the longest that a free slot waits to ask Redis for a message

log = logging.getLogger(__name__)


def queue_of(device: str, op: str) -> str:
    return f"warptune.{device}.{op}"


def celery_app(url: str) -> Any:
    """Messages are acknowledged early: the service's leases bring back lost work, and sooner."""
    address, tls = parse_broker_url(url)
    try:
        from celery import Celery
    except ImportError:
        raise WarptuneError("a broker needs Celery: pip install 'warptune[fleet]'") from None

    # These are meant for some other program, and Celery would let them override our settings.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    redis = address.startswith("redis")
    timeouts = (
        ("socket_timeout", "socket_connect_timeout") if redis else ("read_timeout", "write_timeout")
    )
    app = Celery("warptune", broker=address, set_as_current=False)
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
        broker_use_ssl=tls or False,
        broker_connection_timeout=_TIMEOUT_S,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options=dict.fromkeys(timeouts, _TIMEOUT_S),
    )
    return app


def consumer_class() -> type:
    """Celery's consumer, without its pauses."""
    from celery.worker.consumer import Consumer
    from celery.worker.state import maybe_shutdown

    class PromptConsumer(Consumer):  # type: ignore[misc]
        def register_with_event_loop(self, hub: Any) -> None:
            """Nothing wakes the loop when a slot comes free, and it would sleep for a second."""
            super().register_with_event_loop(hub)
            hub.call_repeatedly(_POLL_S, lambda: None)

        def ensure_connected(self, connection: Any) -> Any:
            """Tries each second. Celery's own intervals grow to half a minute."""
            logged: set[str] = set()

            def warn(error: Exception, _: float) -> None:
                if str(error) not in logged:
                    log.warning("the broker cannot be reached: %s; trying again", error)
                logged.add(str(error))

            return connection.ensure_connection(
                warn, interval_start=1, interval_step=1, interval_max=1, callback=maybe_shutdown
            )

    return PromptConsumer


class Publisher:
    def __init__(self, url: str) -> None:
        self._app = celery_app(url)
        self._producer: Any = None

    def publish(self, device: str, op: str, batch_id: int) -> None:
        with self._connected() as producer:
            queue = queue_of(device, op)
            self._app.send_task(TASK, (device, op, batch_id), queue=queue, producer=producer)

    def ping(self) -> None:
        """Raise `Unreachable` unless the broker answers."""
        with self._connected() as producer:
            producer.channel.queue_declare(_PING_QUEUE, durable=True, auto_delete=False)

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            producer.connection.collect(socket_timeout=0.1)

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            if self._producer is None:
                connection = self._app.connection_for_write(transport_options={"max_retries": 0})
                self._producer = self._app.amqp.Producer(connection, auto_declare=False)
            yield self._producer
        except Exception as error:  # each transport has errors of its own
            self.close()
            raise Unreachable(f"the broker cannot be reached: {error}") from error
