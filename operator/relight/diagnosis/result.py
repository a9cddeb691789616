"""What a diagnosis says."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal[
    "healthy",
    "never-joined",
    "op-mismatch",
    "size-mismatch",
    "dtype-mismatch",
    "unfinished",
    "circular-wait",
    "undecided",
]


@dataclass(frozen=True)
class Collective:
    """One collective, send or receive. `seq` counts within the process group."""

    op: str
    seq: int
    group: str
    group_desc: str

    def __str__(self) -> str:
        desc = "" if self.group_desc in ("", "undefined") else f" ({self.group_desc})"
        return f"{self.op} #{self.seq} of group {self.group}{desc}"


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    verdict: Verdict
    reason: str
    culprits: tuple[int, ...] = ()
    # Ranks that may be at fault, where the evidence does not decide.
    suspects: tuple[int, ...] = ()
    # Ranks held up by another rank.
    victims: tuple[int, ...] = ()
    # Ranks with an unfinished operation, whoever is at fault.
    waiting: tuple[int, ...] = ()
    # Ranks with no readable dump.
    missing: tuple[int, ...] = ()
    collective: Collective | None = None
    # Where the collective was called, as "train.py:12 in main": by a culprit if one called it.
    line: str | None = None
    # Ranks are waiting in calls that do not match, so no amount of patience will end the stall.
    hopeless: bool = False


def spans(ranks: Iterable[int], *, limit: int = 8) -> str:
    """Lists ranks briefly: "0-3, 7"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:limit])
    more = sum(last - first + 1 for first, last in runs[limit:])
    return f"{text} and {more} more" if more else text


def named(ranks: Iterable[int]) -> str:
    unique = set(ranks)
    return f"rank{'s' if len(unique) > 1 else ''} {spans(unique)}"
