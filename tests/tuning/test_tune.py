"""`stagewise tune`, on a small table."""

import io
import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest

from stagewise.core import console
from stagewise.core.console import UserError
from stagewise.core.project import stock_tasks
from stagewise.core.spec import describe
from stagewise.training.job import load_sections
from stagewise.training.step import Stepper
from stagewise.training.validation import Monitor
from stagewise.tuning.search import History, Range, Trial, read_space, space_of_flags
from stagewise.tuning.trials import Proposal
from tests.projects import SMALL, call, refusal, stages_run, stagewise
from tests.toy_project import until

WIDE = "--range=train.lr=1e-5..0.03:log", "--range=model.width=8..24"


@pytest.fixture
def project(trained, tmp_path):
    project = trained("table").copy(tmp_path / "project")
    project.configure(train={"max_epochs": 4})
    project.commit()
    return project


def trials(project, *flags):
    done = stagewise("tune", "--no-experiment", *flags, cwd=project.root)
    return pd.read_csv(io.StringIO(done.stdout), index_col="trial").drop(columns="seconds")


def upon(monkeypatch, start, action):
    """Act when a command says a line with this start."""
    monkeypatch.setattr(console, "listener", lambda line: line.startswith(start) and action())


def stored(project):
    files = project.root.glob("checkpoints/tune-*/trials.json")
    return [json.loads(file.read_text())["trials"] for file in files]


def test_a_search_reads_no_test_rows_and_prunes_and_scores_as_training_does(project, monkeypatch):
    test, opened = project.root / "data/rows/test.f32", []
    upon(monkeypatch, "tune: 9 trials on", opened.clear)  # until then, the data is being hashed
    sys.addaudithook(
        lambda event, args: event == "open" and ".f32" in str(args[0]) and opened.append(args[0])
    )
    project.set("train.lr", 1e-6)  # which lies outside the range
    project.commit()
    found = trials(project, "--trials=9", *WIDE)
    assert project.git("status", "--porcelain") == ""
    assert {Path(it).name for it in opened} == {"train.f32", "valid.f32"}
    assert (project.root / "tune.png").exists()
    assert list(found.loc[0, ["train.lr", "model.width"]]) == [1e-6, 32]
    assert found["model.width"][1:].between(8, 24).all()
    complete, pruned = (found[found.state == it] for it in ("complete", "pruned"))
    assert pruned.epochs.max() < 4
    assert pruned.valid_loss.min() > complete.valid_loss.min() < found.valid_loss[0]

    best = complete.loc[complete.valid_loss.idxmin()]
    project.configure(
        train={"lr": float(best["train.lr"])}, model={"width": int(best["model.width"])}
    )
    test.unlink()
    project.run_here("train")
    assert project.json("metrics/train.json")["valid_loss"] == pytest.approx(
        best.valid_loss, abs=1e-6
    )


@pytest.mark.slow
def test_a_killed_search_ends_as_an_uninterrupted_one_and_can_be_extended(project, tmp_path):
    project.configure(runtime={"checkpoint_seconds": 0.001})
    whole = trials(project.copy(tmp_path / "other"), "--trials=8", *WIDE)
    command = sys.executable, "-m", "stagewise", "tune", "--trials=8", *WIDE
    with subprocess.Popen(command, cwd=project.root) as process:
        until(lambda: list(project.root.glob("checkpoints/tune-*/trial_2/*.ckpt")))
        process.send_signal(signal.SIGKILL)
    pd.testing.assert_frame_equal(trials(project, "--trials=5", *WIDE), whole[:5])
    again = stagewise("tune", "--no-experiment", "--trials=8", *WIDE, cwd=project.root).stderr
    assert "5 are done already" in again
    pd.testing.assert_frame_equal(trials(project, "--trials=8", *WIDE), whole)


