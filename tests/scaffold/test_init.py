from importlib import metadata

import pytest
from ruamel.yaml import YAML

from stagewise.scaffold.blocks import block_of
from stagewise.scaffold.params_file import all_sections, fill, parse_assignments, render
from tests.fields import save_islands
from tests.projects import STAGES, Project, call, refusal, stages_run, stagewise


@pytest.mark.slow
def test_a_project_on_a_gkeyll_folder_trains_and_evaluates(outside, tmp_path):
    project = Project(tmp_path / "my project")
    settings = "--set", "train.max_steps=100", "--set", "train.lr=5e-3"
    stagewise("init", project.root, "--data", "native", *settings, cwd=outside / "gkeyll")
    assert call("git", "status", "--porcelain", cwd=project.root).stdout == ""
    done = project.dvc("repro")
    assert stages_run(done) == [name for name in STAGES if name != "simulate"]
    assert "passed over 2 files" in done.stderr
    assert project.json("metrics/train.json")["steps"] == 100
    assert project.json("metrics/eval.json")["f1"] > 0.6


def test_a_project_records_its_versions_and_explains_its_parameters(tiny):
    wheel, *pins = block_of((tiny.root / "requirements.txt").read_text()).split()
    assert {f"{name}=={metadata.version(name)}" for name in ("dvc", "numpy", "scmrepo")} <= set(
        pins
    )
    assert not any("+" in pin or pin.startswith("pytest") for pin in pins)
    assert wheel == f"./vendor/stagewise-{metadata.version('stagewise')}-py3-none-any.whl"
    assert not any(pin.startswith("stagewise") for pin in pins)
    assert (
        "# Side of a square patch, in cells; null is 64, or what fits.\n  size: 24\n"
        in (tiny.root / "params.yaml").read_text()
    )
    assert tiny.dvc("config", "core.analytics").stdout.strip() == "false"


def test_git_has_a_pointer_to_added_data_but_not_the_data(project):
    (project.root / "data/raw").mkdir()
    for name in ("data/a.csv", "data/raw/b.csv", "data/not added.csv"):
        (project.root / name).write_text("x\n1\n")
    project.dvc("add", "data/a.csv", "data/raw/b.csv")
    project.git("add", "data/a.csv.dvc", "data/raw/b.csv.dvc")
    assert project.git("status", "--porcelain") == "A  data/a.csv.dvc\nA  data/raw/b.csv.dvc\n"


def test_the_first_run_leaves_git_only_its_lock_and_metrics(tiny):
    changed = tiny.git("diff", "--name-only", "HEAD~", "HEAD").split()
    assert {name.split("/")[0] for name in changed} == {"dvc.lock", "metrics"}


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
        ("new --set lr=0.1", "did you mean train.lr?"),
        ("new --set train.lr=-1", "train.lr cannot be -1"),
        ("new --set train.lr", "expected KEY=VALUE"),
        ("new --task nonsense", "no such task, only blank, masks, particles, table, tags, xpoint"),
        ("new --data missing", "missing: no such file"),
        ("new --data empty", "empty: holds no frames"),
        ("new --data frames --set simulate.runs=3", "simulate.runs is not a parameter"),
        ("frames/new --data frames", "is inside the data"),
        ("frames/frame_1.npz", "is a file; name a folder"),
    ],
)
def test_a_refused_init_leaves_nothing_behind(tmp_path, arguments, message):
    save_islands(tmp_path / "frames/frame_1.npz")
    (tmp_path / "empty").mkdir()
    before = set(tmp_path.rglob("*"))
    assert message in refusal("init", *arguments.split(), cwd=tmp_path)
    assert set(tmp_path.rglob("*")) == before


def test_init_joins_a_repository_and_commits_nothing_else(tmp_path):
    outer = Project(tmp_path)
    outer.git("init")
    (tmp_path / ".gitignore").write_text("*.csv\n*.lock\ndata/\nscratch/\n")
    outer.commit()
    (tmp_path / "draft.txt").write_text("staged, and not ready")
    outer.git("add", "draft.txt")
    done = stagewise("init", "work/x points", cwd=tmp_path)
    assert done.stderr.endswith(
        "cd 'work/x points'\n  dvc repro    # or `make`, for a venv of its own\n"
    )
    assert outer.git("status", "--porcelain") == "A  draft.txt\n"
    assert "work/x points/data/points/.gitkeep" in outer.git("ls-files")
    for name in ("metrics/units.csv", "dvc.lock"):
        call("git", "check-ignore", name, cwd=tmp_path / "work/x points", status=1)
    workflow = YAML().load(tmp_path / ".github/workflows/report-work-x-points.yml")
    assert workflow["defaults"]["run"]["working-directory"] == "work/x points"
    assert "exists already" in refusal("init", "work/x-points", cwd=tmp_path)

    assert "is a project already" in refusal("init", "work/x points", cwd=tmp_path)

    stagewise("init", "scratch/ignored", cwd=tmp_path)
    assert (tmp_path / "scratch/ignored/.git").is_dir()


def test_a_commit_that_a_hook_refuses_keeps_the_project(tmp_path):
    call("git", "init", tmp_path)
    (tmp_path / ".git/hooks").mkdir(exist_ok=True)
    (tmp_path / ".git/hooks/pre-commit").write_text("#!/bin/sh\necho not today; exit 1\n")
    (tmp_path / ".git/hooks/pre-commit").chmod(0o755)
    assert "not today" in stagewise("init", ".", cwd=tmp_path).stderr
    assert (tmp_path / ".github/workflows/report.yml").is_file()


def test_a_mapping_of_one_key_and_quoted_seconds_are_written_as_given(tmp_path):
    settings = "convert.types={age: category}", "runtime.checkpoint_seconds='30'"
    stagewise("init", tmp_path / "a", "--task=table", *(f"--set={setting}" for setting in settings))
    written = YAML().load(tmp_path / "a/params.yaml")
    assert written["convert"]["types"] == {"age": "category"}
    assert written["runtime"]["checkpoint_seconds"] == 30


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (text, text)
        for text in (",", ", ", " ", ":", "-", "#", "|", "007", "1.10", "true", "a #1", "a: b")
    ]
    + [("'|'", "|"), ('"\\t"', "\t")],
)
def test_a_parameter_of_text_takes_what_was_typed(typed, meant):
    sections = all_sections("tags")
    values = parse_assignments([f"convert.separator={typed}", "convert.key=null"], sections)
    written = YAML(typ="safe").load(render(fill("tags", sections, values)))["convert"]
    assert (written["separator"], written["key"]) == (meant, None)


def test_a_list_of_texts_takes_its_items_as_typed():
    typed = "missing=[010, 1.10, ?, null]", "not_missing=NA", "header=false", "types={007: date}"
    values = parse_assignments([f"convert.{text}" for text in typed], all_sections("table"))
    assert [*values.values()] == [["010", "1.10", "?", "null"], ["NA"], False, {"007": "date"}]


def test_a_clone_that_converts_line_endings_has_nothing_to_rerun(tiny, tmp_path):
    tiny.git("clone", "--config", "core.autocrlf=true", ".", tmp_path / "clone")
    clone = Project(tmp_path / "clone")
    clone.dvc("cache", "dir", "--local", tiny.root / ".dvc/cache")
    clone.dvc("checkout")
    assert not clone.stale()


def test_numbers_and_switches_in_a_free_mapping_keep_their_types():
    typed = "train.trainer_kwargs={limit_val_batches: 1, benchmark: true}"
    (values,) = parse_assignments([typed], all_sections("table")).values()
    assert values == {"limit_val_batches": 1, "benchmark": True}
