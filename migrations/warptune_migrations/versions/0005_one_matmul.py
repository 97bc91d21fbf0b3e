"""A `gemv` is filed as the `batch_matmul` that it equals, and a `whole` batch is an `assembly`.

Winograd's shares of the device's limit are dropped, since they counted operations that it does not
do. CPU records with a silu or a gelu are withdrawn, since their code is wrong far below zero.
The key is spelled out here as it was at this revision, so that later code cannot change it.
"""

import hashlib
import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_CONSTRAINTS = ("allow_tf32", "cold_weights", "max_error")
_DEFAULTS = {
    "batch": 1,
    "layout": "nt",
    "gated": False,
    "bias": False,
    "activation": "none",
    "alpha": 1.0,
    "residual": "none",
    "pack_once": False,
}

_records = sa.table(
    "records",
    sa.column("id"),
    sa.column("workload", sa.JSON),
    sa.column("lookup_key"),
    sa.column("family"),
    sa.column("device"),
    sa.column("withdrawn"),
)
_devices = sa.table("devices", sa.column("key"), sa.column("kind"))


def upgrade() -> None:
    _rekey_gemv_records()
    _withdraw_wrong_activations()
    for table in ("records", "tasks"):
        op.execute(
            f"UPDATE {table} SET family = 'batch_matmul' || substr(family, 5) "
            "WHERE substr(family, 1, 5) = 'gemv '"
        )
    op.execute("UPDATE batches SET kind = 'assembly' WHERE kind = 'whole'")
    op.execute("UPDATE records SET limit_us = NULL, limited_by = NULL WHERE algorithm = 'winograd'")
    op.execute("UPDATE workers SET operators = '[]' WHERE operators IS NULL")


def _rekey_gemv_records() -> None:
    connection = op.get_bind()
    is_gemv = _records.c.workload["op"].as_string() == "gemv"
    rows = connection.execute(sa.select(_records.c.id, _records.c.workload).where(is_gemv))
    keys = [{"record": row.id, "lookup_key": _lookup_key(row.workload)} for row in rows]
    if keys:
        connection.execute(_records.update().where(_records.c.id == sa.bindparam("record")), keys)


def _withdraw_wrong_activations() -> None:
    wrong = _records.update().where(
        _records.c.workload["activation"].as_string().in_(["silu", "gelu", "gelu_erf"]),
        _records.c.device.in_(sa.select(_devices.c.key).where(_devices.c.kind == "cpu")),
        _records.c.withdrawn.is_(None),
    )
    op.execute(wrong.values(withdrawn="its activation is wrong below -1e30; tune it again"))


def _lookup_key(workload: dict[str, Any]) -> str:
    fields: dict[str, Any] = {
        name: "*" if isinstance(value, dict) and "min" in value else value
        for name, value in (workload | {"op": "batch_matmul"}).items()
        if name not in _CONSTRAINTS and value != _DEFAULTS.get(name)
    }
    if quant := fields.get("quant"):
        fields["quant"] = {name: value for name, value in quant.items() if value is not False}
    if set(fields["constants"]) == _default_constants(workload):
        del fields["constants"]
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]


def _default_constants(workload: dict[str, Any]) -> set[str]:
    """As a `batch_matmul` has them."""
    names = {"bias"} if workload["bias"] else set()
    if quant := workload.get("quant"):
        names |= {"qweight", "scales"}
        if quant["format"] != "mlc":
            names.add("qzeros")
        if quant.get("act_order"):
            names.add("g_idx")
    return names
