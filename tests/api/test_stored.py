"""What a release has stored opens whole in every later one. These files never change."""

import json
from pathlib import Path

from relight.api.status import JobStatus


def holds(ours, stored):
    if isinstance(stored, dict):
        return all(key in ours and holds(ours[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(ours) == len(stored) and all(map(holds, ours, stored))
    return ours == stored


def test_a_status_of_version_1():
    stored = json.loads(Path(__file__).with_name("status-v1.json").read_text())
    assert len(stored["incidents"]) == 3
    assert holds(JobStatus.model_validate(stored).to_json(), stored)
