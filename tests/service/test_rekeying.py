"""A database of the first release, whose keys included defaults, on SQLite and on PostgreSQL."""

import json
from contextlib import closing

import pytest
import sqlalchemy as sa

import warptune_migrations
from tests.making import conv, gemv, matmul, span
from warptune import parse_workload
from warptune_service.store import records
from warptune_service.store.database import Database

STORED = [
    matmul(8, 8, 8),
    matmul(span(1, 64), 8, 8, batch=span(1, 4), layout="tn", bias=True, constants=["b"]),
    matmul(1, 8, 8, allow_tf32=True, max_error=1e-5, activation="gelu"),
    gemv(1, 8, 8, bias=True),
    gemv(2, 8, 8, batch=3, layout="nn"),
    gemv(1, 8, 16, constants=[]),
    gemv(span(1, 16), 8, 64, quant=("mlc", 32)),
    gemv(1, 8, 64, quant=("gptq", -1), bias=True),
    conv(8, 4, 4),
    conv(8, 4, 4, batch=span(1, 2), kernel=1, stride=2, padding=[0, 1], dilation=2, layout="nchw"),
    conv(9, 4, 4, bias=True, algorithm="winograd"),
]
ACT_ORDER = {"format": "gptq", "group_size": 32, "act_order": True}
INSERT = """INSERT INTO records (device, bundle, workload, schedule, lookup_key, kin, algorithm,
    tf32, superseded, latency_us, error, created_at)
    VALUES ('old', 'hash', :workload, '{}', 'old key', 'old', 'winograd', false, false, 1, 0, 0)"""


def connect(location):
    url = location.replace("postgresql", "postgresql+psycopg") if "://" in location else None
    return sa.create_engine(url or f"sqlite:///{location}", poolclass=sa.NullPool).begin()


def write_first_release(location, workloads):
    with connect(location) as connection:
        warptune_migrations.upgrade(connection, "0001")
        # A GPU, since the upgrade withdraws a CPU's records that have a silu or a gelu.
        connection.exec_driver_sql("INSERT INTO devices VALUES ('old', '', 'cuda', false, '{}', 1)")
        connection.exec_driver_sql("INSERT INTO bundles VALUES ('hash', '')")
        connection.execute(sa.text(INSERT), [{"workload": json.dumps(w)} for w in workloads])


def test_every_record_still_answers(location):
    later = {"cold_weights", "alpha", "residual", "pack_once", "gated", "groups"}
    fields = dict.fromkeys(later, True) | {"quant": {"act_order", "activations"}}
    stored = [each.model_dump(mode="json", exclude=fields, exclude_none=True) for each in STORED]
    write_first_release(location, stored)
    with closing(Database(location)) as database, database.reading() as connection:
        found = [records.find(connection, each, "old") for each in STORED]
    assert [each and each.record.workload for each in found] == STORED


GEMVS = [
    gemv(1, 8, 8, alpha=0.5, residual="after_activation", out_dtype="float32", cold_weights=True),
    gemv(span(1, 4), 8, 8, gated=True, activation="silu", pack_once=True, bias=True),
    gemv(1, span(8, 16), 8, "float32", allow_tf32=True, max_error=1e-5, constants=["a"]),
    gemv(1, 8, 64, quant=("awq", 32), constants=["qweight"]),
    parse_workload(gemv(2, 8, 64, bias=True).stated_fields() | {"quant": ACT_ORDER}),
]


def test_stored_gemv_records_answer_under_both_names(location):
    """That release left out the fields at their defaults, but for the first release's."""
    first = {"batch", "m", "layout", "bias", "activation", "allow_tf32", "constants"}
    rows = [each.model_dump(mode="json", include=first) | each.stated_fields() for each in GEMVS]
    write_first_release(location, [STORED[0].to_json()])
    with connect(location) as connection:
        warptune_migrations.upgrade(connection, "0004")
        insert = INSERT.replace("kin", "family").replace("'old', 'wino", "'gemv float16', 'wino")
        connection.execute(sa.text(insert), [{"workload": json.dumps(each)} for each in rows])
    with closing(Database(location)) as database, database.reading() as connection:
        for names in (GEMVS, [each.canonical for each in GEMVS]):
            assert [
                records.find(connection, each, "old").record.workload for each in names
            ] == GEMVS
        assert records.get(connection, 2).family == "batch_matmul float16"


def test_a_migration_that_fails_leaves_the_database_as_it_was(location):
    write_first_release(location, [STORED[0].to_json(), {"op": "unheard of"}])
    with pytest.raises(Exception, match="unheard of"):
        Database(location)
    with connect(location) as connection:
        assert connection.scalar(sa.text("SELECT version_num FROM alembic_version")) == "0001"
        rows = connection.exec_driver_sql("SELECT lookup_key, kin FROM records").all()
        assert rows == [("old key", "old")] * 2
        assert "tallies" in sa.inspect(connection).get_table_names()
