"""Interrupting real processes, and running them again."""

import errno
import os
import random
import signal
import subprocess
import sys
from itertools import product

import pytest
from ruamel.yaml import YAML

from stagewise.core.console import UserError
from stagewise.core.parallel import cores
from stagewise.training.checkpoints import claimed
from tests.forking import Fork
from tests.projects import call, table
from tests.toy_project import PIPELINE, STEPS, read_reports, until

DTYPES = ("float32", "bfloat16", "float16")
SETTINGS = list(product((1, 2), DTYPES, ((1, 0), (2, 1))))
STAGE = sys.executable, "-m", "stages.train"


def set_up(project, processes, dtype, accumulate, workers):
    project.configure(
        amp={"dtype": dtype},
        train={"batch_size": 12 // accumulate, "accumulate_grad_batches": accumulate},
        runtime={"devices": processes, "workers": workers},
    )
    project.set("train.track_grad_norm", 2)


def assert_resumes_exactly(project, trips, expected, **env):
    for trip in trips:
        project.train(trip, **env)
        assert not (project.root / "models/model.pt").exists()
    saved = project.checkpoints()
    step = int(saved[-1].stem.removeprefix("step_")) if saved else 0
    log = project.train().stderr
    assert (f"resuming from step {step}\n" in log) == bool(saved)
    assert "cannot be exact" not in log
    assert project.json("metrics/train.json")["resumed_from_step"] == step
    assert project.outcome() == expected
    assert list((project.root / "checkpoints").iterdir()) == []
    return step


@pytest.mark.parametrize(
    ("setting", "trips"),
    [
        ((1, "float32", 1, 0), ["train:13:SIGKILL:0", "save:6:SIGKILL:0"]),
        pytest.param((1, "bfloat16", 3, 2), ["valid:20:SIGTERM:0"], marks=pytest.mark.slow),
        pytest.param(
            (2, "float16", 2, 1),
            ["train:45:SIGKILL:1", "valid:2:SIGTERM:1"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_killed_run_ends_with_the_same_weights_and_curves(toy, setting, trips):
    set_up(toy, *setting)
    toy.train()
    assert assert_resumes_exactly(toy, trips, toy.outcome()) > 10


@pytest.mark.slow
def test_an_own_optimizer_and_scheduler_resume_exactly_on_two_ranks(toy):
    set_up(toy, processes=2, dtype="float16", accumulate=1, workers=0)
    toy.set("model.own_optimizer", True)
    toy.train()
    rates = [row["lr"] for row in table((toy.root / "metrics/loss.csv").read_text())]
    assert len(set(rates)) == 4
    trips = ["train:18:SIGKILL:1", "valid:2:SIGTERM:0"]
    assert assert_resumes_exactly(toy, trips, toy.outcome()) > 18


@pytest.fixture(scope="module")
def uninterrupted():
    return {}


@pytest.mark.acceptance
@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=pytest.mark.xdist_group(str(n % len(SETTINGS)))) for n in range(200)],
)
def test_kills_at_random_moments(toy, uninterrupted, seed):
    rng = random.Random(seed)
    processes, dtype, (accumulate, workers) = setting = SETTINGS[seed % len(SETTINGS)]
    set_up(toy, processes, dtype, accumulate, workers)
    if setting not in uninterrupted:
        toy.train()
        uninterrupted[setting] = toy.outcome()

    # The limits leave a second kill something to interrupt.
    limits = {"train": 17 * accumulate, "valid": 3, "save": 7, "clock": 150}
    trips = []
    for moment in rng.choices(list(limits), k=rng.choice([1, 1, 2])):
        rank = 0 if moment == "save" else rng.randrange(processes)
        name = rng.choice(["SIGKILL", "SIGTERM"])
        trips.append(f"{moment}:{rng.randint(1, limits[moment])}:{name}:{rank}")
    toy.set("runtime.checkpoint_seconds", rng.choice([0.001, 0.015]))
    step = assert_resumes_exactly(toy, trips, uninterrupted[setting], TOY_PAUSE="0.01")
    print(setting, trips, "resumed from", step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("whom", "name"),
    [("dvc", "SIGKILL"), ("group", "SIGINT")]
    + [
        pytest.param(*case, marks=pytest.mark.acceptance)
        for case in [
            ("dvc", "SIGTERM"),
            ("rank", "SIGUSR1"),
            ("rank", "SIGKILL"),
            ("group", "SIGTERM"),
        ]
    ],
)
def test_a_signal_leaves_no_process_and_a_stage_that_is_not_up_to_date(toy, whom, name):
    toy.configure(runtime={"devices": 2, "workers": 1})
    with toy.training("dvc", "repro") as dvc:
        os.kill(
            {"dvc": dvc.pid, "rank": dvc.ranks[1], "group": -dvc.pid}[whom], signal.Signals[name]
        )
    assert dvc.returncode != 0
    assert toy.stale() == {"train"}
    assert "Traceback" not in dvc.log
    if (whom, name) != ("rank", "SIGKILL"):
        step = toy.last_step()
        assert f" at step {step}; run the same command to resume" in dvc.log


@pytest.mark.slow
def test_a_stage_whose_dvc_died_while_it_was_starting_does_not_train(toy):
    options = {"start_new_session": True, "stderr": subprocess.PIPE, "text": True}
    dvc = subprocess.Popen(["dvc", "repro"], cwd=toy.root, **options)
    until(lambda: toy.processes("stages.train"))
    dvc.kill()
    assert dvc.communicate(timeout=90)[1] == ""  # it ends with the stage, which did not crash
    toy.await_no_process()
    assert not (toy.root / "models/model.pt").exists()
    toy.dvc("repro")
    assert toy.json("metrics/train.json")["steps"] == STEPS


@pytest.mark.slow
def test_a_run_stopped_on_two_processes_finishes_on_one_and_says_it_is_not_exact(
    toy, tmp_path, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS")
    toy.set("runtime.devices", 2)
    env = {"TOY_TRIP": "train:7:SIGTERM:1", "TOY_REPORTS": str(tmp_path)}
    assert "Traceback" not in toy.stage("train", env=env, status=128 + signal.SIGTERM).stderr
    threads = [lines[0][1] for lines in read_reports(tmp_path, "pids")]
    assert len(threads) == 2 <= sum(threads) <= max(cores(), 2)
    toy.set("runtime.devices", 1)
    assert "cannot be exact: it ran on 2 devices" in toy.train().stderr
    metrics = toy.json("metrics/train.json")
    assert (metrics["resumed_from_step"], metrics["steps"], metrics["world_size"]) == (7, STEPS, 1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["--temp", pytest.param("--queue", marks=pytest.mark.acceptance)])
def test_an_experiment_in_a_temporary_copy_resumes(toy, mode):
    def experiment(trip):
        env = {"TOY_TRIP": trip, "TOY_REPORTS": str(toy.root.parent)}
        toy.dvc("exp", "run", mode, "-S", "train.lr=0.01", env=env, status=None)
        if mode == "--queue":
            toy.dvc("exp", "run", "--run-all", env=env, status=None)
        toy.await_no_process()

    experiment("train:9:SIGKILL:0")
    assert toy.checkpoints()
    experiment(":::")
    assert '"resumed_from_step": 8' in toy.dvc("exp", "show", "--json").stdout
    assert not toy.checkpoints()


@pytest.mark.slow
def test_another_experiments_state_is_never_resumed(toy):
    toy.train("train:5:SIGTERM:0")
    (folder,) = {path.parent for path in toy.checkpoints()}
    script = (
        "from stagewise.training.checkpoints import experiment_folder as f\n"
        "from stagewise.training.job import load_job\n"
        "from pathlib import Path\n"
        "def edit(name, old, new):\n"
        "    text = Path(name).read_text(); Path(name).write_text(text.replace(old, new))\n"
        "    print(f('checkpoints', load_job().identity()).name); Path(name).write_text(text)\n"
        "edit('params.yaml', 'seconds: 0.001', 'seconds: 9')\n"
        "edit('params.yaml', 'seed: 0', 'seed: 1'); edit('params.yaml', 'lr: 0.03', 'lr: 0.02')\n"
        "edit('params.yaml', 'float32', 'float16'); edit('params.yaml', 'true', 'false')\n"
        "edit('samples.txt', '49', '50'); edit('stages/toy/task.py', 'Tanh', 'ReLU')"
    )
    same, *others = call(sys.executable, "-c", script, cwd=toy.root).stdout.split()
    assert same == folder.name
    assert len({same, *others}) == 7


@pytest.mark.slow
def test_a_second_run_of_one_experiment_waits_and_gives_up(toy, monkeypatch):
    monkeypatch.setattr("stagewise.training.checkpoints.LOCK_SECONDS", 0.3)
    with toy.training(*STAGE) as first:
        folder = toy.checkpoints()[0].parent
        with pytest.raises(UserError, match="already training there"), claimed(folder):
            pass
        first.kill()
    with claimed(folder) as checkpoints:
        assert checkpoints.latest()["record"]["step"] >= 1


@pytest.mark.slow
def test_walltime_checkpoints_and_fails(toy):
    toy.configure(runtime={"walltime": "00:00:01", "checkpoint_seconds": 999})
    done = toy.forked("train", TOY_PAUSE="0.1")
    assert done.returncode == 75
    assert "stopped by runtime.walltime" in done.stderr
    assert len(toy.checkpoints()) == 1


@pytest.mark.slow
def test_a_disk_that_takes_no_more_is_an_error_that_loses_no_checkpoint(toy):
    toy.train("train:8:SIGTERM:0")
    before = {path: path.read_bytes() for path in toy.checkpoints()}
    done = Fork(*STAGE[1:], cwd=toy.root, room=2000).wait()
    assert done.returncode == 2
    assert f"cannot be written ({os.strerror(errno.EFBIG)})" in done.stderr
    (folder,) = {path.parent for path in before}
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
def test_a_checkpoint_folder_that_cannot_be_made_is_an_error_on_every_rank(toy):
    toy.configure(runtime={"checkpoints_path": "samples.txt/below", "devices": 2})
    done = toy.forked("train")
    assert done.returncode == 2
    assert "samples.txt/below" in done.stderr
    assert "Traceback" not in done.stderr
    toy.await_no_process()


@pytest.mark.slow
def test_a_renamed_train_stage_in_a_foreach_with_variables_resumes(toy):
    stage = {**PIPELINE["train"], "deps": ["${item}.txt", "${code[0]}"]}
    stages = {"fit": {"foreach": ["samples"], "do": stage}}
    YAML().dump({"vars": [{"code": ["stages"]}], "stages": stages}, toy.root / "dvc.yaml")
    toy.dvc("repro", env={"TOY_TRIP": "train:9:SIGTERM:0"}, status=255)
    assert "resuming from step 9" in toy.train().stderr
