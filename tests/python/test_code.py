"""A model is never run by the wrong code."""

import multiprocessing
import pickle
import re
import shutil
import sys

import pandas as pd
import pytest
import torch

import stagewise
from stagewise.io.terms import Terms
from stagewise.training.model_file import TOLERANCE
from tests.fields import box, islands
from tests.projects import REPO, Project, call

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class OtherTerms(Terms):
    def hashed(self, text):
        return super().hashed(text) >> 1


# By task: changes to the library that leave the weights fitting, and alter what they mean.
EDITS = {
    "table": [("relu", torch.tanh), ("LINEAR_WITHIN", 1), ("relu", None)],
    "xpoint": [("relu", torch.tanh), ("BAND", 0.8)],
    "tags": [("gelu", torch.tanh), ("Terms", OtherTerms)],
    "masks": [("relu", torch.tanh)],
    "particles": [("relu", torch.tanh), ("WALL_REACH", 3)],
}
OWN_NETWORK = """
import torch
from stagewise.tasks.table.task import Tables
import stages.table.layers

class Mine(Tables):
    def build_model(self):
        model = super().build_model()
        model.register_forward_hook(stages.table.layers.squash)
        return model

TASK = Mine
"""
LAYERS = """
def squash(_module, _inputs, outputs):
    from limits import LIMIT  # only when the model runs, and so long after it was loaded
    return (outputs / LIMIT).tanh()
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def edited(trained, tmp_path_factory):
    """A project that trained its own network, from modules of its own."""
    project = trained("table").copy(tmp_path_factory.mktemp("edited") / "project")
    (project.root / "stages/table/task.py").write_text(OWN_NETWORK)
    (project.root / "stages/table/layers.py").write_text(LAYERS)
    (project.root / "limits.py").write_text("LIMIT = 2\n")
    project.set("train.max_steps", 10)
    project.run_here("train")
    return project


def changed(source, target, **contents):
    torch.save(torch.load(source, weights_only=True) | contents, target)
    return target


@pytest.mark.parametrize(("task", "edit"), [(n, it) for n in EDITS for it in EDITS[n]])
def test_a_library_that_computes_other_outputs_refuses_the_model(task, edit, trained, monkeypatch):
    path, (name, value) = trained(task).root / "models/model.pt", edit
    assert stagewise.load(path).task == task
    ours = [sys.modules[key] for key in sys.modules if key.startswith(f"stagewise.tasks.{task}.")]
    for home in (torch.nn.functional, torch.Tensor, *ours):
        if hasattr(home, name):
            activation = value if name not in ("relu", "gelu") else lambda x, **_: value(x)
            monkeypatch.setattr(home, name, activation)
    with pytest.raises(stagewise.Error, match="was trained by other code than"):
        stagewise.load(path)


def test_each_load_sees_the_projects_latest_edit_and_a_comment_is_harmless(edited, tmp_path):
    project = edited.copy(tmp_path / "project")
    path = project.root / "models/model.pt"
    project.edit("limits.py", "\n", "  # A comment.\n")
    assert stagewise.load(path, project=project.root).task == "table"
    project.edit("limits.py", "2", "3")  # of the same size, and within the same second
    with pytest.raises(stagewise.Error, match=f"other code than {project.root}/stages/table/task"):
        stagewise.load(path, project=project.root)


def test_the_command_refuses_an_edited_model_elsewhere_and_runs_it_with_its_project(
    edited, tiny, tmp_path
):
    arguments = "predict", edited.root / "models/model.pt", edited.root / "data/simulated.csv"
    refused = Project(tmp_path).stagewise(*arguments, status=2)
    assert f"other code than {REPO}/stagewise/tasks/table/task.py" in refused.stderr
    assert "give --project" in refused.stderr
    assert not refused.stdout
    # From the root of another project, whose own code must not take over.
    other = tiny.copy(tmp_path / "other")
    done = other.stagewise(*arguments, "--project", edited.root, "--out", "out.csv")
    assert "warning" not in done.stderr
    model = stagewise.load(arguments[1], project=edited.root)
    found, expected = model.predict(pd.read_csv(arguments[2])), pd.read_csv(other.root / "out.csv")
    pd.testing.assert_frame_equal(found, expected.assign(outside=""), rtol=1e-7)
    assert (
        "give the root of a project" in other.stagewise(*arguments, "--project=..", status=2).stderr
    )


def test_projects_serve_one_process_side_by_side_and_leave_its_imports_as_they_were(
    edited, trained, tmp_path
):
    other = edited.copy(tmp_path / "other")
    other.edit("limits.py", "2", "0.1")
    changed(other.root / "models/model.pt", other.root / "models/model.pt", example=None)
    rows = pd.read_csv(edited.root / "data/simulated.csv", nrows=20)
    stock = stagewise.load(trained("table").root / "models/model.pt")
    first, modules, path = stock.predict(rows), dict(sys.modules), sys.path[:]
    one, two = (
        stagewise.load(it.root / "models/model.pt", project=it.root) for it in (edited, other)
    )
    results = [model.predict(rows) for model in (one, two, stock, one)]
    assert results[0].equals(results[3])
    assert results[2].equals(first)
    assert not results[0].equals(results[1])
    assert all(sys.modules[name] is module for name, module in modules.items())
    assert ("limits" in sys.modules, sys.path) == (False, path)


def test_frames_serve_a_model_of_a_project_and_their_errors_stay_ours(tiny, tmp_path, capfd):
    run = shutil.copytree(tiny.root / "data/simulated/run_000", tmp_path / "run")
    path, frames = tiny.root / "models/model.pt", stagewise.read_frames(run)
    own = stagewise.load(path, project=tiny.root)
    pd.testing.assert_frame_equal(own.predict(frames), stagewise.load(path).predict(run))
    max(run.glob("*.npz")).write_text("damaged")
    with pytest.raises(stagewise.Error, match=r"frame_2\.npz"):
        own.predict(frames)
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_every_model_loads_with_the_kernels_of_an_older_processor(trained):
    paths = [trained(task).root / "models/model.pt" for task in EDITS]
    older = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": "2"}
    script = """
