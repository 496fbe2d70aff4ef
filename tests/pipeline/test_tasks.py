"""The contract that every task keeps, on a small project of each, with real dvc."""

import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from ruamel.yaml import YAML

from stagewise.core.project import stock_tasks
from tests.guide import TASK, add_the_guides_flag, blocks
from tests.projects import REPO, SMALL, refusal, stages_run, stagewise, table
from tests.toy_project import until

SHARED = ["train", "evaluate"]
# Dropout knows the rank, and batch normalisation sees only its own rank's samples.
WITHOUT_DROPOUT = {"tags": {"dropout": 0, "term_dropout": 0}, "table": {"dropout": 0}}
BETWEEN_RANKS = {"xpoint": 0.3, "masks": 0.3}


@pytest.fixture(params=[*SMALL, "guide"])
def task(request):
    return request.param


@pytest.fixture
def first(trained, task):
    return trained(task)


@pytest.fixture
def project(first, tmp_path):
    return first.copy(tmp_path / "project")


def stages_of(project):
    stages = YAML().load(project.root / "dvc.yaml")["stages"]
    return [name for name, stage in stages.items() if "foreach" not in stage]


def rows(project, name):
    return table((project.root / "metrics" / name).read_text())


def test_no_task_is_left_out():
    """The guide's task is the blank one, with a Dataset that draws from the global generators."""
    assert set(stock_tasks()) == {*SMALL, "blank"}


def test_the_guide_shows_the_blank_task_which_comes_without_any_other(tmp_path):
    stagewise("init", tmp_path / "a", "--task", "blank")
    assert blocks("python")[0] == (tmp_path / "a" / TASK).read_text()
    assert {it.parent.name for it in tmp_path.glob("a/stages/*/task.py")} == {"blank"}
    assert "its Dataset" in refusal(
        "init", tmp_path / "b", "--task", "blank", "--data", REPO / "docs"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["blank", "guide"])
def test_the_guides_task_learns(trained, name):
    source = (trained(name).root / TASK).read_text()
    assert name == "blank" or ("np.random." in source and "torch.rand(" in source)
    metrics = trained(name).json("metrics/eval.json")
    assert metrics["mae"] < metrics["baseline"]["mae"] / 3


def test_the_first_run_does_every_stage_and_the_second_none(project):
    assert sorted(stages_run(project.first_run)) == sorted(stages_of(project))
    assert all(f"\n{stage}: " in "\n" + project.first_run.stderr for stage in stages_of(project))
    assert "WARNING" not in project.first_run.stderr
    assert stages_run(project.dvc("repro")) == []
    assert '"errors"' not in project.dvc("plots", "show", "--json").stdout
    assert project.git("status", "--porcelain") == ""


def test_each_test_sample_has_a_row_that_git_does_not_track(task, first):
    samples, metrics = rows(first, "private/samples.csv"), first.json("metrics/eval.json")
    assert len({row["id"] for row in samples}) == len(samples) > 1
    assert all(row["truth"] and row["prediction"] and float(row["loss"]) >= 0 for row in samples)
    assert "samples.csv" not in first.git("ls-files")
    units, losses = rows(first, "units.csv"), [float(row["loss"]) for row in samples]
    if task == "xpoint":
        found = [
            list(map(int, re.findall(r"\d+", it["truth"] + it["prediction"]))) for it in samples
        ]
        true, hits, false = np.array(found).T
        assert losses == pytest.approx(1 - 2 * hits / (true + hits + false))
        f1 = 2 * hits.sum() / (true + hits + false).sum()
        assert f1 == pytest.approx(metrics["noisy"]["f1"], abs=1e-5)
    elif task == "particles":
        assert losses == pytest.approx(
            [float(unit["rollout_sum"]) / float(unit["loss_count"]) for unit in units]
        )
    elif task == "masks":
        by_name = dict(zip((row["id"] for row in samples), losses, strict=True))
        for unit in units:
            errors = int(unit["misses_1"]) + int(unit["false_alarms_1"])
            whole = max(errors + 2 * int(unit["hits_1"]), 1)
            assert by_name[unit["unit"]] == pytest.approx(errors / whole)
    elif task == "guide":
        assert np.mean(losses) == pytest.approx(metrics["mae"], abs=1e-5)


