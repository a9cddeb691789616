"""Restoring handed-off state: from this node's launcher where it has it, else from another node."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from relight.training import bundle, codec, pieces, transfer
from relight.training.choice import Handoff, sender
from relight.training.marks import Mark
from relight.training.objects import Objects
from relight.training.shelf import EVERYONE, Item
from relight.training.team import Team


def restore(team: Team, objects: Objects, handoff: Handoff, paths: dict[Item, Path]) -> Mark:
    marks = {item.rank: (item, holders) for item, holders in handoff.marks}
    everyone = range(team.size)
    wanted = [(*marks.get(rank, handoff.marks[0]), rank) for rank in everyone]
    for item, holders in handoff.bundles:
        # At another size each rank picks its part out of every shard.
        ranks = everyone if item.rank == EVERYONE or handoff.world != team.size else [item.rank]
        wanted += [(item, holders, rank) for rank in ranks]
    moves = [(item, sender(holders, rank, team.nodes), rank) for item, holders, rank in wanted]
    group = team.group("restore") if any(source != target for _, source, target in moves) else None
    # Sending comes first: a rank that waits for data should not also wait for its sender's own reading.
    moves.sort(key=lambda move: move[1] == move[2])

    filler, mark = _Filler(objects), b""
    for item, source, target in moves:
        if team.rank not in (source, target):
            continue
        is_mark = item.kind in ("mark", "guess")
        if team.rank != source:
            data = transfer.receive_bytes(group, source)
        else:
            data = paths[item].read_bytes() if is_mark else bundle.header_of(paths[item])
        if team.rank != target:
            transfer.send_bytes(group, data, target)
            if not is_mark:
                _send(group, bundle.tensors_of(paths[item]), target)
        elif is_mark:
            mark = data
        elif team.rank == source:
            filler.read(data, bundle.tensors_of(paths[item]))
        else:
            filler.receive(data, group, source)
    objects.load(filler.tree)
    objects.private |= handoff.bundles[0][0].kind == "private"
    if group:  # closing it under a peer that still receives would fail that peer
        team.agree("restored", None, lambda _: None)
    return Mark.unpack(mark)


def _send(group: Any, tensors: Iterator[torch.Tensor], target: int) -> None:
    for tensor in tensors:
        if tensor.numel():
            group.send([codec.as_bytes(tensor)], target, 0).wait()


class _Filler:
    """Puts pieces into the tensors that the script's objects will load."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self.tree: dict[str, Any] = {}
        self._targets: dict[str, tuple[torch.Tensor, pieces.Piece]] = {}

    def _open(self, header: bytes) -> list[pieces.Piece]:
        skeleton, found = bundle.parse(header)
        if not self.tree:
            self.tree, flat = self._objects.targets(skeleton)
            self._targets = {key: (pieces.local_of(each), pieces.piece_of(key, each)) for key, each in flat.items()}
        return found

    def read(self, header: bytes, tensors: Iterator[torch.Tensor]) -> None:
        for piece, tensor in zip(self._open(header), tensors, strict=True):
            pieces.copy_overlap(tensor, piece, *self._targets[piece.key])

    def receive(self, header: bytes, group: Any, source: int) -> None:
        for piece in self._open(header):
            target, place = self._targets[piece.key]
            direct = place == piece and target.is_cpu and target.is_contiguous()
            tensor = target if direct else torch.empty(piece.shape, dtype=codec.dtype_of(piece.dtype), device="cpu")
            if tensor.numel():
                group.recv([codec.as_bytes(tensor)], source, 0).wait()
            if not direct:
                pieces.copy_overlap(tensor, piece, target, place)
