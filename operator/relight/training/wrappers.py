"""Putting DDP, FSDP, loss scalers and gradients back to where a step began."""

import torch

from relight.training import internals
from relight.training.objects import Objects


class Wrappers:
    """DDP sums its first backward pass in one bucket layout and all later ones in another, which changes the last bits.

    So a new reducer that takes over after step 0 gets one pass that is thrown away.
    """

    def __init__(self, objects: Objects, step: int) -> None:
        self._objects = objects
        self._settles_after = max(map(internals.passes_to_settle, objects.ddps), default=0)
        self._first, self._passes = step, 0
        self._carried: list[torch.Tensor | None] | None = None

    @property
    def needs_warm_up(self) -> bool:
        return self._passes < min(self._first, self._settles_after)

    def passed(self) -> None:
        """All ranks have finished a backward pass."""
        self._passes += 1

    def repair(self, step: int) -> None:
        """After new groups. Until its second pass is over, a reducer may hold either layout, and ranks may differ."""
        for ddp in self._objects.ddps:
            internals.point_ddp(ddp)
        if self._passes < 2 or any(ddp.static_graph for ddp in self._objects.ddps):
            for ddp in self._objects.ddps:
                internals.renew_ddp(ddp)
            self._first, self._passes = step, 0

    def has_gradients(self) -> bool:
        objects = self._objects
        return bool(objects.optimizers) and (bool(objects.fsdps) or any(p.grad is not None for p in objects.parameters))

    def keep_gradients(self, carried: bool) -> None:
        parameters = self._objects.parameters
        self._carried = [None if p.grad is None else p.grad.clone() for p in parameters] if carried else None

    @property
    def can_rewind(self) -> bool:
        return self._carried is None or not self._objects.fsdps  # FSDP carries gradients out of our sight

    def rewind(self) -> None:
        for root in self._objects.fsdps:
            internals.reset_fsdp(root)
        for scaler in self._objects.scalers:
            internals.reset_scaler(scaler)
        for index, parameter in enumerate(self._objects.parameters):
            kept = self._carried[index] if self._carried else None
            parameter.grad = None if kept is None else kept.clone()
