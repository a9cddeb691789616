"""Cuts a log of any size into blocks of lines, and finds the few lines that are worth a closer look."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress

# A line with none of these, in any letter case, matches no row. Each costs one pass over the log.
KEYWORDS = (
    *("nvrm", "mlx5", "aer: ", "severity=", "link ", "cable removal", "oom_reaper"),
    *("nccl warn", "net/ib", "ibv_", "gloo/transport", "watchdog", "duplicate gpu", "no socket interface"),
    *("exitcode", "signal", "segmentation", "keyboardinterrupt", "bad_alloc", "no space left", "no module named"),
    *("not found", "connection closed", "assert", "exception", "timed out", "timeout", "memory", "kill", "fail"),
    *("[errno", "error"),
)
FRAME = b'file "'
MAX_LINE = 4096

_BLOCK = 1 << 18
_NEEDLES = (FRAME, *(word.encode() for word in KEYWORDS))
_REPEATS = 32
_LINE_ENDS = bytes.maketrans(b"\r", b"\n")
_XID_KEY = re.compile(rb"Xid \([^)\n]{0,40}\): \d+,")


def blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Whole lines, a bounded amount at a time. A progress bar's carriage return ends a line too."""
    rest = b""
    for chunk in chunks:
        for start in range(0, len(chunk), _BLOCK):
            # A log that was open at a power loss holds runs of NUL.
            text = rest + chunk[start : start + _BLOCK].translate(_LINE_ENDS, b"\0")
            end = text.rfind(b"\n") + 1
            if len(text) - end > _BLOCK:
                # The pieces of an endless line overlap, so that no message is cut in two.
                yield text + b"\n"
                rest = text[-MAX_LINE:]
            else:
                yield text[:end]
                rest = text[end:]
    yield rest + b"\n"


def thin(block: bytes) -> bytes:
    """Keeps only the first and the last of many lines that differ in nothing but their numbers."""
    # The lines around a traceback tell whether the rank outlived it, so all of them count.
    if len(block) < _BLOCK // 2 or 0 < block.count(b'File "') < 500:
        return block
    shapes = block.translate(None, b"0123456789abcdef ").split(b"\n")
    counts = Counter(shapes)
    common = [shape for shape, count in counts.items() if count > _REPEATS]
    if not common:
        return block
    rare = counts.keys() - common
    keep = list(map(rare.__contains__, shapes))
    backwards = shapes[::-1]
    for shape in common:
        keep[shapes.index(shape)] = keep[-1 - backwards.index(shape)] = True
    # An Xid's numbers are its meaning.
    if any(b"Xi(" in shape for shape in common):
        for key in set(_XID_KEY.findall(block)):
            keep[block.count(b"\n", 0, block.find(key))] = True
    return b"\n".join(compress(block.split(b"\n"), keep)) + b"\n"


def candidates(block: bytes) -> list[int]:
    """Where the lines with a keyword start, in order. In an overlong line, a little before each keyword."""
    lower = block.lower()
    starts = set()
    for needle in _NEEDLES:
        at = lower.find(needle)
        while at >= 0:
            floor = max(0, at - MAX_LINE // 2)
            start = lower.rfind(b"\n", floor, at) + 1 or floor
            starts.add(start)
            end = lower.find(b"\n", at, start + MAX_LINE)
            at = lower.find(needle, end if end >= 0 else at + MAX_LINE // 4)
    return sorted(starts)
