"""The causes that the policy finds by itself. The fault-mode library has the others."""

from relight.api import record

EVICTION = "eviction"
PREEMPTION = "preemption"
NODE_SHUTDOWN = "node-shutdown"
POD_DELETED = "pod-deleted"
LAUNCHER_LOST = "launcher-lost"
NODE_LOST = "node-lost"
KILLED = "killed"
RESTART_TIMEOUT = "restart-timeout"
STALL = "stall"
STRAGGLER = "straggler"
NON_FINITE_LOSS = "non-finite-loss"
# The node policy's.
MANUAL = record.MANUAL
NODE_CONDITION = "node-condition"
PROBE_FAILED = "probe-failed"

OWN = frozenset(value for name, value in list(globals().items()) if name.isupper())
