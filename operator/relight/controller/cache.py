"""The watched objects, as last seen."""

from collections import defaultdict

from relight.api import names
from relight.controller.kube import Object


class Cache:
    def __init__(self) -> None:
        self.jobs: dict[str, Object] = {}  # by UID
        self.nodes: dict[str, Object] = {}  # by name
        # The pods that we manage, by their job's UID and then by name. Those of no job, such as probes, are under "".
        self.pods: defaultdict[str, dict[str, Object]] = defaultdict(dict)


def job_uid_of(pod: Object) -> str:
    return str(pod["metadata"].get("labels", {}).get(names.JOB_UID_LABEL, ""))