@pytest.mark.slow
def test_the_best_is_an_experiment_for_the_report_even_of_a_key_that_params_yaml_lacks(project):
    project.edit("params.yaml", "  optimizer: muon\n", "")
    project.configure(train={"lr": 1e-4}, model={"boosting": False})
    project.set("tune.space", {"train": {"lr": [1e-4, 0.01], "optimizer": ["adamw", "muon"]}})
    project.dvc("repro")
    project.commit()
    done = project.stagewise("tune", "--metric=valid_accuracy", "--out=trials.csv")
    assert "have covered the space" in done.stderr
    assert "warning" not in done.stderr
    (name,) = project.dvc("exp", "list", "--name-only").stdout.split()
    assert f"stagewise report --head {name}" in done.stderr
    assert project.git("status", "--porcelain") == "?? trials.csv\n"
    report = project.check("--head", name)
    assert report.startswith("### Better")
    assert "`train.lr` `0.0001` → `0.01`" in report
    project.dvc("exp", "apply", name)
    assert stages_run(project.dvc("repro")) == []
    found = pd.read_csv(project.root / "trials.csv")
    assert len(found) == 4
    assert project.json("metrics/train.json")["valid_accuracy"] == pytest.approx(
        found.valid_accuracy.max(), abs=1e-6
    )


@pytest.mark.slow
def test_a_search_has_the_data_of_its_own_branch(project):
    first = trials(project, "--trials=1")
    project.git("switch", "--create", "resplit")
    project.set("convert.seed", 1)  # of the last data stage, so no stage's input shows the switch
    assert trials(project, "--trials=1").valid_loss[0] != first.valid_loss[0]
    project.commit()
    project.git("switch", "-")
    second = trials(project, "--trials=2")
    assert second[:1].equals(first)
    assert project.stale().isdisjoint({"simulate", "convert"})
    assert sorted(map(len, stored(project))) == [1, 2]


@pytest.mark.acceptance
def test_the_rate_finder_prepares_its_data(project):
    rate = stagewise("lr-find", cwd=project.root).stdout
    shutil.rmtree(project.root / "data/rows")
    assert stagewise("lr-find", cwd=project.root).stdout == rate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("data/rows/train.f32", b"\0\0\x80?", b"\0\0\0\0"),
        pytest.param("params.yaml", b"rows: 2000", b"rows: 1500", marks=pytest.mark.acceptance),
        pytest.param(
            "stages/table/task.py", b"TASK", b"WIDTH = 3\nTASK", marks=pytest.mark.acceptance
        ),
    ],
)
def test_an_edit_stops_a_search_and_nothing_after_it_is_kept(project, monkeypatch, file, old, new):
    project.configure(train={"max_epochs": 1})
    path = project.root / file
    before = path.read_bytes()
    upon(monkeypatch, "tune: trial 0", lambda: path.write_bytes(before.replace(old, new, 1)))
    message = refusal("tune", "--trials=2", *WIDE, cwd=project.root)
    named = "simulate.rows" if file == "params.yaml" else file
    assert f"{named} changed during the run" in message
    assert not list(project.root.glob("checkpoints/tune-*/trial_*/*"))
    path.write_bytes(before)
    upon(monkeypatch, "tune: trial 0", lambda: pytest.fail("the first trial ran again"))
    trials(project, "--trials=2", *WIDE)
    assert list(map(len, stored(project))) == [2]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_trial_that_finds_no_room_for_its_score_does_not_train_again(project, monkeypatch):
    def fill_disk():
        (file,) = project.root.glob("checkpoints/tune-*/trials.json")
        file.rename(file.with_suffix(".kept"))
        file.symlink_to("/dev/full")

    project.configure(train={"max_epochs": 1})
    upon(monkeypatch, "tune: trial 0", fill_disk)
    message = refusal("tune", "--trials=2", *WIDE, cwd=project.root)
    assert "trials.json: cannot be written (No space left" in message
    (kept,) = project.root.glob("checkpoints/tune-*/trials.kept")
    kept.replace(kept.with_suffix(".json"))
    monkeypatch.setattr(console, "listener", None)
    monkeypatch.setattr(Stepper, "compute_gradients", lambda *_: pytest.fail("it trains again"))
    assert list(trials(project, "--trials=2", *WIDE).epochs) == [1, 1]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        '{"format": "stagewise.trials", "format_version": 1}',
        '{"format": "stagewise.trials", "format_version": 1, "trials": [{"number": 0}]}',
    ],
)
def test_a_damaged_file_of_trials_is_named(tmp_path, text):
    (tmp_path / "trials.json").write_text(text)
    with pytest.raises(UserError, match=r"trials\.json: is damaged; delete it"):
        History(tmp_path / "trials.json", Monitor("m", False))


