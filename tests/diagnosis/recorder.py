"""Writes dumps as torch's flight recorder does."""

import itertools
from collections import Counter

FRAMES = [
    {"name": "all_reduce", "filename": "/venv/site-packages/torch/distributed/distributed_c10d.py", "line": 2696},
    {"name": "main", "filename": "/app/train.py", "line": 41},
]


class Cluster:
    """Group "0" is the world. With Gloo, `done` stands for retired, which a failed operation is too."""

    def __init__(self, size, *, backend="nccl", groups=None, warm=3):
        self.ranks, self.backend = range(size), backend
        self.groups = {"0": list(self.ranks), **(groups or {})}
        self.entries = {rank: [] for rank in self.ranks}
        self.clock = itertools.count(1)
        self.counts, self.status, self.first_id = Counter(), {}, Counter()
        for _ in range(warm):
            for name, members in self.groups.items():
                self.call(members, group=name, done=True)

    def others(self, *ranks):
        return [rank for rank in self.ranks if rank not in ranks]

    def call(self, ranks, op="all_reduce", *, group="0", done=False, **tensor):
        for rank in ranks:
            self.counts[rank, group, False] += 1
            self._record(rank, group, op, done=done, **tensor)

    def transfer(self, rank, op, peer, *, group="0", done=False, **tensor):
        self.counts[rank, group, True] += 1
        self._record(rank, group, self._p2p(rank, op, peer, group), done=done, p2p=True, **tensor)

    def batch(self, rank, *transfers, group="0", done=False):
        self.counts[rank, group, True] += 1
        for op, peer in transfers:
            self._record(rank, group, self._p2p(rank, op, peer, group), done=False, p2p=True)
        self._record(rank, group, "coalesced", done=done, p2p=True)

    def coalesced(self, ranks, sizes, *, group="0", done=False):
        for rank in ranks:
            self.counts[rank, group, False] += 1
            for size in sizes:
                self._record(rank, group, "_broadcast_oop", done=False, shape=[size])
            self._record(rank, group, "coalesced", done=done)

    def initialise_again(self):
        self.counts.clear()
        self.first_id.update(dict.fromkeys(self.ranks, len(self.groups)))

    def dumps(self, *, keep=2000, active_only=False, without=()):
        return {rank: self._dump(rank, keep, active_only) for rank in self.others(*without)}

    def _dump(self, rank, keep, active_only):
        config = {name: {"name": name, "desc": "", "ranks": str(self.groups[name])} for name in self._own(rank)}
        if self.backend == "gloo":
            config = {"": {"name": "", "desc": "", "ranks": str(self.groups["0"] if len(self.groups) == 1 else [])}}
        entries = [e for e in self.entries[rank][-keep:] if not (active_only and e["state"] == "completed")]
        return {"version": "2.10", "pg_config": config, "pg_status": self.status.get(rank, {}), "entries": entries}

    def _own(self, rank):
        return [name for name, members in self.groups.items() if rank in members]

    def _p2p(self, rank, op, peer, group):
        index = self.groups[group].index
        return f"{op} {index(rank)}{'->' if op == 'send' else '<-'}{index(peer)}"

    def _record(self, rank, group, op, *, done, p2p=False, shape=(1024,), dtype="Float"):
        pg_id = self.first_id[rank] + self._own(rank).index(group)
        status = self.status.setdefault(rank, {}).setdefault(str(pg_id), {"last_completed_collective": -1})
        status["last_enqueued_collective"] = self.counts[rank, group, p2p]
        if done:
            status["last_completed_collective"] = self.counts[rank, group, p2p]
        self.entries[rank].append(
            {
                "record_id": len(self.entries[rank]),
                "pg_id": pg_id,
                "process_group": [group, "default_pg" if group == "0" else "undefined"],
                "collective_seq_id": self.counts[rank, group, False],
                "p2p_seq_id": self.counts[rank, group, True],
                "profiling_name": f"{self.backend}:{op}",
                "time_created_ns": next(self.clock),
                "input_sizes": [list(shape)],
                "input_dtypes": [dtype],
                "output_sizes": [list(shape)],
                "output_dtypes": [dtype],
                "state": "completed" if done and self.backend == "nccl" else "scheduled",
                "retired": done,
                "is_p2p": p2p,
                "frames": FRAMES,
            }
        )
