"""What a new search starts from: its device's model, and the winners of similar workloads."""

from __future__ import annotations

import sqlalchemy as sa

from warptune.workloads import Workload
from warptune_compiler.targets import Target
from warptune_service import learning
from warptune_service.fallback import nearest_records, winners_of
from warptune_tuner.prior import Related


def related(connection: sa.Connection, workload: Workload, device: str, target: Target) -> Related:
    """Winners come from records, which may be imported, and from searches that have none yet."""
    learned = learning.of_device(connection, device, target)
    recorded = winners_of(nearest_records(connection, workload, device))
    return learning.related(workload, [*recorded, *learned.winners], learned.model)
