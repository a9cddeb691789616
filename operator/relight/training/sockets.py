"""Releasing a rank that is blocked in Gloo.

Neither `abort` nor `destroy_process_group` does that; shutting its sockets down does, even when the peer is cut off.
Gloo's sockets are told from the script's by what only Gloo does: it sets a group's timeout, for both directions, on a
socket that never blocks.
"""

import contextlib
import os
import socket
import stat
import struct

_TIMEVAL = struct.Struct("ll")
_TICK = 0.02  # the kernel rounds a timeout to its clock


def shut_down_gloo(timeouts: set[float]) -> None:
    """Shut down this process's connections of the Gloo groups that have one of these timeouts."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # closed since it was listed
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode) or os.get_blocking(descriptor):
                continue
            with socket.socket(fileno=os.dup(descriptor)) as connection:
                found = [_seconds(connection, option) for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO)]
                if found[0] == found[1] > 0 and any(abs(found[0] - each) < _TICK for each in timeouts):
                    connection.shutdown(socket.SHUT_RDWR)


def _seconds(connection: socket.socket, option: int) -> float:
    seconds, microseconds = _TIMEVAL.unpack(connection.getsockopt(socket.SOL_SOCKET, option, _TIMEVAL.size))
    return float(seconds + microseconds / 1e6)