@pytest.mark.slow
def test_mappings_are_choices_and_the_same_curve_from_all_is_refused(project):
    project.configure(train={"max_epochs": 1})
    found = trials(project, "--range=train.trainer_kwargs={},{limit_train_batches: 2}")
    assert list(found["train.trainer_kwargs"]) == ["{}", '{"limit_train_batches": 2}']
    flag = "--range=train.early_stopping_patience=3,4"
    message = stagewise("tune", flag, cwd=project.root, status=2).stderr
    assert "train.early_stopping_patience had no effect" in message


FIXED_RATE = """
import torch

from stagewise.tasks.table.task import Tables


class Own(Tables):
    train_defaults = {**Tables.train_defaults, "lr": 0.01}

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), 0.02)


TASK = Own
"""


@pytest.mark.slow
def test_a_rate_that_the_own_optimizer_ignores_is_neither_found_nor_searched(project):
    (project.root / "stages/table/task.py").write_text(FIXED_RATE)
    for command in (["lr-find"], ["tune", *WIDE]):
        assert "Own.optimizer does not read train.lr" in refusal(*command, cwd=project.root)
    assert not stored(project)


@pytest.mark.parametrize("command", ["tune", "lr-find"])
def test_another_library_than_the_pinned_one_is_refused(project, command):
    (wheel,) = project.root.glob("vendor/*.whl")
    with ZipFile(wheel, "a") as archive:
        archive.writestr("stagewise/newer.py", "")
    assert re.search("pins .*vendor/.* is another one", refusal(command, cwd=project.root))
    assert not list(project.root.glob("checkpoints/*"))


@pytest.mark.slow
def test_another_package_than_the_pinned_one_is_refused_before_any_trial(project):
    pins = project.root / "requirements.txt"
    pins.write_text(re.sub(r"(?m)^lightning==.*", "lightning==0.1", pins.read_text()))
    assert "the project pins 0.1" in refusal("tune", "--no-experiment", cwd=project.root)
    assert not list(project.root.glob("checkpoints/*"))


@pytest.mark.acceptance
def test_an_edited_network_starts_another_search_and_an_edited_plot_does_not(project):
    def searches():
        command = sys.executable, "-m", "stagewise", "tune", "--trials=1", "--no-experiment"
        call(*command, cwd=project.root)
        return len(list(project.root.glob("checkpoints/tune-*")))

    project.own_library()
    assert searches() == 1
    project.edit("stagewise/tasks/table/pictures.py", "MOST_BARS = 20", "MOST_BARS = 21")
    assert searches() == 1
    project.edit("stagewise/tasks/table/networks.py", "ROWS_PER_BIN = 40", "ROWS_PER_BIN = 41")
    assert searches() == 2


