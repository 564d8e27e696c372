"""What learning keeps: labels, which hold text and expire, and the probes that were served."""

from collections.abc import Iterator

from sqlalchemy import Column, Connection, Double, Integer, LargeBinary, Table, Text, delete, select

from proberoute.store.schema import metadata

KEPT_VERSIONS = 20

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


def newest_labels(
    connection: Connection, evidence: str, now: float, most: int
) -> Iterator[tuple[float, str]]:
    own = select(labels.c.time, labels.c.label).where(labels.c.evidence == evidence, labels.c.expires > now)
    query = own.order_by(labels.c.time.desc()).limit(most)
    yield from connection.execute(query, execution_options={"yield_per": 200})


def add_version(connection: Connection, evidence: str, number: int, card: bytes, tensors: bytes) -> None:
    connection.execute(versions.insert().values(evidence=evidence, number=number, card=card, tensors=tensors))
    too_old = versions.c.evidence == evidence, versions.c.number <= number - KEPT_VERSIONS
    connection.execute(delete(versions).where(*too_old))


def read_version(connection: Connection, evidence: str, number: int) -> tuple[bytes, bytes] | None:
    own = versions.c.evidence == evidence, versions.c.number == number
    return connection.execute(select(versions.c.card, versions.c.tensors).where(*own)).first()
