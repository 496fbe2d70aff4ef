"""A stage that imports what its deps do not cover, with real dvc."""

import shutil
import sys

import pytest

from stagewise.pipeline.coverage import RECORD, check_deps
from tests.projects import REPO, Project, call, stages_run

IMPORTS = "from stagewise import guard_stage\nguard_stage()\nimport mine.scale\nimport csv"


@pytest.fixture
def importing(quiz):
    """The quiz's script starts to import a module of the project's, outside stages/."""
    shutil.copy(REPO / RECORD, quiz.root / RECORD)
    (quiz.root / ".gitignore").write_text("/data/\n__pycache__/\n")
    (quiz.root / ".dvcignore").write_text("__pycache__/\n")
    (quiz.root / "mine").mkdir()
    (quiz.root / "mine/__init__.py").write_text("# nothing but a comment\n")
    (quiz.root / "mine/scale.py").write_text("FACTOR = 1\n")
    quiz.commit()
    quiz.edit("quiz_stages.py", "import csv", IMPORTS)
    return quiz


def test_the_stage_names_the_line_and_the_check_fails_until_it_is_added(importing, tmp_path):
    said = importing.dvc("repro").stderr
    assert "add this to the deps of evaluate:\n      - mine/scale.py\n" in said
    assert "__init__" not in said
    importing.commit()
    call("git", "clone", importing.root, tmp_path / "clone")
    report = Project(tmp_path / "clone").check(status=1)
    assert "`evaluate` imports `mine/scale.py`, which its `deps` do not cover" in report

    importing.edit("dvc.yaml", "py, data/groups.json", "py, data/groups.json, mine")
    importing.edit("dvc.yaml", "py, '${convert.source}'", "py, '${convert.source}', mine/scale.py")
    assert "warning" not in importing.dvc("repro").stderr
    assert importing.check().startswith("### No clear change")
    assert importing.json(RECORD)["entries"] == []


def test_the_check_follows_runs_that_come_back_from_the_cache(importing):
    importing.dvc("repro")
    for old, new, status in ((IMPORTS, "import csv", 0), ("import csv", IMPORTS, 1)):
        importing.edit("quiz_stages.py", old, new)
        assert stages_run(importing.dvc("repro")) == []
        assert ("do not cover" in importing.check(status=status)) == bool(status)


@pytest.mark.slow
def test_an_experiment_in_a_copy_carries_its_record(importing):
    importing.dvc("exp", "run", "--temp", "--name", "trial")
    assert "`mine/scale.py`" in importing.check("--head", "trial", status=1)


def test_a_package_with_code_counts_and_an_environment_does_not(tmp_path, monkeypatch, capsys):
    files = {
        "work/run.py": "a",
        "full/__init__.py": "A = 1",
        "empty/__init__.py": "",
        "env/lib/os.py": "a",
        "other/lib/site-packages/numpy.py": "a",
        "dvc.yaml": "stages: {a: {foreach: [b], do: {cmd: c, wdir: work, deps: [run.py]}}}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("DVC_STAGE", "../dvc.yaml:a@b")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "env"))
    imported = [tmp_path / name for name in [*files, "_ops.py"] if name.endswith(".py")]
    check_deps(tmp_path / "work", [*imported, REPO / "stagewise/cli.py"])
    assert capsys.readouterr().err.endswith("deps of a@b:\n      - ../full/__init__.py\n")
    assert Project(tmp_path).json(RECORD)["entries"][0]["files"] == ["full/__init__.py"]


def test_a_damaged_record_is_a_warning_and_fails_the_check(importing):
    (importing.root / RECORD).write_text("{")
    assert f"{RECORD}: is damaged" in importing.dvc("repro").stderr
    assert f"`{RECORD}` cannot be read" in importing.check(status=1)


@pytest.mark.slow
def test_a_new_module_of_the_network_is_noticed(trained, tmp_path):
    project = trained("table").copy(tmp_path / "project")
    (project.root / "stages/table/layers.py").write_text("A = 1\n")
    project.edit("stages/table/task.py", "\nTASK =", "\nimport stages.table.layers\nTASK =")
    assert project.dvc("repro").stderr.count(":\n      - stages/table/layers.py\n") == 2
    assert "`train` imports `stages/table/layers.py`" in project.check(status=1)


def test_a_stage_that_explains_a_mistake_records_nothing(project):
    project.edit("params.yaml", "\nlabel:", "\nlabel:\n  lr: 1")
    done = project.stage("xpoint.label", env={"DVC_STAGE": "label"}, status=2)
    assert done.stderr.splitlines() == [
        "error: params.yaml: label.lr is in the wrong place; put it under `train:`, as train.lr"
    ]
