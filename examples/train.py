"""Trains a small transformer to write Python, byte by byte, on the source of the standard library.

An ordinary torchrun script that knows nothing of Relight:

    torchrun --nproc-per-node 2 train.py --checkpoint-dir /tmp/ckpt
"""

import argparse
import io
import os
import sys
import sysconfig
from datetime import datetime, timezone
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = max(1, width // 32)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.think(x)


class LanguageModel(nn.Module):
    def __init__(self, width, layers, context):
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text):
        return self.predict(self.blocks(self.bytes(text) + self.positions.weight[: text.shape[1]]))


def log(message):
    # One write, so that the lines of several ranks do not run into each other.
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    sys.stdout.write(f"{now} rank={dist.get_rank()} {message}\n")
    sys.stdout.flush()


def read_corpus():
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray().join(source.read_bytes() for source in sources), dtype=torch.uint8)


def batch_of(corpus, step, options):
    """Depends only on the step and the rank, so a run that resumes sees the data that it would have seen."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    starts = torch.randint(len(corpus) - options.context, (options.batch, 1), generator=generator)
    return corpus[starts + torch.arange(options.context + 1)].long()


def save(path, state):
    """A crash at any point leaves the previous checkpoint whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with open(partial, "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load(path, device):
    """Only rank 0 reads and writes the file, so the nodes need no shared disk."""
    # In tensors, since broadcast_object_list needs NumPy, which torch does not bring.
    saved = path.read_bytes() if dist.get_rank() == 0 and path.exists() else None
    size = torch.tensor(-1 if saved is None else len(saved), device=device)
    dist.broadcast(size, 0)
    if size < 0:
        return None
    data = bytearray(saved or int(size))
    here = torch.frombuffer(data, dtype=torch.uint8)
    shared = here.to(device)
    dist.broadcast(shared, 0)
    here.copy_(shared)
    return torch.load(io.BytesIO(data), map_location="cpu")


@torch.no_grad()
def sample(model, context, device):
    text = torch.tensor([list(b"def ")], device=device)
    for _ in range(120):
        odds = (model(text[:, -context:])[:, -1] / 0.7).softmax(-1)
        text = torch.cat([text, odds.multinomial(1)], dim=1)
    return bytes(text[0].tolist()).decode(errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint-dir", type=Path, default=Path("checkpoints"))
    parser.add_argument("--checkpoint-every", type=int, default=20)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--width", type=int, default=64, help="a multiple of 32")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--batch", type=int, default=8, help="for each rank")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    corpus = read_corpus()
    model = LanguageModel(options.width, options.layers, options.context).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    path = options.checkpoint_dir / "latest.pt"
    done = 0
    if state := load(path, device):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    ddp = DistributedDataParallel(model)
    log(f"pid={os.getpid()} from={done}")

    for step in range(done + 1, options.steps + 1):
        text = batch_of(corpus, step, options).to(device)
        optimizer.zero_grad()
        loss = cross_entropy(ddp(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            log(f"step={step} loss={loss.item():.4f}")
            if step % options.checkpoint_every == 0 or step == options.steps:
                save(path, {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()})

    if dist.get_rank() == 0:
        log(f"sample={sample(model, options.context, device)!a}")
    dist.barrier()
    del ddp  # torch can deadlock when DDP outlives its Gloo group
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
