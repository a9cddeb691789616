"""The parts of a job's spec that say how its progress is watched."""

from typing import Literal

from pydantic import Field

from relight.api.base import Duration, Model

StragglerAction = Literal["Report", "Move"]
NonFiniteAction = Literal["Report", "Fail", "RollBack"]


class Stall(Model):
    timeout: Duration | None = None
    """Restart after this long with no step, such as 2m, whatever the ranks are doing. By default evidence decides."""
    startup_timeout: Duration | None = None
    """Restart after this long with no first step. By default 1h, or 5m in which no rank does anything."""


class ProgressSource(Model):
    log_pattern: str | None = Field(default=None, min_length=1, max_length=1024)
    """A Python regular expression for the trainer's output. Its group named step, else its first, is the step."""
    file: str | None = Field(default=None, min_length=1, max_length=1024)
    """A JSON or JSON Lines file that the trainer writes."""
    prometheus: str | None = Field(default=None, pattern="^https?://", max_length=1024)
    """The URL of the trainer's metrics, as seen from its own pod, such as http://localhost:8000/metrics."""
    tensorboard: str | None = Field(default=None, min_length=1, max_length=1024)
    """A folder with TensorBoard event files."""
