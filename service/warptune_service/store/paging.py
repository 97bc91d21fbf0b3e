"""Pages through a table by its ids."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

import sqlalchemy as sa

from warptune.errors import InputError
from warptune_service.store.database import Query
from warptune_service.store.rows import Row, read_all

_AT_ONCE = 500

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Paging:
    limit: int = 100
    cursor: str | None = None
    newest_first: bool = False

    def fetch(
        self, connection: sa.Connection, kind: type[Row], query: Query, id: sa.Column[Any]
    ) -> tuple[list[Row], str | None]:
        """The page's rows, and the cursor of the next page."""
        if self.cursor is not None:
            if isinstance(id.type, sa.Text):
                last: int | str = self.cursor
            elif self.cursor.isascii() and self.cursor.isdigit() and len(self.cursor) < 19:
                last = int(self.cursor)
            else:
                raise InputError("cursor", "is not one that this list gave")
            query = query.where(id < last if self.newest_first else id > last)
        ordered = query.order_by(id.desc() if self.newest_first else id)
        rows = read_all(connection, kind, ordered.limit(self.limit + 1))
        more = len(rows) > self.limit
        return rows[: self.limit], str(getattr(rows[self.limit - 1], id.name)) if more else None


def chunks(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    """Parts that are small enough for one statement, or one short transaction."""
    return (items[start : start + _AT_ONCE] for start in range(0, len(items), _AT_ONCE))


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
