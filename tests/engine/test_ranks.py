"""One, two and three real processes, however they are started."""

import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

from stages.console import UserError
from stages.engine.distributed.runtime import Runtime, choose_devices
from stages.formats.files.parallel import cores
from tests.projects import table
from tests.toy_project import LOOPBACK, STEPS, STEPS_PER_EPOCH, read_reports


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_processes_and_accumulation_see_the_same_samples_and_gradients(toy, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    toy.configure(model={"stochastic": False}, train={"max_epochs": 2, "gradient_clip_val": 0})

    def observe(processes, batches):
        toy.configure(
            runtime={"devices": processes},
            train={"batch_size": 12 // batches, "accumulate_grad_batches": batches},
        )
        (reports := tmp_path / f"{processes}-{batches}").mkdir()
        log = toy.train(TOY_REPORTS=str(reports)).stderr
        assert re.match(
            rf"train: toy on {processes} devices? \(cpu, \d+ threads?\), in float32\n", log
        )
        threads = [lines[0][1] for lines in read_reports(reports, "pids")]
        assert sum(threads) <= max(cores(), processes)
        steps = [{} for _ in range(2 * STEPS_PER_EPOCH)]
        for rank in read_reports(reports, "samples"):
            for number, samples in enumerate(rank):
                steps[number // batches] |= samples
        curve = table((toy.root / "metrics/loss.csv").read_text())
        losses = [float(row[name]) for row in curve for name in ("train_loss", "valid_loss")]
        return steps, read_reports(reports, "gradients")[0], losses

    samples, gradients, losses = observe(1, 1)
    assert list(map(len, samples)) == [12, 12, 12, 12, 1] * 2
    for setting in [(2, 1), (3, 1), (1, 3), (2, 2)]:
        other = observe(*setting)
        assert other[0] == samples
        np.testing.assert_allclose(other[1][0], gradients[0], atol=1e-6)
        np.testing.assert_allclose(other[1], gradients, atol=1e-4)
        np.testing.assert_allclose(other[2], losses, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("units", [5, 2])
def test_metrics_do_not_depend_on_the_number_of_processes(toy, units):
    toy.configure(model={"test_units": units}, train={"max_steps": 3})
    toy.train()
    results = []
    for processes in (1, 2, 3):
        toy.set("runtime.devices", processes)
        assert f"on {processes} device" in toy.stage("evaluate").stderr
        metrics = toy.json("metrics/eval.json")
        results.append(
            (metrics["loss"], metrics["units"], (toy.root / "metrics/units.csv").read_text())
        )
    assert results[0] == results[1] == results[2]
    assert results[0][1] == units


def test_the_threads_are_those_asked_for(toy):
    toy.configure(runtime={"threads": 2}, train={"max_epochs": 1})
    assert "(cpu, 2 threads)" in toy.train(OMP_NUM_THREADS="1").stderr


@pytest.mark.slow
def test_two_torchrun_nodes_train_and_resume_as_local_processes_do(toy):
    toy.set("runtime.devices", 2)
    toy.train(OMP_NUM_THREADS="1")
    expected = toy.outcome()
    toy.configure(runtime={"devices": -1, "num_nodes": 2})

    def nodes(trip):
        meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        env = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "TOY_TRIP": trip}
        options = {"cwd": toy.root, "env": env, "stderr": subprocess.PIPE, "text": True}
        started = [
            subprocess.Popen(
                ["torchrun", *meeting, f"--node-rank={n}", "-m", "stages.train"], **options
            )
            for n in (0, 1)
        ]
        logs = [node.communicate(timeout=300)[1] for node in started]
        return [node.returncode for node in started], logs[0]

    assert all(nodes("train:18:SIGTERM:1")[0])
    statuses, log = nodes(":::")
    assert statuses == [0, 0], log
    assert "2 devices on 2 nodes" in log
    assert "resuming from step 18" in log
    assert toy.outcome() == expected


@pytest.mark.slow
def test_dvc_repro_starts_the_ranks_through_a_launcher(toy):
    meeting = f"--master-addr=127.0.0.1 --master-port={free_port()}"
    toy.set("runtime.launcher", f"torchrun --nproc-per-node=2 {meeting}")
    toy.dvc("repro", env=LOOPBACK)
    metrics = toy.json("metrics/train.json")
    assert (metrics["world_size"], metrics["steps"]) == (2, STEPS)


@pytest.mark.slow
def test_the_tasks_of_a_slurm_step_are_ranks(toy):
    step = {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1, "NTASKS": 2, "NTASKS_PER_NODE": 2}
    shared = {**os.environ, **LOOPBACK, "MASTER_PORT": str(free_port())}
    tasks = []
    for rank in (0, 1):
        slurm = {**step, "PROCID": rank, "LOCALID": rank, "NODELIST": "127.0.0.1"}
        env = shared | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        tasks.append(
            subprocess.Popen([sys.executable, "-m", "stages.train"], cwd=toy.root, env=env)
        )
    assert [task.wait(300) for task in tasks] == [0, 0]
    assert toy.json("metrics/train.json")["world_size"] == 2


def test_more_nodes_than_were_started_is_an_error(toy):
    toy.set("runtime.num_nodes", 2)
    assert "set runtime.launcher" in toy.stage("train", status=2).stderr


@pytest.mark.parametrize(
    ("runtime", "launched", "message"),
    [
        ({"accelerator": "cpu", "devices": 10_000}, None, "this machine has .* core"),
        ({"accelerator": "cpu", "devices": [0, 1]}, None, "indices choose GPUs"),
        ({"accelerator": "cpu", "devices": 2}, 3, "the launcher started 3"),
        ({"accelerator": "cuda", "devices": [0, 999]}, None, "none here|this machine has"),
    ],
)
def test_asking_for_devices_that_do_not_exist_is_an_error(runtime, launched, message):
    with pytest.raises(UserError, match=message):
        choose_devices(Runtime(**runtime), launched)


@pytest.mark.gpu
def test_all_gpus_resume_exactly(toy):
    toy.configure(runtime={"accelerator": "cuda"}, train={"deterministic": True})
    toy.train()
    assert toy.json("metrics/train.json")["world_size"] == torch.cuda.device_count()
    expected = toy.outcome()
    toy.train("train:13:SIGKILL:0")
    toy.train()
    assert toy.outcome() == expected
