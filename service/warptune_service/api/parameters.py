"""Parameters that several routes take."""

from __future__ import annotations

from typing import Annotated, Literal

from fastapi import Depends, Header, Path, Query, Request

from warptune.api import MAX_PAGE
from warptune_service.health import Health
from warptune_service.store.paging import Paging
from warptune_service.tuning_service import TuningService

_PRINTABLE = r"^[ -~]*$"

Id = Annotated[int, Path(ge=0, lt=2**53)]
Word = Annotated[str | None, Query(max_length=200, pattern=_PRINTABLE)]
IdempotencyKey = Annotated[str | None, Header(min_length=1, max_length=200, pattern=_PRINTABLE)]


async def _service(request: Request) -> TuningService:
    service: TuningService = request.app.state.service
    return service


async def _health(request: Request) -> Health:
    health: Health = request.app.state.health
    return health


async def _paging(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
    cursor: Word = None,
    order: Literal["oldest", "newest"] = "oldest",
) -> Paging:
    return Paging(limit, cursor or None, order == "newest")


TheService = Annotated[TuningService, Depends(_service)]
TheHealth = Annotated[Health, Depends(_health)]
Paged = Annotated[Paging, Depends(_paging)]
