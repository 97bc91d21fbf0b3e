"""When a job's owner was last heard from is `seen_at`, as it is for a worker."""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.execute("ALTER TABLE jobs RENAME COLUMN tended_at TO seen_at")
