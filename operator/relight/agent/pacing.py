"""When to write to the API server: news at once, and a storm in a handful of writes."""

import math
from enum import Enum

QUIET_SECONDS = 1.0  # a pause that ends a burst


class Change(Enum):
    GRAVE = "may take the node or the ranks out of service"
    NEWS = "may explain a rank's failure"
    REPEAT = "goes on with a burst"
    NOTE = "is only recorded"


# The least time between writes for one kind of change: at first, and in a long storm.
_GAPS = {Change.GRAVE: (0.25, 2.0), Change.NEWS: (1.0, 4.0)}
_BURST_SECONDS = 20.0


class Pacer:
    def __init__(self) -> None:
        self._pending: set[Change] = set()
        self._gap = dict.fromkeys(_GAPS, 0.0)
        self._written = dict.fromkeys(Change, -math.inf)
        self._repeated_at = self._last_write = -math.inf

    def note(self, change: Change, now: float) -> bool:
        """Returns whether this may bring the next write nearer."""
        if change is Change.REPEAT:
            self._repeated_at = now
        fresh = change not in self._pending
        self._pending.add(change)
        return fresh

    def due(self) -> float:
        return min(map(self._due, self._pending), default=math.inf)

    def wrote(self, now: float) -> None:
        for change in self._pending & _GAPS.keys():
            first, longest = _GAPS[change]
            storm = now - self._written[change] < 2 * self._gap[change]
            self._gap[change], self._written[change] = min(4 * self._gap[change], longest) if storm else first, now
        self._pending.clear()
        self._last_write = now

    def _due(self, change: Change) -> float:
        if change is Change.NOTE:
            return self._last_write + _BURST_SECONDS
        if change is Change.REPEAT:
            after_burst = max(self._repeated_at + QUIET_SECONDS, self._last_write + 2 * QUIET_SECONDS)
            return min(after_burst, self._last_write + _BURST_SECONDS)
        return self._written[change] + self._gap[change]
