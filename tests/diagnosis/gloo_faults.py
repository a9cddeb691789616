"""Runs each fault on 3 real Gloo ranks and writes their dumps: gloo_faults.py FOLDER."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json

SIZE = 3


def healthy(rank, tensor):
    dist.gather(tensor, [tensor.clone() for _ in range(SIZE)] if rank == 0 else None)
    dist.scatter(tensor, [tensor.clone() for _ in range(SIZE)] if rank == 0 else None)
    dist.all_to_all_single(torch.ones(6), torch.ones(SIZE * (rank + 1)), [1, 2, 3], [rank + 1] * SIZE)
    if rank < 2:
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
    dist.barrier()
    return lambda: None


def never_joins(rank, tensor):
    return lambda: rank == 0 or dist.all_reduce(tensor, async_op=True)


def mismatch(rank, tensor):
    return lambda: dist.barrier(async_op=True) if rank == 1 else dist.all_reduce(tensor, async_op=True)


def subgroup(rank, tensor):
    pair = dist.new_group([1, 2])
    if rank:
        dist.all_reduce(tensor, group=pair)
    return lambda: rank == 2 or dist.all_reduce(tensor, group=pair if rank else None, async_op=True)


def run(fault, rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=SIZE)
    tensor = torch.ones(4)
    dist.all_reduce(tensor)
    last_call = fault(rank, tensor)
    # An entry is retired just after its caller wakes.
    while not all(entry["retired"] for entry in json.loads(_dump_fr_trace_json())["entries"]):
        time.sleep(0.005)
    last_call()
    dump = _dump_fr_trace() if (fault, rank) == (mismatch, 1) else _dump_fr_trace_json()
    (folder / f"rank_{rank}").write_bytes(dump)
    # Leaving early would fail the others' collectives.
    while len(list(folder.glob("rank_*"))) < SIZE:
        time.sleep(0.005)


if __name__ == "__main__":
    for fault in (healthy, never_joins, mismatch, subgroup):
        folder = Path(sys.argv[1], fault.__name__)
        folder.mkdir()
        for rank in range(SIZE):
            if not os.fork():
                run(fault, rank, folder)
                os._exit(0)
        assert [os.wait()[1] for _ in range(SIZE)] == [0] * SIZE
