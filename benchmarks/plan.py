"""Times `relight plan` on a year at 1,250 nodes, and sets its goodput beside the closed form."""

import argparse
import json
import subprocess
import sys
import time
from typing import Any

NODES, RATE, RECOVERY, INTERVAL, PAUSE = 1250, 4.2, 30, 600, 5


def plan(*options: object) -> tuple[float, dict[str, Any]]:
    command = [sys.executable, "-m", "relight", "plan", "--nodes", NODES, "--recovery", RECOVERY, "--json", *options]
    start = time.perf_counter()
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - start, json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", help="InfiniteHBD's fault_trace.json; without it, a like failure rate")
    trace = parser.parse_args().trace
    source = [trace, "--trace-nodes", 400] if trace else ["--failure-rate", RATE]

    seconds, result = plan(*source, "--spares", 40)
    print(f"a year, {result['inputs']['seeds']} seeds: {seconds:.2f} s (target 2 s); {result['availability']:.2%} up")
    seconds, result = plan(*source, "--target", "98%")
    print(f"the search for spares: {seconds:.2f} s; 98% takes {result['spares_needed']}")

    checkpoints = ["--checkpoint-interval", INTERVAL, "--checkpoint-pause", PAUSE]
    _, result = plan("--failure-rate", RATE, "--spares", 40, *checkpoints)
    closed_form = (1 - NODES * RATE / 1000 / 86_400 * (RECOVERY + INTERVAL / 2)) / (1 + PAUSE / INTERVAL)
    print(f"goodput with independent faults: replayed {result['goodput']:.3%}, closed form {closed_form:.3%}")


if __name__ == "__main__":
    main()
