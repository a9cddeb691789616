"""A row of the table, which is also what a match returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Finding:
    mode: str  # the row's name
    kind: str
    cause: str
    blame: str  # node, application or none
    tier: str | None  # the lowest that can cure it: Step, Process or Node; None is only recorded
    advice: str
    retry: bool = True  # a restart with no change can plausibly help
    code: int | None = None  # an Xid's number
    victim: bool = False  # the rank only suffered another's fault
    line: str = ""
    device: str = ""
    # Searched for in the lower-cased line. Each must hold one of `lines.KEYWORDS` that any match has too.
    patterns: tuple[str, ...] = field(default=(), repr=False, compare=False)


def row(
    mode: str,
    kind: str,
    cause: str,
    blame: str,
    tier: str | None,
    advice: str,
    *patterns: str,
    retry: bool = True,
    code: int | None = None,
) -> Finding:
    return Finding(
        mode=mode,
        kind=kind,
        cause=cause,
        blame=blame,
        tier=tier,
        advice=advice,
        retry=retry,
        code=code,
        victim=cause in ("peer-failure", "collective-timeout"),
        patterns=patterns,
    )
