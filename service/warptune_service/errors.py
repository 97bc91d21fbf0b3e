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
    """The database did not do what it was asked. The same may succeed later.

    The message names the database and may name hosts. `summary` does not, so anyone may see it.
    """

    def __init__(self, problem: str, name: str, cause: str) -> None:
        super().__init__(f"the database {name} {problem}: {cause}", 503)
        self.summary, self.cause = f"the database {problem}", cause


class DatabaseBroken(DatabaseAway):
    """The database is full, read-only or damaged, which lasts until someone mends it."""


class DatabaseDamaged(DatabaseBroken):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__("is damaged, and must be restored from a backup", name, cause)
