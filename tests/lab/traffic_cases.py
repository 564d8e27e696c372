"""A store with chosen rows in it, and the commands that read it."""

import json
import time
from contextlib import closing

from typer.testing import CliRunner

from proberoute.cli.app import app
from proberoute.store.database import Database
from proberoute.store.reading import find_store
from proberoute.store.schema import captures, requests, spot_checks
from tests.server.rig import new_store_file

NOW = time.time()
_REQUEST = {"time": NOW - 60, "client": "", "status": 200, "endpoint": "chat", "reference": "strong"}
_REQUEST |= {"route": "auto"}
_CHECK = {"time": NOW, "evidence": "", "backend": "cheap", "reference": "strong", "result": "judged"}


def request(backend="cheap", reason="routed", **columns):
    """`prompt` captures it, and `check` is (the cheap score, the reference's, the probability, the cost)."""
    decided = {"backend": backend, "decided_backend": backend, "reason": reason, "decided_reason": reason}
    return _REQUEST | decided | {"capture_probability": 1} | columns


class Traffic:
    def __init__(self, folder, url=None):
        self.folder, self.config, self.added = folder, folder / "router.yaml", 0
        backends = [
            {
                "name": name,
                "model": name,
                "base_url": "http://127.0.0.1:9/v1",
                "price": {"input": 1, "output": 1},
            }
            for name in ("cheap", "strong")
        ]
        self.config.write_text(
            json.dumps({"backends": backends, "store": url or f"sqlite:///{new_store_file()}"})
        )

    def add(self, *rows):
        found = {requests: [], captures: [], spot_checks: []}
        for self.added, row in enumerate(rows, self.added + 1):  # noqa: B020
            own = {"request_id": f"r{self.added}"}
            found[requests].append(
                {each.name: row.get(each.name) for each in requests.c}
                | {"id": own["request_id"], "check": None, "expires": NOW + 3600}
            )
            if "prompt" in row:
                usual = {"messages": [{"role": "user", "content": row["prompt"]}], "params": {}, "needs": []}
                usual |= {"expires": NOW + 3600, "time": row["time"], "prompt": "", "answer": ""}
                found[captures].append(own | {name: row.get(name, value) for name, value in usual.items()})
            if "check" in row:
                names = "score", "reference_score", "probability", "cost_usd"
                own |= {"client": row["client"], "is_shadow": "shadow_backend" in row, "time": row["time"]}
                found[spot_checks].append(_CHECK | own | dict(zip(names, row["check"], strict=True)))
        with closing(Database(find_store(self.config))) as store, store.transaction() as connection:
            for table, values in found.items():
                if values:
                    connection.execute(table.insert(), values)
        return self

    def run(self, *arguments):
        words = [*map(str, arguments), "--config", str(self.config)]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout
