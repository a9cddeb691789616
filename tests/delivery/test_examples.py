import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
RELIGHT = Path(sys.executable).with_name("relight")


@pytest.mark.parametrize("script", ["train.py", "train_with_run.py"])
def test_an_example_trains_and_resumes_with_torch_alone(tmp_path, script):
    """`pip install torch` brings no NumPy."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/numpy.py").write_text("raise ModuleNotFoundError(\"No module named 'numpy'\", name='numpy')")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PATH": f"{RELIGHT.parent}:{os.environ['PATH']}"}
    for start, end in ((0, 2), (2, 4)):
        command = [RELIGHT, "run", "--nproc-per-node=2", EXAMPLES / script, f"--steps={end}", "--checkpoint-dir=ckpt"]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert re.findall(r"from=(\d+)", done.stdout) == [str(start)] * 2
        assert f"finished at step {end}, with no faults" in done.stderr
