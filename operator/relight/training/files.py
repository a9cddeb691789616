"""Files that are whole or absent, that leave the page cache, and that travel between ranks."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from relight.training import codec

CHUNK_BYTES = 16 << 20
_MEMORY_SHARE = 0.5


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool) -> Iterator[BinaryIO]:
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("wb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems refuse, and need no asking
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def drop_from_cache(path: Path) -> None:
    """Where the GPU shares the host's memory, CUDA cannot allocate what the page cache holds."""
    with contextlib.suppress(OSError), path.open("rb") as stream:
        os.fdatasync(stream.fileno())  # dirty pages would stay
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def checksum(path: Path) -> dict[str, int]:
    crc = size = 0
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            crc, size = zlib.crc32(chunk, crc), size + len(chunk)
    return {"bytes": size, "crc32": crc}


def fits_in_memory(size: int) -> bool:
    """Whether this much can be taken with as much to spare, on the host and under the container's limit."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    room = int(fields["MemAvailable"].split()[0]) * 1024
    with contextlib.suppress(OSError, ValueError, KeyError):  # no limit
        cgroup = Path("/sys/fs/cgroup")
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        room = min(room, int((cgroup / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return size <= room * _MEMORY_SHARE


def send_bytes(group: Any, data: bytes, rank: int) -> None:
    group.send([torch.tensor([len(data)], device="cpu")], rank, 0).wait()
    if data:
        group.send([codec.from_bytes(data, torch.uint8, [-1])], rank, 0).wait()


def receive_bytes(group: Any, rank: int) -> bytes:
    size = torch.zeros(1, dtype=torch.int64, device="cpu")
    group.recv([size], rank, 0).wait()
    data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
    if len(data):
        group.recv([data], rank, 0).wait()
    return codec.to_bytes(data)


def copy_between(group: Any, rank: int, moves: list[tuple[int, int, Path, Path]], *, durable: bool) -> str | None:
    """Do this rank's share of (from rank, to rank, from path, to path), and return the first disk error.

    All ranks go through one list in one order, so none waits for ever. A disk error never breaks the exchange.
    """
    errors: list[OSError] = []
    for source, target, origin, path in moves:
        if rank == source:
            try:
                with origin.open("rb") as stream:
                    while chunk := stream.read(CHUNK_BYTES):
                        send_bytes(group, chunk, target)
            except OSError as error:
                errors.append(error)
            send_bytes(group, b"", target)
        elif rank == target:
            chunks = iter(lambda source=source: receive_bytes(group, source), b"")  # type: ignore[misc]
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path, durable=durable) as stream:
                    stream.writelines(chunks)
            except OSError as error:
                errors.append(error)
                for _ in chunks:
                    pass
            drop_from_cache(path)
    return str(errors[0]) if errors else None
