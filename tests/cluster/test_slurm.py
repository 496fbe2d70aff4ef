"""Real srun and sbatch, from Debian's slurmctld, slurmd, slurm-client and munge packages."""

import os
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.cluster.slurm import NODES, PROGRAMS, cluster
from tests.projects import REPO, SMALL, Project, call, stagewise
from tests.toy_project import LOOPBACK, PIPELINE, ToyProject, until

pytestmark = [
    pytest.mark.acceptance,
    pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason="needs SLURM and munge"),
]

# A data stage that takes long the first time.
PREPARE = """
import time
from pathlib import Path
from stagewise import run

def main():
    if not Path("preparing").exists():
        Path("preparing").touch()
        time.sleep(600)
    Path("samples.txt").write_text("49")

run(main)
"""


@pytest.fixture(scope="module", autouse=True)
def _slurm():
    with (
        tempfile.TemporaryDirectory() as folder,  # with a name that is short enough for a socket
        cluster(Path(folder)) as variables,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in (variables | LOOPBACK).items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def toy(tmp_path):
    return ToyProject.create(tmp_path / "project")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """By their number, the weights and curves of processes that the stage starts itself."""
    project, outcomes = ToyProject.create(tmp_path_factory.mktemp("local") / "project"), {}
    for count in (2, 3, 4):
        project.set("runtime.devices", count)
        project.train()
        outcomes[count] = project.outcome()
    return outcomes


def submit(project, *options):
    """Submit the manual's batch script, with `options` in place of its wish for GPUs."""
    manual = (REPO / "docs/training.md").read_text()
    script = re.search(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", manual, re.DOTALL)[1]
    (project.root / "job.sh").write_text(re.sub(r"#SBATCH --nodes.*\n", "", script))
    (project.root / ".venv").symlink_to(sys.prefix)
    command = "sbatch", "--parsable", "--output=job.log", *options, "job.sh"
    return call(*command, cwd=project.root, env={"TOY_PAUSE": "0.2"}).stdout.strip()


def state(job):
    return dict(re.findall(r"(\w+)=(\S*)", call("scontrol", "show", "job", job).stdout))


def finish(project, job):
    until(lambda: state(job)["JobState"] in ("COMPLETED", "FAILED"), seconds=300)
    log = (project.root / "job.log").read_text()
    assert state(job)["JobState"] == "COMPLETED", log
    return log


@pytest.mark.parametrize(
    ("options", "count"),
    [("-n 4", 4), ("-n 3", 3), ("-N 2 --ntasks-per-node=2 --distribution=cyclic", 4)],
)
def test_srun_starts_the_ranks_of_a_stage(toy, uninterrupted, options, count):
    done = call("srun", *options.split(), sys.executable, "-m", "stages.train", cwd=toy.root)
    assert f"on {count} devices on 2 nodes" in done.stderr
    assert toy.outcome() == uninterrupted[count]


@pytest.mark.parametrize(
    ("options", "launcher", "count"),
    [
        ("--ntasks=4", "srun", 4),
        ("--nodes=2 --ntasks-per-node=2", "srun", 4),
        ("--nodes=2 --ntasks=4", f"srun --nodes=1 --ntasks=2 --nodelist={NODES[1]}", 2),
    ],
)
def test_a_batch_job_runs_the_pipeline(toy, uninterrupted, options, launcher, count):
    toy.set("runtime.launcher", launcher)
    assert "Traceback" not in finish(toy, submit(toy, *options.split()))
    assert toy.outcome() == uninterrupted[count]


@pytest.mark.parametrize("how", ["Ctrl-C twice", "dvc is killed", "all are killed"])
def test_srun_saves_the_step_in_hand(toy, uninterrupted, how):
    toy.set("runtime.launcher", "srun -n 4")
    with toy.training("dvc", "repro") as dvc:
        if how == "Ctrl-C twice":
            os.killpg(dvc.pid, signal.SIGINT)
            time.sleep(0.05)
            os.killpg(dvc.pid, signal.SIGINT)
        else:
            os.kill(dvc.pid if how == "dvc is killed" else -dvc.pid, signal.SIGKILL)
    assert f" at step {toy.last_step()}; run the same command to resume" in dvc.log
    assert "Traceback" not in dvc.log
    assert "resuming from step" in toy.dvc("repro").stderr
    assert toy.outcome() == uninterrupted[4]


def test_one_ranks_error_is_told_and_ends_the_step(toy):
    toy.set("runtime.launcher", "srun -n 4")
    done = toy.dvc("repro", env={"TOY_TRIP": "train:5:RAISE:3", "TOY_STUCK": "1"}, status=255)
    assert "ValueError: tripped" in done.stderr
    toy.await_no_process()


@pytest.mark.parametrize(
    ("options", "runtime", "count"),
    [
        ("--ntasks=4", {"launcher": "srun"}, 4),
        ("--nodes=1 --ntasks=2", {"devices": 2}, 2),
        (
            "--nodes=2 --ntasks-per-node=1",
            {
                "launcher": "srun torchrun --nnodes=2 --nproc-per-node=2 --rdzv-backend=c10d "
                "--rdzv-endpoint=127.0.0.1:29613 --local-addr=127.0.0.1"
            },
            4,
        ),
    ],
    ids=["srun", "no launcher", "srun torchrun"],
)
def test_a_job_is_requeued_in_a_data_stage_and_in_training(
    toy, uninterrupted, options, runtime, count
):
    (toy.root / "prepare.py").write_text(PREPARE)
    toy.git("rm", "samples.txt")
    prepare = {"cmd": "python prepare.py", "outs": ["samples.txt"]}
    YAML().dump({"stages": {"prepare": prepare, **PIPELINE}}, toy.root / "dvc.yaml")
    toy.configure(runtime=runtime)
    job = submit(toy, *options.split())

    for restarts, reached in enumerate([(toy.root / "preparing").exists, toy.checkpoints], 1):
        until(reached, seconds=300)
        call("scancel", "--batch", "--signal=USR1", job)  # as SLURM does before the time limit
        until(lambda expected=str(restarts): state(job)["Restarts"] == expected)
        stopped = toy.checkpoints() and toy.last_step()
    log = finish(toy, job)
    assert f"at step {stopped}; run the same" in log
    assert f"resuming from step {stopped}\n" in log
    assert toy.outcome() == uninterrupted[count]


def test_the_manuals_job_array_runs_folds_on_both_nodes_at_once(tmp_path):
    settings = [f"--set={setting}" for setting in SMALL["table"]]
    stagewise("init", tmp_path / "project", "--task=table", "--folds=5", *settings)
    project = Project(tmp_path / "project")
    (script,) = re.findall(r"```sh\n(.*?)```", (REPO / "docs/folds.md").read_text(), re.DOTALL)
    call("bash", "-ec", script, cwd=project.root, env={"SBATCH_EXCLUSIVE": "exclusive"})
    nodes_at_once = set()

    def is_done():
        nodes = call("squeue", "--noheader", "--states=R", "--format=%N").stdout.split()
        nodes_at_once.add(len(set(nodes)))
        return not call("squeue", "--noheader").stdout

    until(is_done, seconds=900)
    assert 2 in nodes_at_once
    logs = [path.read_text() for path in sorted(project.root.glob("slurm-*.out"))]
    stages = [re.findall(r"Running stage '(\S+)'", log) for log in logs]
    names = "convert", "train", "evaluate"
    by_fold = [[f"fold_{name}@{fold}" for name in names] for fold in range(5)]
    assert sorted(stages) == [*by_fold, ["folds"]], logs
    assert project.stale() == set()
    assert "**Judged by 5 folds.**" in project.check()