import pathlib, sys
from stagewise.training import model_file
for path in map(pathlib.Path, sys.argv[1:]):
    loaded, stored = model_file.load_model(path), model_file.read_model_file(path)["example"]
    output = model_file._output(loaded.task, loaded.model, stored["input"])
    print(float((output - stored["output"]).abs().max() / output.abs().max()))
"""
    done = call(sys.executable, "-c", script, *paths, env=older)
    gaps = dict(zip(EDITS, map(float, done.stdout.split()), strict=True))
    print(gaps)
    assert max(gaps.values()) < TOLERANCE / 5
    assert not done.stderr


def test_at_a_projects_root_its_code_runs_its_model_and_all_else_still_works(edited, tiny):
    script = f"""
import numpy as np, stagewise
stagewise.load("models/model.pt")
field = {islands(box(12, 10))["psi"].tolist()}
other = stagewise.load({str(tiny.root / "models/model.pt")!r})
print(len(stagewise.find(psi=field)), len(other.predict(np.array(field))), stagewise.__file__)
"""
    done = call(sys.executable, "-c", script, cwd=edited.root)
    assert done.stdout.split() == ["4", "2", str(REPO / "stagewise/__init__.py")]
    assert not done.stderr


@pytest.mark.parametrize(("error", "loads"), [(2e-5, True), (1e-3, False), (torch.nan, False)])
def test_the_example_allows_for_rounding_and_no_more(trained, error, loads):
    path = trained("table").root / "models/model.pt"
    example = torch.load(path, weights_only=True)["example"]
    other = changed(path, "other.pt", example=example | {"output": example["output"] * (1 + error)})
    if loads:
        assert stagewise.load(other).task == "table"
    else:
        with pytest.raises(stagewise.Error, match="gets its stored example wrong"):
            stagewise.load(other)


def test_a_model_without_an_example_is_refused_once_its_sources_change(edited, tmp_path):
    project = edited.copy(tmp_path / "project")
    lines = "    sources = ['table/layers.py']\n    def example_input(self): pass\n"
    project.edit("stages/table/task.py", "    def build_model", f"{lines}    def build_model")
    project.run_here("train")
    assert stagewise.load(project.root / "models/model.pt", project=project.root).task == "table"
    with pytest.raises(stagewise.Error, match="give `project`"):
        stagewise.load(project.root / "models/model.pt")
    project.edit("stages/table/layers.py", "tanh", "sin")
    with pytest.raises(stagewise.Error, match=r"layers\.py changed since this model was trained"):
        stagewise.load(project.root / "models/model.pt", project=project.root)


def test_a_model_whose_example_failed_is_refused_once_the_projects_code_changes(edited, tmp_path):
    project = edited.copy(tmp_path / "project")
    lines = "    def example_input(self): raise KeyError\n"
    project.edit("stages/table/task.py", "    def build_model", f"{lines}    def build_model")
    project.edit("dvc.yaml", "- stages/train.py\n", "- stages/train.py\n      - limits.py\n")
    assert "will need unchanged code" in project.run_here("train").stderr
    path = project.root / "models/model.pt"
    project.edit("stages/evaluate.py", "def main", "# This retrains nothing.\ndef main")
    assert stagewise.load(path, project=project.root).task == "table"
    with pytest.raises(stagewise.Error, match=r"is not as when this model was trained.*`project`"):
        stagewise.load(path)
    for name, old, new in (
        ("stages/table/task.py", "forward", "forward_pre"),
        ("limits.py", "2", "3"),
    ):
        project.edit(name, old, new)
        with pytest.raises(stagewise.Error, match=f"{name} is not as when this model was trained"):
            stagewise.load(path, project=project.root)


def test_a_pickled_model_keeps_its_project_or_is_refused(edited, tmp_path, monkeypatch):
    project = edited.copy(tmp_path / "project")
    rows = pd.read_csv(project.root / "data/simulated.csv", nrows=20)
    monkeypatch.chdir(project.root)
    model = stagewise.load("models/model.pt")
    monkeypatch.chdir(tmp_path)
    model.path.unlink()
    project.edit("limits.py", "\n", "  # A comment.\n")
    pickled, expected = pickle.dumps(model), model.predict(rows)
    assert pickle.loads(pickled).predict(rows).equals(expected)

    moved = project.root.rename(tmp_path / "moved")
    with pytest.raises(stagewise.Error, match="was trained by other code"):
        pickle.loads(pickled)
    monkeypatch.chdir(moved)
    assert pickle.loads(pickled).predict(rows).equals(expected)

    (moved / "limits.py").write_text("LIMIT = 3\n")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        answer = pool.apply_async(model.predict, [rows])
        with pytest.raises(stagewise.Error, match="was trained by other code"):
            answer.get(timeout=60)


def test_a_pickled_model_is_refused_once_its_projects_own_answer_changes(edited, tmp_path):
    project = edited.copy(tmp_path / "project")
    lines = "    def answer(self, model): return 1\n"
    project.edit("stages/table/task.py", "    def build_model", f"{lines}    def build_model")
    pickled = pickle.dumps(stagewise.load(project.root / "models/model.pt", project=project.root))
    assert pickle.loads(pickled).predict() == 1
    project.edit("stages/table/task.py", "return 1", "return 2")
    with pytest.raises(stagewise.Error, match=r"task\.py is not as when the model was loaded"):
        pickle.loads(pickled)


def test_a_model_file_names_no_code_to_import(trained, tmp_path):
    other = changed(trained("table").root / "models/model.pt", "other.pt", task="../tests")
    with pytest.raises(stagewise.Error, match=r"there is no task '\.\./tests' here.*`project`"):
        stagewise.load(other)


def test_a_copied_project_is_told_to_upgrade(edited, tmp_path):
    call("git", "clone", REPO / "tests/released/0.5.0/edited/project.bundle", tmp_path / "old")
    with pytest.raises(stagewise.Error, match="run `stagewise upgrade` there"):
        stagewise.load(edited.root / "models/model.pt", project=tmp_path / "old")


def test_a_users_own_model_needs_only_names_from_the_package():
    listed = (REPO / "docs/commands.md").read_text().partition("## What stays stable")[2]
    names = re.findall(r"`(\w+)[`(]", re.search(r"your own model.*?;", listed, re.DOTALL)[0])
    assert len(names) > 10
    assert all(callable(getattr(stagewise, name)) for name in names if name != "stagewise")
