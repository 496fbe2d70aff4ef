"""One, two and three real processes, however they are started."""

import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

from stagewise.core.console import UserError
from stagewise.training.devices import Runtime, choose_devices
from stagewise.training.launch import rank_variables
from stagewise.training.ranks import LOST_PEER
from tests.forking import Fork
from tests.projects import call, table
from tests.toy_project import LOOPBACK, STEPS, STEPS_PER_EPOCH, read_reports

STAGE = sys.executable, "-m", "stages.train"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_processes_and_accumulation_see_the_same_samples_and_gradients(toy, tmp_path):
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
        (toy.root / "metrics/eval.json").unlink(missing_ok=True)
        assert f"on {processes} device" in toy.forked("evaluate").stderr
        metrics = toy.json("metrics/eval.json")
        results.append(
            (metrics["loss"], metrics["units"], (toy.root / "metrics/units.csv").read_text())
        )
    assert results[0] == results[1] == results[2]
    assert results[0][1] == units


@pytest.mark.slow
def test_the_threads_are_those_asked_for(toy):
    toy.configure(runtime={"threads": 2}, train={"max_epochs": 1})
    assert "(cpu, 2 threads)" in toy.train(OMP_NUM_THREADS="1").stderr


@pytest.mark.acceptance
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
    """As `srun -n 3` on two nodes of a larger job leaves them, with two tasks on the first."""
    step = {"STEP_NUM_TASKS": 3, "STEP_TASKS_PER_NODE": "2,1", "NTASKS": 3, "JOB_ID": 7}
    step |= {"STEP_NODELIST": "127.0.0.[1-2]", "NODELIST": "127.0.0.[0-2]", "STEP_ID": 0}
    shared = {**LOOPBACK, "MASTER_PORT": str(free_port())}
    tasks = []
    for rank in range(3):
        slurm = {**step, "PROCID": rank, "LOCALID": rank % 2, "NODEID": rank // 2}
        env = shared | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        tasks.append(Fork(*STAGE[1:], cwd=toy.root, env=env))
    ended = [task.wait() for task in tasks]
    assert [task.returncode for task in ended] == [0, 0, 0], ended
    assert "on 3 devices on 2 nodes" in ended[0].stderr


@pytest.mark.parametrize(
    ("nodes", "tasks", "node", "expected"),
    [
        ("gpu[07-09,12],big1", "4(x4),1", 4, ("gpu07", "1")),
        ("a[3],b[5-6]", "1,2(x2)", 2, ("a3", "2")),
        ("r[1-2]n[08,10]", "3(x4)", 0, ("r1n08", "3")),
        ("far-away", "12", 0, ("127.0.0.1", "12")),
    ],
)
def test_a_step_meets_at_its_own_first_node(nodes, tasks, node, expected):
    slurm = {"STEP_NODELIST": nodes, "STEP_TASKS_PER_NODE": tasks, "NODEID": node, "NODELIST": "x"}
    slurm |= {"STEP_NUM_TASKS": 12, "PROCID": 0, "LOCALID": 0}
    found = rank_variables({f"SLURM_{name}": str(value) for name, value in slurm.items()})
    assert (found["MASTER_ADDR"], found["LOCAL_WORLD_SIZE"]) == expected


def test_more_nodes_than_were_started_is_an_error(toy):
    toy.set("runtime.num_nodes", 2)
    assert "set runtime.launcher" in toy.run_here("train", status=2).stderr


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trip", "told"),
    [("train:5:RAISE:1", "ValueError: tripped"), ("train:5:SIGKILL:0", "")],
)
def test_a_failed_rank_ends_those_that_are_stuck_waiting_for_it(toy, trip, told):
    """The ranks have no launcher to end them, and the others wait as they would under NCCL."""
    toy.set("runtime.workers", 1)
    shared = {**LOOPBACK, "TOY_TRIP": trip, "TOY_STUCK": "1", "WORLD_SIZE": "3"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [Fork(*STAGE[1:], cwd=toy.root, env=shared | {"RANK": rank}) for rank in "012"]
    failed = ranks.pop(int(trip[-1])).wait(120)
    others = [rank.wait(30) for rank in ranks]
    assert told in failed.stderr
    assert [rank.returncode for rank in others] == [LOST_PEER] * 2
    assert not any("Traceback" in rank.stderr for rank in others)
    toy.await_no_process()


@pytest.mark.slow
def test_an_error_in_a_worker_ends_the_stage(toy):
    toy.set("runtime.workers", 1)
    toy.edit("stages/toy/task.py", "np.sin(x).sum()", "1 / 0")
    done = call("timeout", "-s", "KILL", 120, *STAGE, cwd=toy.root, status=1)
    assert "ZeroDivisionError in DataLoader worker" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whom", "name"),
    [
        ("stage", "SIGKILL"),
        pytest.param("stage", "SIGUSR1", marks=pytest.mark.acceptance),
        pytest.param("torchrun", "SIGKILL", marks=pytest.mark.acceptance),
    ],
)
def test_under_torchrun_a_signal_saves_the_step_in_hand_and_leaves_no_rank(toy, whom, name):
    meeting = f"--master-addr=127.0.0.1 --master-port={free_port()}"
    launcher = (
        f"env GLOO_SOCKET_IFNAME={LOOPBACK['GLOO_SOCKET_IFNAME']} torchrun --nproc-per-node=2"
    )
    toy.set("runtime.launcher", f"{launcher} {meeting}")
    with toy.training(*STAGE) as stage:
        torchrun = psutil.Process(stage.ranks[0]).ppid()
        os.kill(stage.pid if whom == "stage" else torchrun, signal.Signals[name])
    step = toy.last_step()
    assert stage.returncode != 0
    assert f" at step {step}; run the same command to resume" in stage.log
