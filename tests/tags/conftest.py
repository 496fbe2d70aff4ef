import contextlib
import importlib
import json
import shutil

import pytest
from ruamel.yaml import YAML

from tests.projects import stagewise
from tests.toy_project import ToyProject

SMALL = [
    "simulate.documents=1200",
    "simulate.labels=12",
    "simulate.words=30",
    "model.width=32",
    "train.lr=0.01",
]


@pytest.fixture(scope="session")
def tagged(tmp_path_factory, imports_folder):
    """A small tags project after one real `dvc repro`, committed. Tests only read it."""
    project = ToyProject(tmp_path_factory.mktemp("tags") / "project")
    stagewise("init", project.root, "--task", "tags", *(f"--set={it}" for it in SMALL))
    project.imports = shutil.copytree(imports_folder, project.root.with_name("imports"))
    project.first_run = project.dvc("repro", env={"PYTHONPATH": str(project.imports)})
    project.commit()
    return project


@pytest.fixture
def tags(tagged, tmp_path):
    """A copy of it, to change."""
    return ToyProject(shutil.copytree(tagged.root, tmp_path / "project", symlinks=True))


@pytest.fixture
def stage(tmp_path):
    """Runs a data stage in this process, in `tmp_path`, and gives the documents by split."""

    def run(name, **settings):
        YAML().dump({name: settings}, tmp_path / "params.yaml")
        with contextlib.chdir(tmp_path):
            importlib.import_module(f"stages.tags.{name}").main()
        return {
            split: list(
                map(
                    json.loads,
                    (tmp_path / f"data/documents/{split}.jsonl").read_bytes().splitlines(),
                )
            )
            for split in ("train", "valid", "test")
        }

    return run
