"""Routes and plans in the records, holds against the caps, and the time that each row is kept for."""

import sqlalchemy as sa
from alembic import op

from proberoute.store.totals import create_totals

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # No record is rewritten: both databases give old rows a constant default when they are read.
    for table in ("requests", "spot_checks"):
        op.add_column(table, sa.Column("route", sa.Text(), server_default="auto"))
        op.add_column(table, sa.Column("expires", sa.Double()))
        op.create_index(f"ix_{table}_expires", table, ["expires", "time"])
    op.create_index("ix_requests_client", "requests", ["client", "time"])
    op.add_column("requests", sa.Column("key_name", sa.Text()))
    op.add_column("requests", sa.Column("requested_model", sa.Text()))
    op.add_column("requests", sa.Column("plan", sa.JSON()))
    op.add_column("requests", sa.Column("steps", sa.JSON()))
    op.add_column("requests", sa.Column("added_wait_s", sa.Double()))
    op.add_column("requests", sa.Column("unseen_usd", sa.Double()))
    op.add_column("spend", sa.Column("unseen_usd", sa.Double(), nullable=False, server_default="0"))
    op.add_column("spot_checks", sa.Column("judge_chance", sa.Double(), server_default="1"))
    op.add_column("spot_checks", sa.Column("client", sa.Text()))
    op.add_column("spot_checks", sa.Column("key_name", sa.Text()))
    op.add_column("spot_checks", sa.Column("is_shadow", sa.Boolean()))
    op.execute(
        "UPDATE spot_checks SET (client, is_shadow) = "
        "(SELECT client, shadow_backend IS NOT NULL FROM requests WHERE id = request_id)"
    )
    op.add_column("watches", sa.Column("route", sa.Text(), server_default="auto"))
    op.add_column("watches", sa.Column("learning", sa.Text()))
    op.add_column("watches", sa.Column("fitter", sa.Text()))
    op.add_column("watches", sa.Column("fitting_until", sa.Double()))
    op.create_table(
        "labels",
        sa.Column("request_id", sa.Text(), primary_key=True),
        sa.Column("evidence", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False, index=True),
        sa.Column("expires", sa.Double(), nullable=False, index=True),
        sa.Column("label", sa.Text(), nullable=False),
    )
    op.create_table(
        "versions",
        sa.Column("evidence", sa.Text(), primary_key=True),
        sa.Column("number", sa.Integer(), primary_key=True),
        sa.Column("card", sa.LargeBinary(), nullable=False),
        sa.Column("tensors", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "leases",
        sa.Column("writer", sa.Text(), primary_key=True),
        sa.Column("scope", sa.Text(), primary_key=True),
        sa.Column("usd", sa.Double(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
    )
    create_totals(op.get_bind())
