"""A model is never run by the wrong code."""

import shutil
import sys

import pandas as pd
import pytest
import torch

import stagewise
from stagewise.training.model_file import TOLERANCE
from tests.fields import box, islands
from tests.projects import REPO, Project, call

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# By task: edits that leave the weights fitting, and change what they mean.
EDITS = {
    "table": [
        ("model/ensemble.py", ".relu()", ".tanh()"),
        ("dataset/encoding.py", "LINEAR_WITHIN = 5", "LINEAR_WITHIN = 1"),
        ("model/ensemble.py", ".relu()", ".undefined()"),
    ],
    "xpoint": [
        ("restoring/network.py", "functional.relu(", "functional.silu("),
        ("restoring/inputs.py", "BAND = 0.7", "BAND = 0.8"),
    ],
    "tags": [
        ("model/taggers.py", "pooled = gelu(", "pooled = torch.tanh("),
        ("dataset/vocabulary.py", "]) >> 8", "]) >> 9"),
    ],
    "masks": [("../grids/network/unet.py", "functional.relu(", "functional.silu(")],
    "particles": [
        ("model/network.py", "nn.ReLU(inplace=True)", "nn.SiLU()"),
        ("model/graphs.py", "WALL_REACH = 2", "WALL_REACH = 3"),
    ],
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def edited(trained, tmp_path_factory):
    """A project that trained with another activation, from a module of its own."""
    project = trained("table").copy(tmp_path_factory.mktemp("edited") / "project")
    (project.root / "layers.py").write_text("from torch import tanh\n")
    project.edit(
        "stages/table/model/ensemble.py",
        "layer(hidden).relu()",
        "__import__('layers').tanh(layer(hidden))",
    )
    project.set("train.max_steps", 10)
    project.train()
    return project


def changed(source, target, **contents):
    torch.save(torch.load(source, weights_only=True) | contents, target)
    return target


@pytest.mark.parametrize(("task", "edit"), [(n, it) for n in EDITS for it in EDITS[n]])
def test_an_edit_that_changes_the_outputs_is_refused_and_a_comment_is_not(
    task, edit, trained, tmp_path
):
    project, (name, old, new) = trained(task).copy(tmp_path / "project"), edit
    path = project.root / "models/model.pt"
    project.edit(f"stages/{task}/{name}", "\nimport", "\n# A comment.\nimport")
    assert stagewise.load(path, project=project.root).task == task
    project.edit(f"stages/{task}/{name}", old, new)
    project.edit(f"stages/{task}/{name}", "A comment", "")  # Python goes by the size and the second
    with pytest.raises(stagewise.Error, match="was trained by other code than") as refused:
        stagewise.load(path, project=project.root)
    assert str(project.root) in str(refused.value)


def test_the_command_refuses_an_edited_model_elsewhere_and_runs_it_with_its_project(
    edited, tiny, tmp_path
):
    arguments = "predict", edited.root / "models/model.pt", edited.root / "data/simulated.csv"
    refused = Project(tmp_path).stagewise(*arguments, status=2)
    assert f"stages/table/model/ensemble.py of {REPO}" in refused.stderr
    assert "give --project" in refused.stderr
    assert not refused.stdout
    # From the root of another project, whose own code must not take over.
    other = tiny.copy(tmp_path / "other")
    done = other.stagewise(*arguments, "--project", edited.root, "--out", "out.csv")
    assert "warning" not in done.stderr
    model = stagewise.load(arguments[1], project=edited.root)
    found, expected = model.predict(pd.read_csv(arguments[2])), pd.read_csv(other.root / "out.csv")
    pd.testing.assert_frame_equal(found, expected, rtol=1e-7)
    assert (
        "give the root of a project" in other.stagewise(*arguments, "--project=..", status=2).stderr
    )


def test_copies_serve_one_process_in_turn_and_leave_its_imports_as_they_were(edited, trained):
    stock = stagewise.load(trained("table").root / "models/model.pt")
    rows = pd.read_csv(edited.root / "data/simulated.csv", nrows=20)
    first, modules, path = stock.predict(rows), dict(sys.modules), sys.path[:]
    own = stagewise.load(edited.root / "models/model.pt", project=edited.root)
    results = [it.predict(rows) for it in (own, stock, own)]
    assert results[0].equals(results[2])
    assert results[1].equals(first)
    assert not results[0].equals(first)
    assert all(sys.modules[name] is it for name, it in modules.items())
    assert ("layers" in sys.modules, sys.path) == (False, path)


def test_frames_serve_a_model_of_another_copy_and_their_errors_stay_ours(tiny, tmp_path, capfd):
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
from stages.engine.outputs import example, model_file
for path in map(pathlib.Path, sys.argv[1:]):
    loaded, stored = model_file.load_model(path), model_file.read_model_file(path)["example"]
    output = example._output(loaded.task, loaded.model, stored["input"])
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
    assert done.stdout.split() == ["4", "2", str(edited.root / "stagewise/__init__.py")]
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


def test_a_model_without_an_example_is_refused_by_changed_code_unless_it_is_older(edited):
    other = changed(edited.root / "models/model.pt", "other.pt", example=None)
    with pytest.raises(stagewise.Error, match="changed since this model was trained"):
        stagewise.load(other)
    assert stagewise.load(other, project=edited.root).task == "table"
    contents = torch.load(other, weights_only=True)
    del contents["example"]
    torch.save(contents, other)
    with pytest.warns(
        UserWarning, match=f"changed since this model was trained.*is in {REPO}/stages"
    ) as caught:
        stagewise.load(other)
    assert caught[0].filename == __file__


def test_a_model_file_names_no_code_to_import(trained, tmp_path):
    other = changed(trained("table").root / "models/model.pt", "other.pt", task="../tests")
    with pytest.raises(stagewise.Error, match=r"there is no task '\.\./tests' here.*`project`"):
        stagewise.load(other)


def test_a_project_from_before_the_interface_is_named_as_such(edited, tmp_path):
    shutil.copytree(edited.root, old := tmp_path / "old", ignore=lambda *_: ["interface.py"])
    with pytest.raises(stagewise.Error, match="older than the Python interface"):
        stagewise.load(old / "models/model.pt", project=old)