@pytest.mark.parametrize("task", SMALL)
def test_editing_the_projects_task_prepares_nothing(task, project):
    project.edit(f"stages/{task}/task.py", "\nTASK =", "\n# edited\nTASK =")
    assert project.stale() == {"fingerprint", "train", "evaluate"}


@pytest.mark.parametrize("task", SMALL)
def test_the_shared_code_names_no_task(task):
    for folder in ("pipeline", "training", "evaluation", "report", "tuning", "io", "nn"):
        for path in (REPO / "stagewise" / folder).rglob("*.py"):
            assert not re.search(rf"tasks[./]{task}\b|== \"{task}\"", path.read_text()), path


@pytest.mark.slow
def test_the_guides_task_gets_a_flag_of_its_own(trained, tmp_path):
    project = trained("guide").copy(tmp_path / "project")
    add_the_guides_flag(project)
    assert "--scale" in project.stagewise("predict", "--help").stdout
    arguments = "predict", "models/model.pt", "data/test.npy"
    found = np.loadtxt(project.stagewise(*arguments, "--scale", "1000").stdout.splitlines())
    assert found == pytest.approx(1000 * np.load(project.root / "data/test.npy")[:, -1], rel=0.3)
    refused = project.stagewise(*arguments, "--scale", "0", status=2)
    assert "--scale cannot be 0.0: it should be greater than 0" in refused.stderr


@pytest.mark.slow
def test_preparation_gives_the_same_bytes_again_so_nothing_after_it_reruns(project):
    preparation = [name for name in stages_of(project) if name not in SHARED]
    assert set(stages_run(project.dvc("repro", "--force", *preparation))) == set(preparation)
    assert project.stale() == set()


@pytest.mark.slow
def test_a_short_run_in_bfloat16_reruns_no_preparation_and_the_report_fails_it(task, project):
    settings = ["amp.dtype=bfloat16", "train.max_steps=2", "train.lr=1e-5"]
    if task == "table":  # whose trees would make up for the network
        settings.append("model.boosting=false")
    assert stages_run(project.dvc("exp", "run", *(f"-S{it}" for it in settings))) == SHARED
    assert project.json("metrics/train.json")["precision"] == "bfloat16"
    done = stagewise("report", "--check", "--html", "report.html", cwd=project.root, status=None)
    assert done.stdout.startswith(("### Worse", "### Unproven", "### No better than its baseline"))
    assert done.returncode == 1
    page = (project.root / "report.html").read_text()
    assert all(path.name in page for path in project.root.glob("metrics/plots/*.[pg][ni][gf]"))


@pytest.mark.slow
def test_a_killed_training_resumes_to_the_same_weights(task, first, project):
    project.configure(runtime={"checkpoint_seconds": 0.001, "workers": 1})
    with subprocess.Popen([sys.executable, "-m", "stages.train"], cwd=project.root) as process:
        until(project.checkpoints)
        process.send_signal(signal.SIGKILL)
    project.set("runtime.checkpoint_seconds", 60)
    project.run_here("train")
    resumed, whole = project.json("metrics/train.json"), first.json("metrics/train.json")
    assert 0 < resumed["resumed_from_step"] < whole["steps"]
    assert resumed["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.slow
def test_two_processes_learn_what_one_does_and_count_each_unit_once(task, first, project):
    project.configure(model=WITHOUT_DROPOUT.get(task, {}), train={"max_steps": 5})
    losses = []
    for devices in (1, 2):
        project.set("runtime.devices", devices)
        project.train() if devices > 1 else project.run_here("train")
        trained = project.json("metrics/train.json")
        assert trained["world_size"] == devices
        losses.append(
            [*(float(it["loss"]) for it in rows(project, "steps.csv")), trained["valid_loss"]]
        )
    assert losses[1] == pytest.approx(losses[0], rel=BETWEEN_RANKS.get(task, 1e-3))
    project.stage("evaluate")
    counted, once = (
        [(row["unit"], row["loss_count"]) for row in rows(it, "units.csv")]
        for it in (project, first)
    )
    assert counted == once
    on_two = rows(project, "private/samples.csv")
    project.set("runtime.devices", 1)
    project.run_here("evaluate")
    assert rows(project, "private/samples.csv") == on_two
