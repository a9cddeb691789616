"""Times `relight diagnose` beside torchfrtrace on the same pickles, and again alone on a larger job."""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CULPRIT = 3


def entry(index: int, *, finished: bool) -> dict[str, object]:
    created = 1_700_000_000_000_000_000 + index * 1_000_000
    elements = 1024 * (1 + index % 8)
    return {
        "record_id": index,
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "thread_name": "python3",
        "thread_id": "23456244340032",
        "collective_seq_id": index + 1,
        "p2p_seq_id": 0,
        "op_id": index + 1,
        "profiling_name": "nccl:all_reduce",
        "time_created_ns": created,
        "input_sizes": [[elements]],
        "input_dtypes": ["Float"],
        "output_sizes": [[elements]],
        "output_dtypes": ["Float"],
        "state": "completed" if finished else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": created + 500_000 if finished else None,
        "retired": finished,
        "timeout_ms": 600_000,
        "is_p2p": False,
    }


def write_dumps(folder: Path, *, ranks: int, entries: int) -> None:
    """All ranks but one wait in the last all-reduce."""

    def dump(count: int) -> bytes:
        status = {"last_enqueued_collective": count, "last_completed_collective": entries - 1}
        content = {
            "version": "2.10",
            "pg_config": {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(ranks)))}},
            "pg_status": {"0": status},
            "entries": [entry(index, finished=index < entries - 1) for index in range(count)],
        }
        return pickle.dumps(content, protocol=2)

    waiting, absent = dump(entries), dump(entries - 1)
    for rank in range(ranks):
        (folder / f"trace_{rank}").write_bytes(absent if rank == CULPRIT else waiting)


def measure(*command: str) -> tuple[float, float, str]:
    """Returns seconds, the peak memory of the largest process in MB, and the output."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=output, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        if status:
            sys.exit(f"{command[0]} failed:\n{output.read()}")
        return seconds, usage.ru_maxrss / 1024, output.read()


def run(*, ranks: int, entries: int, baseline: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(Path(folder), ranks=ranks, entries=entries)
        seconds, megabytes, output = measure("relight", "diagnose", folder, "--json")
        if json.loads(output)["culprits"] != [CULPRIT]:
            sys.exit(f"wrong diagnosis: {output}")
        size = f"{ranks} ranks x {entries} entries"
        print(f"{size}: relight diagnose {seconds:.2f} s, {megabytes:.0f} MB in its largest process")
        if baseline:
            theirs, megabytes, _ = measure("torch.distributed.flight_recorder.fr_trace", folder, "--prefix", "trace_")
            print(f"{size}: torchfrtrace {theirs:.2f} s, {megabytes:.0f} MB; {theirs / seconds:.1f} times as long")
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--large-ranks", type=int, default=1024)
    parser.add_argument("--entries", type=int, default=2000)
    options = parser.parse_args()
    small = run(ranks=options.ranks, entries=options.entries, baseline=True)
    large = run(ranks=options.large_ranks, entries=options.entries, baseline=False)
    print(f"{options.large_ranks / options.ranks:g} times the ranks took {large / small:.1f} times as long")


if __name__ == "__main__":
    main()
