"""Refusals that are not about a bad field. Each has its HTTP status."""

from __future__ import annotations

from warptune.errors import ServiceError


class NotFound(ServiceError):
    def __init__(self, what: str) -> None:
        super().__init__(what, 404)


class QueueFull(ServiceError):
    def __init__(self, what: str) -> None:
        super().__init__(what, 429)


class DatabaseAway(ServiceError):
    def __init__(self, what: str) -> None:
        super().__init__(what, 503)
