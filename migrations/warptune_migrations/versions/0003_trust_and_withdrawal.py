"""Times say how they were taken, records can be withdrawn, and trials outlive their batches."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_FLAGS = (
    ("trials", "disturbed"),
    ("searches", "best_disturbed"),
    ("searches", "default_disturbed"),
    ("records", "disturbed"),
)
_OPTIONAL: tuple[tuple[str, str, Any], ...] = (
    ("trials", "timed_from", sa.Text()),
    ("searches", "timed_from", sa.Text()),
    ("workers", "reason", sa.Text()),
    ("batches", "allowed_s", sa.Double()),
    ("records", "timed_from", sa.Text()),
    ("records", "withdrawn", sa.Text()),
    ("records", "exact", sa.Boolean()),
    ("records", "limit_us", sa.Double()),
    ("records", "limited_by", sa.Text()),
)

# A task's last record was marked as superseded when its finalists failed their second check.
_WITHDRAW_FAILED_FINALISTS = """
    UPDATE records SET withdrawn = 'the finalists of its task failed their second check'
    WHERE superseded AND NOT EXISTS (
        SELECT 1 FROM records AS other
        WHERE other.task_id = records.task_id AND NOT other.superseded
    )
"""


def upgrade() -> None:
    _unlink_trials_from_batches()
    for table, name in _FLAGS:
        op.add_column(
            table, sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    for table, name, type in _OPTIONAL:
        op.add_column(table, sa.Column(name, type))
    op.create_index("records_by_bundle", "records", ["bundle"])
    op.create_table(
        "leader",
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("database_trouble", sa.Text()),
        sa.Column("broker_trouble", sa.Text()),
    )
    op.execute(_WITHDRAW_FAILED_FINALISTS)


def _unlink_trials_from_batches() -> None:
    """SQLite's constraint has no name, so it is given the one that PostgreSQL chose."""
    names = {"fk": "%(table_name)s_%(column_0_name)s_fkey"}
    with op.batch_alter_table("trials", naming_convention=names) as trials:
        trials.drop_constraint("trials_batch_id_fkey", type_="foreignkey")
