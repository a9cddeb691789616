"""Recovery times as `relight drill` measures them, each beside its baseline in the same drill.

Run from the repository's root: python -m benchmarks.recovery [host] [cluster]
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

from e2e.cluster import images
from e2e.cluster.cluster import SHARED_PATH
from e2e.jobs import workspace

NAMESPACE = "benchmark"


def drill(title, target, *options):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "relight", "drill", "--baseline", "--out", folder, *map(str, options)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            sys.exit(f"{title}: the drill failed\n{done.stdout[-3000:]}")
        (row,) = csv.DictReader(Path(folder, "summary.csv").read_text().splitlines())
    ours, worst, theirs = row["median_seconds"], row["p95_seconds"], row["baseline_median_seconds"]
    print(f"{title}: {row['speedup']} times faster (target: {target})")
    print(f"  Relight {ours} s (p95 {worst} s); the baseline {theirs} s", flush=True)


def host():
    drill("Rank killed, 4 ranks on one host", 10, "--local", "--ranks=4", "--fault=kill")


def cluster():
    with workspace(NAMESPACE) as (site, _), site.network():
        job = ["--kubeconfig", site.kubeconfig, "--namespace", NAMESPACE, "--image", images.TRAINER]
        job += ["--gpu", "--ranks=3", "--storage", SHARED_PATH, "--allow-cordon"]
        drill("Rank killed, 3 pods", 10, *job, "--fault=kill")
        drill("Xid 79, no spare, a free node", "over 1", *job, "--fault=xid")
        drill("Xid 79, one spare", 7, *job, "--fault=xid", "--spares=1")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["host", "cluster"]:
        {"host": host, "cluster": cluster}[name]()
