"""/metrics. Every job series is read from the job's status, so none is counted twice or lost with a leader."""

import itertools
from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from relight.api.status import RECOVERY_BUCKETS, JobStatus, Phase, State
from relight.controller.channel import Channel
from relight.controller.leader import Leader
from relight.policy import causes, ledger

_JOB = ["namespace", "training_job"]

_GAUGES = {
    "job_availability_ratio": "1 - fault downtime / wall time since the first step, with suspension left out.",
    "job_goodput_ratio": "Time in steps that were kept / wall time since the first step, with suspension left out.",
    "job_step": "The last completed step.",
    "job_step_seconds": "The median duration of recent steps.",
    "job_loss": "The last finite loss.",
    "job_eta_seconds": "The steps that remain, at the present step time.",
    "job_checkpoint_age_seconds": "Time since a checkpoint was last seen to be written.",
    "job_nodes": "The pods in which the job last started its ranks.",
    "job_restart_budget_used": "Application faults in a row with no new progress.",
    "job_recovering_seconds": "Time since the fault from which the job has not yet recovered.",
    "job_last_recovery_seconds": "The duration of the latest completed recovery.",
}


def _gauges(status: JobStatus, now: float) -> dict[str, float | None]:
    ratios = ledger.ratios(status.ledger)
    live = status.phase in ("Running", "Recovering")
    saved_at = status.checkpoint.saved_at if status.checkpoint else None
    remaining = None if status.total_steps is None or status.step is None else max(status.total_steps - status.step, 0)
    since = min((each.started_at for each in status.unrecovered()), default=None)
    timed = [each.recovery_seconds for each in status.incidents if each.recovery_seconds is not None]
    return {
        "job_availability_ratio": ratios and ratios[0],
        "job_goodput_ratio": ratios and ratios[1],
        "job_step": status.step,
        "job_step_seconds": status.step_seconds,
        "job_loss": status.loss,
        "job_eta_seconds": remaining * status.step_seconds if live and remaining and status.step_seconds else None,
        "job_checkpoint_age_seconds": now - saved_at if live and saved_at else None,
        "job_nodes": len(status.gang.ranks) or None,
        "job_restart_budget_used": status.budget.used,
        "job_recovering_seconds": now - since if status.phase == "Recovering" and since else None,
        "job_last_recovery_seconds": timed[-1] if timed else None,
    }


def job_families(jobs: Iterable[tuple[list[str], JobStatus]], known: Iterable[str], now: float) -> Iterator[Metric]:
    """`known` is the causes whose counters start at 0."""
    gauges = {name: GaugeMetricFamily(f"relight_{name}", text, labels=_JOB) for name, text in _GAUGES.items()}
    phase = GaugeMetricFamily("relight_job_phase", "1 for the job's phase, else 0.", labels=[*_JOB, "phase"])
    condition = GaugeMetricFamily(
        "relight_job_condition", "1 where a condition of the job is true, 0 where false.", labels=[*_JOB, "condition"]
    )
    seconds = CounterMetricFamily(
        "relight_job_seconds", "Wall time since the first step, by where it went.", labels=[*_JOB, "state"]
    )
    faults = CounterMetricFamily("relight_faults", "Incidents by root cause.", labels=[*_JOB, "cause"])
    restarts = CounterMetricFamily("relight_job_restarts", "Restarts of the ranks after a fault.", labels=_JOB)
    lost = CounterMetricFamily("relight_steps_lost", "Steps that had to be run again.", labels=_JOB)
    recovery = HistogramMetricFamily(
        "relight_recovery_duration_seconds",
        "From a fault, or the last progress, to the first completed step after it.",
        labels=[*_JOB, "tier", "cause"],
    )
    zeros = dict.fromkeys(sorted(known), 0)
    for job, status in jobs:
        for name, value in _gauges(status, now).items():
            if value is not None:
                gauges[name].add_metric(job, value)
        for each in get_args(Phase):
            phase.add_metric([*job, each], each == status.phase)
        for held in status.conditions:
            if held.type not in get_args(Phase):
                condition.add_metric([*job, held.type], held.status == "True")
        for state in get_args(State):
            seconds.add_metric([*job, state], status.ledger.seconds.get(state, 0) if status.ledger else 0)
        for cause, count in (zeros | status.totals.faults).items():
            faults.add_metric([*job, cause], count)
        restarts.add_metric(job, status.restarts)
        lost.add_metric(job, status.totals.steps_lost)
        for entry in status.totals.recoveries:
            bounds = [*map(str, RECOVERY_BUCKETS), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(entry.buckets), strict=True))
            recovery.add_metric([*job, entry.tier, entry.cause], buckets, entry.seconds)
    yield from (*gauges.values(), phase, condition, seconds, faults, restarts, lost, recovery)


def families(leader: Leader, channel: Channel, now: float) -> Iterator[Metric]:
    yield GaugeMetricFamily("relight_operator_leader", "1 while this replica holds the lease and acts.", leader.acting)
    yield CounterMetricFamily("relight_operator_passes", "Evaluations of a job.", leader.passes)
    yield CounterMetricFamily("relight_operator_pass_seconds", "Time spent in them.", leader.pass_seconds)
    yield CounterMetricFamily("relight_operator_errors", "Evaluations that failed.", leader.errors)
    yield CounterMetricFamily("relight_operator_refused_connections", "Launcher connections refused.", channel.refused)
    if not leader.acting:
        return
    workers = leader.workers.values()
    connected = sum(line.open for worker in workers for line in worker.lines.values())
    yield GaugeMetricFamily("relight_operator_launchers", "Connected launchers.", connected)
    jobs = (([each.job["metadata"]["namespace"], each.job["metadata"]["name"]], each.record.status) for each in workers)
    yield from job_families(jobs, leader.library.causes | causes.OWN, now)
    yield from leader.keeper.collect()
