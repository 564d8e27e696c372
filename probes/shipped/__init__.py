"""The probes that ship in the package. scripts/ holds the commands that rebuild them."""

from pathlib import Path

STARTER_PROBE = Path(__file__).parent / "starter"
EMBEDDED_PROBE = Path(__file__).parent / "embedded"
EMBEDDED_COST_WEIGHT = 1000.0
