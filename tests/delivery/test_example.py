import subprocess
import sys

import torch

from e2e.demo import SCRIPT, parse


def train(folder, steps):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["--nproc-per-node=2", SCRIPT, f"--checkpoint-dir={folder}", f"--steps={steps}"]
    log = subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout
    losses = {int(line.fields["step"]): float(line.fields["loss"]) for line in parse(log, "") if "step" in line.fields}
    return losses, torch.load(folder / "latest.pt")["model"]


def test_the_example_learns_under_plain_torchrun_and_resumes_to_the_same_weights(tmp_path):
    losses, weights = train(tmp_path / "whole", 40)
    assert losses[40] < losses[1] - 1.5

    train(tmp_path / "parts", 15)
    resumed_losses, resumed_weights = train(tmp_path / "parts", 40)
    assert resumed_losses == {step: losses[step] for step in range(16, 41)}
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)
