"""Reports trials while the next is measured. Those that come during a report go in one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from warptune_workers.node.protocol import Finding, Lease, Receipt, Report


class Outbox:
    """Leaving its `with` block waits until the service has everything."""

    def __init__(self, lease: Lease, deliver: Callable[[Report], Receipt]) -> None:
        self._lease, self._deliver = lease, deliver
        self._waiting: deque[Finding] = deque()
        self._sender = ThreadPoolExecutor(1, "outbox")
        self._sendings: list[Future[bool]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._sender.shutdown()
        for each in self._sendings:
            each.result()

    def put(self, *findings: Finding) -> bool:
        """Whether the service, so far, wants the batch to go on."""
        self._waiting.extend(findings)
        self._sendings.append(self._sender.submit(self._send))
        return all(each.result() for each in self._sendings if each.done())

    def _send(self) -> bool:
        findings = [self._waiting.popleft() for _ in range(len(self._waiting))]
        return not findings or self._deliver(Report(lease=self._lease, findings=findings)).proceed
