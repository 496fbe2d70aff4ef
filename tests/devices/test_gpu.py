"""Every model on this machine's GPUs: `make test-gpu`. `make acceptance` tries it on the CPU."""

import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import torch

from stagewise.tasks.particles import features
from tests.projects import call
from tests.toy_project import until

# Of the losses, beside the CPU's in float32. Rounding grows over the steps.
TOLERANCES = {"float32": 0.02, "bfloat16": 0.15, "float16": 0.15}


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cpu", marks=pytest.mark.acceptance),
    ]
)
def accelerator(request):
    return request.param


def use(case, accelerator, devices):
    for key, value in {"accelerator": accelerator, "devices": devices, "workers": "auto"}.items():
        case.set(f"runtime.{key}", value)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_it_trains_evaluates_and_predicts_as_the_cpu_does(case, accelerator, dtype):
    case.set("train.lr", 1e-3)  # a GPU draws other dropout, which short steps hide
    case.run_here("train")
    expected = case.json("metrics/train.json")["valid_loss"]
    use(case, accelerator, 1)
    case.set("amp.dtype", dtype)
    assert f"1 device ({accelerator}" in case.stage("train").stderr
    trained = case.json("metrics/train.json")
    assert trained["valid_loss"] == pytest.approx(expected, rel=TOLERANCES[dtype])
    assert f"1 device ({accelerator}" in case.stage("evaluate").stderr
    call(sys.executable, "-m", "stagewise", *case.predict, "--device", accelerator, cwd=case.root)
    assert (case.root / case.predict[-1]).stat().st_size


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["particles"])
def test_graphs_that_the_gpu_builds_give_the_cpus_figures(case, monkeypatch):
    case.run_here("train")
    case.run_here("evaluate")
    expected = case.figures()
    use(case, "cuda", 1)
    monkeypatch.setattr(features, "FEWEST_ON_DEVICE", 0)
    case.run_here("train")
    case.run_here("evaluate")
    assert case.figures() == pytest.approx(expected, rel=TOLERANCES["float32"], abs=1e-4)


def test_a_killed_run_on_all_devices_ends_with_the_same_weights(case, accelerator):
    count = min(torch.cuda.device_count(), 4) if accelerator == "cuda" else 2
    use(case, accelerator, count)
    for key, value in {"deterministic": True, "max_steps": 40, "max_epochs": 40}.items():
        case.set(f"train.{key}", value)
    case.set("runtime.checkpoint_seconds", 0.001)
    case.stage("train")
    whole = case.json("metrics/train.json")
    shutil.rmtree(case.root / "metrics")

    with subprocess.Popen([sys.executable, "-m", "stages.train"], cwd=case.root) as first:
        until(lambda: list(case.root.glob("checkpoints/*/*.ckpt")), seconds=300)
        for process in reversed([own := psutil.Process(first.pid), *own.children()]):
            with suppress(psutil.NoSuchProcess):  # one rank's end brings the others'
                process.send_signal(signal.SIGKILL)
    assert "cannot be exact" not in case.stage("train").stderr
    resumed = case.json("metrics/train.json")
    assert 0 < resumed["resumed_from_step"] < resumed["steps"]
    assert (resumed["world_size"], resumed["weights_sha256"]) == (count, whole["weights_sha256"])
