"""The tables. Times are seconds since 1970, and a client is the first 16 hex digits of its key's SHA-256."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

REVISION = "0002"  # the newest file in migrations/versions

metadata = MetaData()

requests = Table(
    "requests",
    metadata,
    Column("id", Text, primary_key=True),
    Column("completion_id", Text),  # the backend's own id for its answer
    Column("time", Double, nullable=False, index=True),
    Column("client", Text, nullable=False),  # empty when the gateway has no keys
    # Until the request ends, a row made by early feedback has only its id, time, client and score.
    Column("status", Integer),
    Column("endpoint", Text),
    Column("probe", Text),
    Column("reference", Text),
    Column("backend", Text),  # the one that answered
    Column("reason", Text),
    Column("p_success", Double),  # of that backend
    Column("predicted_loss", Double),  # the reference's p_success less that, or less the shadow backend's
    Column("decided_backend", Text),  # these two differ from `backend` and `reason` after a fallback
    Column("decided_reason", Text),
    Column("loss_limit", Double),  # the one that it was decided under; null under other policies
    Column("candidates", JSON(none_as_null=True)),  # as in a decision
    Column("shadow_backend", Text),  # what routing would have done; null outside shadow mode
    Column("shadow_reason", Text),
    Column("shadow_cost_usd", Double),
    Column("capture_probability", Double),  # the chance that it had, whether captured or not
    Column("input_tokens", BigInteger),  # of the last attempt, as are the next two
    Column("cached_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("cost_usd", Double),  # of all attempts; null if the last one's price is unknown
    Column("reference_cost_usd", Double),
    Column("decide_s", Double),
    Column("first_token_s", Double),
    Column("total_s", Double),
    Column("check", Text),  # accepted, rejected or unchecked; null if no draft was to be checked
    Column("p_answer_right", Double),
    Column("draft_cost_usd", Double),
    Column("check_s", Double),
    Column("score", Double),
    Column("scored_at", Double),
    Column("route", Text, server_default="auto"),
    Column("expires", Double),  # see retention.py for the rows from before revision 0002
    Column("key_name", Text),
    Column("requested_model", Text),
    Column("plan", JSON(none_as_null=True)),  # the steps that were planned
    Column("steps", JSON(none_as_null=True)),  # each attempt, with its result, tokens, cost and seconds
    Column("added_wait_s", Double),
    Column("unseen_usd", Double),  # what more may have been billed; null unless the usage is a guess
    Index("ix_requests_completion_id", "completion_id"),
    Index("ix_requests_client", "client", "time"),
    Index("ix_requests_expires", "expires", "time"),
)

captures = Table(
    "captures",
    metadata,
    Column("request_id", Text, primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("expires", Double, nullable=False, index=True),
    Column("prompt", Text, nullable=False),  # the text that the probe scores
    Column("messages", JSON, nullable=False),  # the history, in the shape of the request's API
    Column("params", JSON, nullable=False),  # the fields that shape an answer, such as tools
    Column("needs", JSON, nullable=False),  # such as ["images", "tools"]
    Column("answer", Text, nullable=False),
)

# Each process writes its own running totals, so a write can be repeated and replicas share no row.
spend = Table(
    "spend",
    metadata,
    Column("day", Text, primary_key=True),  # 2027-01-31, in UTC
    Column("client", Text, primary_key=True),
    Column("writer", Text, primary_key=True),
    Column("cost_usd", Double, nullable=False),
    Column("unseen_usd", Double, nullable=False, server_default="0"),
)

# What each process may spend beyond its rows in `spend`, without asking again.
leases = Table(
    "leases",
    metadata,
    Column("writer", Text, primary_key=True),
    Column("scope", Text, primary_key=True),  # a client, or "total"
    Column("usd", Double, nullable=False),
    Column("time", Double, nullable=False),  # when it was last renewed
)

pins = Table(
    "pins",
    metadata,
    Column("key", Text, primary_key=True),  # a digest of the client and the state
    Column("origin", Text, nullable=False),
    Column("time", Double, nullable=False, index=True),
)

spot_checks = Table(
    "spot_checks",
    metadata,
    Column("request_id", Text, primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("evidence", Text, nullable=False),  # names the route, its models and its judge
    Column("backend", Text, nullable=False),  # routing's choice
    Column("reference", Text, nullable=False),
    Column("probability", Double, nullable=False),  # with which the request was drawn
    Column("result", Text, nullable=False),
    Column("cost_usd", Double, nullable=False),  # of the further answers and the judge
    Column("score", Double),  # null, as are the next three, unless a cheap answer was judged
    Column("reference_score", Double),
    Column("output_tokens", Integer),
    Column("reference_output_tokens", Integer),
    Column("route", Text, server_default="auto"),
    Column("expires", Double),  # as in `requests`
    Column("judge_chance", Double, server_default="1"),  # less than 1 where the answers agreed
    Column("client", Text),  # these three are as in its request's record
    Column("key_name", Text),
    Column("is_shadow", Boolean),
    Index("ix_spot_checks_expires", "expires", "time"),
)

spot_check_days = Table(
    "spot_check_days",
    metadata,
    Column("day", Text, primary_key=True),
    Column("spent_usd", Double, nullable=False),  # with the most that the checks under way could cost
)

watches = Table(
    "watches",
    metadata,
    Column("evidence", Text, primary_key=True),
    Column("time", Double, nullable=False),
    Column("findings", Text, nullable=False),
    Column("route", Text, server_default="auto"),
    Column("learning", Text),  # null unless the route learns
    Column("fitter", Text),  # the process that fits, or did so last
    Column("fitting_until", Double),  # it renews this while it lives
)

labels = Table(
    "labels",
    metadata,
    Column("request_id", Text, primary_key=True),
    Column("evidence", Text, nullable=False),
    Column("time", Double, nullable=False, index=True),
    Column("expires", Double, nullable=False, index=True),
    Column("label", Text, nullable=False),  # JSON: the prompt, and each backend's answer and grade
)

versions = Table(
    "versions",
    metadata,
    Column("evidence", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("card", LargeBinary, nullable=False),  # the two files of a probe folder
    Column("tensors", LargeBinary, nullable=False),
)
