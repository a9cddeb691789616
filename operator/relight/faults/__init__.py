"""The fault-mode library: kernel lines, counters and trainer errors to a cause, a blame and a cure."""

from relight.faults.finding import Finding
from relight.faults.library import Library

__all__ = ["Finding", "Library"]
