"""Reports trials while the next is measured. Those that come during a report go in one."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from warptune_workers.node.protocol import Lease, Report, ReportResponse, TrialResult

_REST_FACTOR, _LONGEST_REST_S = 10, 0.5


class Outbox:
    """Leaving its `with` block waits until the service has everything."""

    def __init__(self, lease: Lease, deliver: Callable[[Report], ReportResponse]) -> None:
        self._lease, self._deliver = lease, deliver
        self._waiting: deque[TrialResult] = deque()
        self._sender = ThreadPoolExecutor(1, "outbox")
        self._sendings: list[Future[bool]] = []
        self._leaving, self._next_at = threading.Event(), 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._sender.shutdown()
        for each in self._sendings:
            each.result()

    def put(self, *results: TrialResult) -> bool:
        """Whether the service, so far, wants the batch to go on."""
        self._waiting.extend(results)
        self._sendings.append(self._sender.submit(self._send))
        return all(each.result() for each in self._sendings if each.done())

    def _send(self) -> bool:
        """A service that is slow to answer gets fewer, larger reports, which cost it less."""
        if not self._waiting:
            return True
        self._leaving.wait(self._next_at - time.monotonic())
        results = [self._waiting.popleft() for _ in range(len(self._waiting))]
        start = time.monotonic()
        response = self._deliver(Report(lease=self._lease, results=results))
        end = time.monotonic()
        self._next_at = end + min(_REST_FACTOR * (end - start), _LONGEST_REST_S)
        return response.proceed
