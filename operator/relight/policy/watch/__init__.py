"""Watches a running gang that has not crashed."""

from relight.policy import causes
from relight.policy.decision import Fault, Pass


def judge(job: Pass) -> Fault | None:
    timeout = job.spec.stall.timeout if job.spec.stall else None
    if timeout is None or job.last_step_at is None or job.now < job.last_step_at + timeout:
        return None
    summary = f"No step for {timeout:g} s"
    return Fault(cause=causes.STALL, blame="application", tier="Process", at=job.last_step_at, summary=summary)
