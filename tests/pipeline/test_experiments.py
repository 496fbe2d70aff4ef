"""The manual's page on experiments, with real dvc on the tiny project."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.projects import TINY, Project, call, stages_run, stagewise, table

pytestmark = pytest.mark.slow


def experiments(project):
    rows = table(project.dvc("exp", "show", "--csv").stdout)
    return {row["Experiment"]: row for row in rows if row["Experiment"]}


def test_a_queued_sweep_is_shown_compared_applied_and_made_a_branch(tiny, project):
    sweep = "-S", "train.max_steps=20", "-S", "train.lr=0.001,0.002"
    project.dvc("exp", "run", "--queue", "--name", "rate", *sweep)
    project.dvc("exp", "run", "--run-all", "--jobs", "2")
    shown = experiments(project)
    assert {name: row["train.lr"] for name, row in shown.items()} == {
        "rate-1": "0.001",
        "rate-2": "0.002",
    }
    assert shown["rate-1"]["weights_sha256"] != shown["rate-2"]["weights_sha256"]
    assert project.git("status", "--porcelain") == ""

    listing = stagewise("compare", cwd=project.root).stdout
    assert "mean `valid_f1` of each setting's seeds; higher is better" in listing
    assert all(name in listing for name in ("`train.lr`", "`rate-1`", "`rate-2`", "`HEAD`"))
    assert "train.lr" in project.dvc("exp", "diff", "rate-1", "rate-2").stdout
    report = stagewise("report", "--base", "rate-1", "--head", "rate-2", cwd=project.root).stdout
    assert "**Changed:** `train.lr` `0.001` → `0.002`." in report
    assert "Stages whose results changed: `train`, `evaluate`." in report

    project.dvc("exp", "branch", "rate-1", "slow")
    project.dvc("exp", "apply", "rate-2")
    assert project.stale() == set()
    assert project.json("metrics/train.json")["lr"] == 0.002
    report = stagewise("report", "--base", "slow", "--check", cwd=project.root).stdout
    assert "`train.lr` `0.001` → `0.002`" in report
    assert "valid_loss" in project.dvc("metrics", "diff", "slow").stdout
    project.dvc("plots", "diff", "slow")
    assert len(list(project.root.glob("dvc_plots/static/*frame.png"))) == 2
    assert "dvc_plots" not in project.git("status", "--porcelain")


def test_experiments_run_at_once_on_the_users_own_data_inside_their_repository(tiny, tmp_path):
    source = shutil.copytree(tiny.root / "data/simulated", tmp_path / "my runs")
    call("git", "init", tmp_path / "thesis")
    project = Project(tmp_path / "thesis/chapter 2")
    settings = [f"--set={it}" for it in [*TINY, "train.max_steps=20"] if "simulate" not in it]
    stagewise("init", project.root, "--data", source, *settings)
    project.dvc("repro", "patchify")
    project.commit()
    project.dvc("exp", "run", "--queue", "--name", "queued", "-S", "seed=1")

    commands = ["--run-all"], ["--temp", "--name", "temporary", "-S", "seed=2"]
    with ThreadPoolExecutor() as pool:
        _, done = pool.map(
            lambda flags: project.dvc("--wait-for-lock", "exp", "run", *flags), commands
        )
    assert {*stages_run(done)} - {"folds"} == {"train", "evaluate"}  # which either may run first
    assert not (project.root / "models").exists()
    shutil.rmtree(source)
    sides = "--base", "queued", "--head", "temporary"
    assert "`seed` `1` → `2`" in stagewise("report", "--check", *sides, cwd=project.root).stdout


def test_after_push_and_pull_nothing_reruns_in_another_clone(project, tmp_path):
    project.dvc("remote", "add", "--default", "shared", tmp_path / "remote")
    project.commit()
    project.dvc("push")
    clone = Project(tmp_path / "clone")
    call("git", "clone", project.root, clone.root)
    clone.dvc("pull")
    assert stages_run(clone.dvc("repro")) == []
    assert clone.git("status", "--porcelain") == ""
    assert stages_run(clone.dvc("exp", "run", "--temp", "-S", "evaluate.radius=1")) == ["evaluate"]
