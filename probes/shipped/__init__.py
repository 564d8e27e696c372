"""The probes that ship in the package. scripts/ holds the commands that rebuild them."""

from pathlib import Path

STARTER_PROBE = Path(__file__).parent / "starter"
EMBEDDED_PROBE = Path(__file__).parent / "embedded"
# About the largest weight that lost under a point on the held-out predictions for the training rows.
EMBEDDED_COST_WEIGHT = 6000.0
PROBLEM_DETECTOR = Path(__file__).parent / "problem_detector.npy"
