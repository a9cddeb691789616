"""Reads a Pod's status."""

from collections.abc import Iterator
from typing import Any

_CANNOT_START = {"ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError"}


def start_troubles(status: dict[str, Any]) -> Iterator[str]:
    """The kubelet's reason and message for each container that it cannot start."""
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") in _CANNOT_START:
            yield f"{waiting['reason']}: {waiting.get('message', '')}"
