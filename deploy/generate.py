"""Write the Grafana dashboards. Run: python -m deploy.generate"""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana.accuracy import accuracy
from deploy.grafana.operations import operations
from deploy.grafana.savings import savings

ROOT = Path(__file__).parents[1]


def generated_files() -> dict[Path, str]:
    return {
        ROOT / f"deploy/grafana/dashboards/{build.__name__}.json": json.dumps(
            build().build(), cls=JSONEncoder, indent=1, sort_keys=True
        )
        + "\n"
        for build in (savings, accuracy, operations)
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
