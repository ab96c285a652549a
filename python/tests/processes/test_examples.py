import pathlib
import subprocess
import sys

import pytest


@pytest.mark.parametrize("options", [[], ["--compile", "aot_eager"]])
def test_a_mixture_of_experts_has_the_gradients_of_its_dense_twin(device, options):
    example = pathlib.Path(__file__).parents[2] / "examples" / "train_moe.py"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node", "2", example, "--device", device]
    done = subprocess.run([*command, *options], stdout=subprocess.PIPE, text=True, timeout=300)
    assert done.returncode == 0 and done.stdout.count("the gradients are the twin's") == 5
