"""Tells a pod that will never start from one that the kubelet has yet to start."""

from relight.cli.cluster import Object
from relight.drill.errors import RunError

_HOPELESS = {"ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError"}
# Kubelets race to create a subPath on shared storage, and the loser fails until its next try.
_SUB_PATH_SECONDS = 60


class Starts:
    def __init__(self) -> None:
        self._failing_since: dict[str, float] = {}

    def check(self, pod: Object, now: float) -> None:
        name, status = pod["metadata"]["name"], pod["status"]
        for each in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
            waiting = each["state"].get("waiting", {})
            if (reason := waiting.get("reason")) not in _HOPELESS:
                continue
            message = waiting.get("message", "")
            if "subPath" not in message or now - self._failing_since.setdefault(name, now) > _SUB_PATH_SECONDS:
                raise RunError(f"pod {name} cannot start: {reason}: {message}")
