"""The controller with up to 1,250 simulated nodes and launchers, against a real API server.

Run from the repository's root: python -m benchmarks.scale [NODESxJOBS ...]
"""

import asyncio
import json
import statistics
import sys

from benchmarks.process import cpu_seconds, peak_megabytes
from e2e.cluster import running
from e2e.fleet import operating

IDLE_SECONDS = 60  # one resync, and two status refreshes
FAULTS = 20  # fills the list of incidents


async def measure(fleet, nodes, jobs):
    await fleet.start(nodes=nodes, jobs=jobs)
    await asyncio.sleep(5)
    pid = fleet.operator.pid
    writes, cpu = fleet.writes(), cpu_seconds(pid)
    await asyncio.sleep(IDLE_SECONDS)
    cpu, writes = (cpu_seconds(pid) - cpu) / IDLE_SECONDS, fleet.writes() - writes
    times = []
    for _ in range(FAULTS):
        times.append(await fleet.crash())
        statuses = await fleet.wait_until_training()
    assert sum(each["totals"]["incidents"] for each in statuses) == FAULTS, "a fault was counted twice, or invented"
    size = max(len(json.dumps(each, separators=(",", ":"))) for each in statuses)
    print(
        f"{nodes} nodes as {jobs} jobs: fault to last restart command {statistics.median(times):.3f} s"
        f" (worst {max(times):.3f}); idle {cpu:.2f} cores and {writes} API writes in {IDLE_SECONDS} s;"
        f" peak {peak_megabytes(pid):.0f} MB; largest status {size / 1000:.0f} KB",
        flush=True,
    )


if __name__ == "__main__":
    for shape in sys.argv[1:] or ["125x1", "1250x1", "1250x200"]:
        with running(0, name="scale") as cluster, operating(cluster) as fleet:
            asyncio.run(measure(fleet, *map(int, shape.split("x"))))
