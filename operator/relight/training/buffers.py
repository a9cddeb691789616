"""Modules' buffers, such as BatchNorm's statistics. A forward pass changes them, and differently on each rank."""

import json

import torch

from relight.training import codec, internals

_SMALL_BYTES = 64 << 10
_STEPS_COMPARED = 3


class Buffers:
    """Small ones are always kept. A large one, usually a mask or a table, is kept from when it is seen to change."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        tables = {id(table): table for module in modules for table in internals.buffer_tables(module)}
        self._slots = [(table, name) for table in tables.values() for name in table]
        self._constant: dict[int, tuple[torch.Tensor, int, torch.Tensor | None]] = {}
        self._originals: dict[int, torch.Tensor] = {}  # of those seen to change in this step
        self._steps = 0
        self.watch()

    def watch(self) -> None:
        for index, (table, name) in enumerate(self._slots):
            if (tensor := table[name]) is not None and tensor.nbytes > _SMALL_BYTES:
                self._constant[index] = (tensor, internals.versions([tensor])[0], tensor.clone())

    def stepped(self) -> None:
        self._steps += 1
        self._originals.clear()
        if self._steps == _STEPS_COMPARED:
            self._constant = {index: (tensor, version, None) for index, (tensor, version, _) in self._constant.items()}

    def capture(self) -> bytes:
        self._notice_changes()
        by_device: dict[torch.device, list[tuple[int, torch.Tensor]]] = {}
        for index, (table, name) in enumerate(self._slots):
            tensor = table[name]
            if index not in self._constant and type(tensor) is torch.Tensor and tensor.layout is torch.strided:
                by_device.setdefault(tensor.device, []).append((index, tensor))
        layout = [(i, str(t.dtype), t.shape, t.nbytes) for kept in by_device.values() for i, t in kept]
        # One copy for each device, since each waits for the GPU.
        data = [codec.to_bytes(torch.cat([codec.as_bytes(t) for _, t in kept])) for kept in by_device.values()]
        return codec.join([json.dumps(layout).encode(), b"".join(data)])

    @torch.no_grad()
    def restore(self, state: bytes) -> None:
        self._notice_changes()
        for index, original in self._originals.items():
            self._put(index, original)
        layout, data = codec.split(state)
        at = 0
        for index, dtype, shape, size in json.loads(layout):
            self._constant.pop(index, None)
            self._put(index, codec.from_bytes(data[at : at + size], codec.dtype_of(dtype), shape))
            at += size

    def _put(self, index: int, value: torch.Tensor) -> None:
        table, name = self._slots[index]
        if table[name] is None:  # a cache that a forward pass fills, on a device that only it knows
            return
        if table[name].shape == value.shape and table[name].dtype == value.dtype:
            table[name].copy_(value)
        else:
            table[name] = value.to(table[name].device)

    def _notice_changes(self) -> None:
        for index, (tensor, version, original) in list(self._constant.items()):
            table, name = self._slots[index]
            # A write through `.data` leaves the version as it is, so contents are compared in the first steps.
            if (
                table[name] is not tensor
                or internals.versions([tensor])[0] != version
                or (original is not None and not torch.equal(original, tensor))
            ):
                del self._constant[index]
                if original is not None:
                    self._originals[index] = original
