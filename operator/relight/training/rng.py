"""The random streams of one rank: Python's, NumPy's, torch's and CUDA's."""

import array
import json
import random
import sys

import torch

from relight.training import codec

PREFIX = "rng:"


def capture() -> dict[str, bytes]:
    _, words, gauss = random.getstate()
    streams = {
        "rng:python": codec.join([array.array("I", words).tobytes(), json.dumps(gauss).encode()]),
        "rng:torch": codec.to_bytes(torch.get_rng_state()),
    }
    if numpy := sys.modules.get("numpy"):
        name, key, *rest = numpy.random.get_state()
        streams["rng:numpy"] = codec.join([key.tobytes(), json.dumps([name, *rest]).encode()])
    if torch.cuda.is_initialized():
        streams["rng:cuda"] = codec.to_bytes(torch.cuda.get_rng_state())
    return streams


def restore(streams: dict[str, bytes]) -> None:
    words, gauss = codec.split(streams["rng:python"])
    random.setstate((random.Random.VERSION, tuple(array.array("I", words)), json.loads(gauss)))
    torch.set_rng_state(codec.from_bytes(streams["rng:torch"], torch.uint8, [-1]))
    if "rng:numpy" in streams and (numpy := sys.modules.get("numpy")):
        key, rest = codec.split(streams["rng:numpy"])
        name, *values = json.loads(rest)
        numpy.random.set_state((name, numpy.frombuffer(key, numpy.uint32), *values))
    if "rng:cuda" in streams and torch.cuda.is_available():
        torch.cuda.set_rng_state(codec.from_bytes(streams["rng:cuda"], torch.uint8, [-1]))


def branch(rank: int) -> None:
    """Turn a copy of another rank's streams into new ones, for a rank that the job did not have before."""
    seed = (int(torch.randint(1 << 31, (), device="cpu")) + rank) % (1 << 32)
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
