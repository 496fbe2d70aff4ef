import tomllib
from importlib import metadata

import pytest
from ruamel.yaml import YAML

from tests.fields import save_islands
from tests.projects import STAGES, Project, call, refusal, stages_run, stagewise


def test_a_project_on_a_gkeyll_folder_trains_and_evaluates(outside, tmp_path):
    project = Project(tmp_path / "my project")
    settings = "--set", "train.max_steps=100", "--set", "train.lr=5e-3"
    stagewise("init", project.root, "--data", "native", *settings, cwd=outside / "gkeyll")
    assert call("git", "status", "--porcelain", cwd=project.root).stdout == ""
    done = project.dvc("repro")
    assert stages_run(done) == STAGES[1:]
    assert "passed over 2 files" in done.stderr
    assert project.json("metrics/train.json")["steps"] == 100
    assert project.json("metrics/eval.json")["f1"] > 0.6


def test_a_project_records_its_versions_and_explains_its_parameters(tiny):
    pins = (tiny.root / "requirements.txt").read_text().split()
    assert {f"{name}=={metadata.version(name)}" for name in ("dvc", "numpy", "scmrepo")} <= set(
        pins
    )
    assert not any("+" in pin or pin.startswith("pytest") for pin in pins)
    described = tomllib.loads((tiny.root / "pyproject.toml").read_text())
    assert described["tool"]["stagewise"]["version"] == metadata.version("stagewise")
    assert (
        "# Side of a square patch, in cells.\n  size: 24\n"
        in (tiny.root / "params.yaml").read_text()
    )
    assert tiny.dvc("config", "core.analytics").stdout.strip() == "false"


def test_init_needs_no_git_identity(tmp_path):
    (tmp_path / "config").write_text("[user]\nuseConfigOnly = true\n")
    environment = {"GIT_CONFIG_GLOBAL": str(tmp_path / "config"), "GIT_CONFIG_NOSYSTEM": "1"}
    done = stagewise("init", tmp_path / "new", "--set", "convert.pattern=*_1.npz", env=environment)
    assert "`dvc exp run` needs them" in done.stderr
    assert call("git", "rev-list", "--count", "HEAD", cwd=tmp_path / "new").stdout == "1\n"
    assert YAML().load(tmp_path / "new/params.yaml")["convert"]["pattern"] == "*_1.npz"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("new --set train.batchsize=4", "did you mean train.batch_size?"),
        ("new --set train.lr=-1", "train.lr cannot be -1"),
        ("new --set train.lr", "expected KEY=VALUE"),
        ("new --task nonsense", "no such task, only xpoint"),
        ("new --data missing", "missing: no such file"),
        ("new --data empty", "empty: holds no frames"),
        ("new --data frames --set simulate.runs=3", "simulate.runs is not a parameter"),
        ("frames/new --data frames", "is inside the data"),
        ("frames", "is not an empty folder"),
    ],
)
def test_a_refused_init_leaves_nothing_behind(tmp_path, arguments, message):
    save_islands(tmp_path / "frames/frame_1.npz")
    (tmp_path / "empty").mkdir()
    before = set(tmp_path.rglob("*"))
    assert message in refusal("init", *arguments.split(), cwd=tmp_path)
    assert set(tmp_path.rglob("*")) == before
