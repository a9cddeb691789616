"""The three ways in which a drill goes wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from pydantic import ValidationError

MAX_BYTES = 1 << 20


class DrillError(Exception):
    """The drill cannot be run. The message is for the user."""


class RunError(Exception):
    """One run failed. It is recorded, and the sweep goes on."""


class Interrupted(Exception):
    """A signal asked the drill to stop."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what can go wrong with a file into a `DrillError` that names it."""
    try:
        yield
    except UnicodeDecodeError:
        raise DrillError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise DrillError(f"{path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = f"at {'.'.join(map(str, first['loc']))}: " if first["loc"] else ""
        raise DrillError(f"{path}: {where}{first['msg']}") from None
    except (DrillError, ValueError, yaml.YAMLError, RecursionError) as error:
        text = str(error).replace('"<unicode string>", ', "")
        raise DrillError(f"{path}: {' '.join(text.split())}") from None


def read_text(path: Path) -> str:
    """For the small files that users write."""
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise DrillError("larger than 1 MiB")
    return text
