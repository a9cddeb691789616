"""The model of train.py under `relight.Run`: a fault costs no step, and changes no bit of the result.

    relight run --nproc-per-node 2 train_with_run.py --checkpoint-dir /tmp/ckpt

Kill one of the ranks that it prints, or stop it and start it again with another number of them.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from train import LanguageModel, log, read_corpus, sample

import relight


def batch_of(corpus, step, options):
    """The global batch depends on the step alone, so it is the same whatever the number of ranks."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(corpus) - options.context, (options.global_batch, 1), generator=generator)
    return corpus[starts + torch.arange(options.context + 1)].long()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint-dir", help="default: the job's spec.checkpoint.path")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--width", type=int, default=64, help="a multiple of 32")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--global-batch", type=int, default=24, help="for all ranks together; at least one each")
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
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    run = relight.Run(model=ddp, optimizer=optimizer, scheduler=scheduler, checkpoint_dir=options.checkpoint_dir)
    log(f"pid={os.getpid()} from={run.completed}")
    mine = run.share(options.global_batch)
    weight = len(mine) * run.world_size / options.global_batch  # DDP averages over ranks, whose shares may differ

    for step in run.steps(options.steps):
        with step:
            text = batch_of(corpus, step.index, options)[mine.start : mine.stop].to(device)
            optimizer.zero_grad()
            loss = cross_entropy(ddp(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
            (loss * weight).backward()
            optimizer.step()
            scheduler.step()
            step.report(loss=loss)
            if run.rank == 0:
                log(f"step={step.index + 1} loss={loss.item():.4f}")

    with relight.quiet(120, "sampling"):
        if run.rank == 0:
            log(f"sample={sample(model, options.context, device)!a}")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
