"""The chart values that the operator and the agent read, from the file in `RELIGHT_CONFIG`."""

import os
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field

from relight.api.base import Duration, Model


class Faults(Model):
    overrides: dict[str, dict[str, Any]] = Field(default_factory=dict)


class Fabric(Model):
    training_links: list[str] = Field(default_factory=list)
    topology_key: str = "relight.dev/fabric"


class ForeignCondition(Model):
    """Another detector's node condition that means a bad node."""

    type: str
    status: str = "True"


class Quarantine(Model):
    dry_run: bool = False
    max_fraction: float = Field(default=0.5, ge=0, le=1)
    quiet_period: Duration = 600
    probe_image: str = ""
    node_conditions: list[ForeignCondition] = Field(default_factory=list)


class Prometheus(Model):
    url: str = ""


class Settings(Model):
    faults: Faults = Field(default_factory=Faults)
    fabric: Fabric = Field(default_factory=Fabric)
    quarantine: Quarantine = Field(default_factory=Quarantine)
    prometheus: Prometheus = Field(default_factory=Prometheus)


def load() -> Settings:
    path = os.environ.get("RELIGHT_CONFIG")
    return Settings.model_validate(yaml.safe_load(Path(path).read_text()) if path else {})
