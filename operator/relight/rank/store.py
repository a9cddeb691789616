"""The rendezvous store: its server, which is a process of its own, and how ranks reach it."""

import os
import signal
import socket
from typing import Any, NoReturn

from relight.rank.link import connect

_SHARED = "TORCHELASTIC_USE_AGENT_STORE"


def serve(listener: int) -> NoReturn:
    from torch.distributed import TCPStore

    with socket.socket(fileno=os.dup(listener)) as bound:
        host, port = bound.getsockname()[:2]
    host = "127.0.0.1" if host in ("0.0.0.0", "::") else host
    _store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    while True:
        signal.pause()


def install(module: Any) -> None:
    """Called with `torch.distributed.rendezvous` as soon as that has been imported."""
    create = getattr(module, "_create_c10d_store", None)
    if create is None:
        return

    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        connect()  # so that the launcher knows of a rank that hangs before its first step
        ours = os.environ.get("RELIGHT_STORE_PORT")
        if ours in (None, str(port)) or os.environ.get(_SHARED) != "True":
            return create(hostname, port, *args, **kwargs)
        # The script chose a port of its own, where nothing listens unless its rank 0 does.
        os.environ[_SHARED] = "False"
        try:
            return create(hostname, port, *args, **kwargs)
        finally:
            os.environ[_SHARED] = "True"

    module._create_c10d_store = create_store