OWN_TASK = """
from pathlib import Path

from torch import nn
from torch.utils.data import get_worker_info

from stagewise.tasks.table.objectives import Batches
from stagewise.tasks.table.rows import ROWS
from stagewise.tasks.table.task import Tables


class OwnBatches(Batches):
    def batch(self, indices):
        if get_worker_info():
            Path("worker.seen").touch()
        return super().batch(indices)


class Own(Tables):
    def dataset(self, split):
        return OwnBatches(ROWS, split)

    def build_model(self):
        Path("network.seen").touch()
        return nn.Linear(self.numbers + len(self.categories), self.outputs)


TASK = Own
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["tune --trials=2 --no-experiment", "lr-find"])
def test_the_projects_own_task_runs_also_in_workers(project, command):
    (project.root / "stages/table/task.py").write_text(OWN_TASK)
    project.set("runtime.workers", 1)
    project.stagewise(*command.split())
    assert {path.stem for path in project.root.glob("*.seen")} == {"worker", "network"}


def in_ci(task):
    return pytest.param(task, marks=() if task in ("xpoint", "table") else pytest.mark.acceptance)


@pytest.mark.slow
@pytest.mark.parametrize("task", list(map(in_ci, SMALL)))
def test_every_tasks_default_search_runs(task, trained, tmp_path):
    project = trained(task).copy(tmp_path / "project")
    project.configure(train={"max_steps": 6})
    found = trials(project, "--trials=3")
    assert list(found.state) == ["complete"] * 3
    assert found.iloc[:, 1].nunique() > 1


def test_a_trial_that_diverges_or_cannot_be_fails_and_the_search_goes_on(project):
    project.configure(train={"min_epochs": 2})
    found = trials(project, "--range=train.lr=0.01,1e30", "--range=train.warmup=0,0.05")
    assert len(found) == 4
    assert ((found.state == "failed") == (found["train.lr"] > 1)).all()
    found = trials(project, "--range=train.min_epochs=2,3", "--range=train.max_epochs=2,4")
    assert list(found.state == "failed").count(True) == 1


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--range=lr=0.1..1", "did you mean train.lr?"),
        ("--range=train.lrr=0.1..1", "did you mean train.lr?"),
        ("--range=convert.seed=1..5", "one of a data stage with `dvc exp run`"),
        ("--range=train.lr", "expected KEY=RANGE"),
        ("--range=train.lr=0.1", "write LOW..HIGH"),
        ("--range=train.lr=0.1-1", "write LOW..HIGH"),
        ("--range=train.lr=1..0.1", "LOW must be below HIGH"),
        ("--range=train.lr=a..b", "has an end that is no number"),
        ("--range=model.dropout=0..0.5:log", "with :log above 0"),
        ("--range=model.dropout=0..2", "model.dropout cannot be 2.0"),
        ("--range=model.width=1.5..8", "model.width cannot be 1.5"),
        ("--range=train.optimizer=adamw,sgd", "train.optimizer cannot be 'sgd'"),
        ("--metric=accuracy", "choose a metric of validation, from valid_loss, valid_accuracy"),
        ("--trials=0", "--trials cannot be 0"),
        ("--out=params.yaml", "name a file that ends in .csv"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(trained, flag, message):
    root = trained("table").root
    assert message in refusal("tune", flag, cwd=root)
    assert not list(root.glob("checkpoints/*"))


def test_ranges_are_read_as_people_type_them(trained):
    with chdir(trained("table").root):
        sections = load_sections()
    typed = ["train.lr = 1e-4 .. 1e-2 log", "model.dropout=0..0.5", "model.width=8..64:log"]
    typed += ["amp.dtype=[float32, bfloat16]", "train.max_steps=auto,50", "amp.tf32=true,false"]
    typed += ["train.init_from=[../größe.pt, 1]"]
    assert list(space_of_flags(typed, sections).values()) == [
        Range(1e-4, 1e-2, log=True, whole=False),
        Range(0, 0.5, log=False, whole=False),
        Range(8, 64, log=True, whole=True),
        ["float32", "bfloat16"],
        ["auto", 50],
        [True, False],
        ["../größe.pt", "1"],
    ]


@pytest.mark.parametrize("task", stock_tasks())
def test_every_task_has_a_valid_space_in_its_params_yaml(task, tmp_path):
    stagewise("init", tmp_path / "a", "--task", task)
    with chdir(tmp_path / "a"):
        space = read_space(describe(task).search_space, "", load_sections())
    assert len(space) > 1
    assert all(f"\n    {key}: " in (tmp_path / "a/params.yaml").read_text() for key in space)


@pytest.mark.parametrize("maximise", [False, True])
def test_proposals_close_in_on_the_optimum_whichever_way_is_better(maximise, tmp_path):
    history, space = History(tmp_path / "t.json", Monitor("m", maximise)), {"a": Range(0, 1, 0, 0)}
    for number in range(30):
        values = Proposal(history, space, seed=0).values()
        score = abs(values["a"] - 0.8) * (-1 if maximise else 1)
        history.add(Trial(number, values, score=score, curve=[(1, score)]))
    assert history.best.values["a"] == pytest.approx(0.8, abs=0.02)
    assert pd.Series([abs(it.score) for it in history.trials[15:]]).median() < 0.12
