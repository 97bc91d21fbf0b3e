"""Keys leave out fields at their defaults, columns get plain names, and workers list operators.

The key is spelled out here as it was at this revision, so that later code cannot change it.
"""

import hashlib
import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_RENAMED_COLUMNS = (
    ("workers", "duty", "state"),
    ("workers", "lanes", "slots"),
    ("batches", "strikes", "lost_attempts"),
    ("tasks", "kin", "family"),
    ("records", "kin", "family"),
)
_CONSTRAINTS = ("algorithm", "allow_tf32", "max_error")
_COMMON_DEFAULTS = {"batch": 1, "bias": False, "activation": "none"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "batch_matmul": {"layout": "nt"},
    "gemv": {"m": 1, "layout": "nt"},
    "conv2d": {
        "kernel": [3, 3],
        "stride": [1, 1],
        "padding": [0, 0],
        "dilation": [1, 1],
        "layout": "nhwc",
    },
}

_records = sa.table(
    "records", sa.column("id"), sa.column("workload", sa.JSON), sa.column("lookup_key")
)


def upgrade() -> None:
    op.drop_index("tasks_by_kin", "tasks")
    op.drop_index("records_by_kin", "records")
    # Both databases rename in place. Alembic's batch mode would copy SQLite's tables.
    for table, old, new in _RENAMED_COLUMNS:
        op.execute(f"ALTER TABLE {table} RENAME COLUMN {old} TO {new}")
    op.rename_table("tallies", "trial_counts")
    op.create_index("tasks_by_family", "tasks", ["family", "id"])
    op.create_index("records_by_family", "records", ["family", "device", "id"])
    op.add_column("workers", sa.Column("operators", sa.JSON()))
    _rekey_records()


def _rekey_records() -> None:
    connection = op.get_bind()
    rows = connection.execute(sa.select(_records.c.id, _records.c.workload))
    keys = [{"record": row.id, "lookup_key": _lookup_key(row.workload)} for row in rows]
    if keys:
        connection.execute(_records.update().where(_records.c.id == sa.bindparam("record")), keys)


def _lookup_key(workload: dict[str, Any]) -> str:
    defaults = _COMMON_DEFAULTS | _DEFAULTS[workload["op"]]
    defaults["constants"] = _default_constants(workload)
    fields = {
        name: "*" if isinstance(value, dict) and "min" in value else value
        for name, value in workload.items()
        if name not in _CONSTRAINTS and value != defaults.get(name)
    }
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]


def _default_constants(workload: dict[str, Any]) -> list[str]:
    names = []
    if workload["op"] == "conv2d":
        names = ["w"]
    elif quant := workload.get("quant"):
        names = (
            ["qweight", "scales"] if quant["format"] == "mlc" else ["qweight", "scales", "qzeros"]
        )
    elif workload["op"] == "gemv" and workload["batch"] == 1:
        names = ["b"]
    return [*names, "bias"] if workload["bias"] else names
