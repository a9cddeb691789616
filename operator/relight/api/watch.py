"""The parts of a job's spec that say how its progress is watched."""

from relight.api.base import Duration, Model


class Stall(Model):
    timeout: Duration | None = None
    """Restart after this long with no step, such as 2m."""
