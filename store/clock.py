"""The time, for deciding what may be deleted. A wall clock can jump, and a deletion cannot be undone."""

import time

HOUR_S, DAY_S = 3600, 24 * 3600
STEADY_S = HOUR_S  # a clock that has jumped is believed once it has stayed there this long


class SteadyClock:
    def __init__(self) -> None:
        # Offsets from the monotonic clock, which never jumps.
        self._believed = self._seen = time.time() - time.monotonic()
        self._seen_since = time.monotonic()

    def doubt_time_since(self, known: float) -> None:
        """For a start, when the clock may have jumped already. `known` is a time that has surely come."""
        self._believed = min(self._believed, known - time.monotonic())

    def earliest(self) -> float:
        return min(self._readings())

    def latest(self) -> float:
        return max(self._readings())

    def _readings(self) -> tuple[float, float]:
        wall, steady = time.time(), time.monotonic()
        if abs(wall - steady - self._seen) > 60:
            self._seen, self._seen_since = wall - steady, steady
        elif steady - self._seen_since > STEADY_S:
            self._believed = wall - steady
        return wall, steady + self._believed
