"""Carries out the node policy."""

from relight.controller.nodes.keeper import NodeKeeper

__all__ = ["NodeKeeper"]
