"""The lease that decides which service coordinates.

It is a row, not a lock: a frozen service would keep a lock, and a pooler would share one.
"""

from __future__ import annotations

import uuid
from dataclasses import dataclass

import sqlalchemy as sa

from warptune_service.errors import DatabaseAway
from warptune_service.store.database import Database, now, upsert
from warptune_service.store.leases import lease_s
from warptune_service.store.rows import LeaderRow, read_first
from warptune_service.store.tables import leader


@dataclass
class Lease(LeaderRow):
    silent_s: float  # since it was last renewed


def term_s() -> float:
    """How long the coordinator may be silent before another service takes over."""
    return lease_s() / 2


class Leadership:
    """One term of a `service` as the coordinator. Once lost, it is never held again."""

    def __init__(self, database: Database, service: str) -> None:
        self._database = database
        self._holder = f"{service}:{uuid.uuid4().hex}"
        self._is_ours = leader.c.holder == self._holder

    def acquire(self) -> bool:
        ours = {"holder": self._holder, "seen_at": now()}
        lapsed = sa.select(leader.c.id).where(leader.c.seen_at < now() - term_s())
        with self._database.writing() as connection:
            if connection.scalar(lapsed.with_for_update(skip_locked=True)):
                connection.execute(leader.delete())
            if current(connection) is None:
                connection.execute(
                    upsert(connection, leader).values(id=1, **ours).on_conflict_do_nothing()
                )
            return connection.scalar(sa.select(leader.c.id).where(self._is_ours)) is not None

    def renew(self, database_trouble: str | None = None, broker_trouble: str | None = None) -> bool:
        """Whether the term goes on. The troubles are for every service's health check."""
        news = {"database_trouble": database_trouble, "broker_trouble": broker_trouble}
        with self._database.writing() as connection:
            renewal = leader.update().where(self._is_ours).values(**news, seen_at=now())
            return bool(connection.execute(renewal).rowcount)

    def fenced_database(self) -> Database:
        """The database, refusing writes once the term is over: a frozen holder cannot know that."""
        return self._database.guarded(self._require_held)

    def _require_held(self, connection: sa.Connection) -> None:
        held = sa.select(leader.c.id).where(self._is_ours).with_for_update(read=True)
        if connection.scalar(held) is None:
            raise DatabaseAway("refused a write", str(self._database), "another service took over")


def resign(connection: sa.Connection, service: str) -> None:
    """End any term of this service, so that its successor need not wait."""
    connection.execute(leader.delete().where(leader.c.holder.startswith(f"{service}:")))


def current(connection: sa.Connection) -> Lease | None:
    silent_s = (now() - leader.c.seen_at).label("silent_s")
    return read_first(connection, Lease, sa.select(leader, silent_s))
