import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.projects import TINY, Project, stagewise

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Each stage lists the modules that it really imported, for comparing with its deps.
RECORD_IMPORTS = """
import atexit, pathlib, sys

def record():
    main = getattr(sys.modules["__main__"].__spec__, "name", "")
    if main.startswith("stages."):
        names = [main, *(name for name in sys.modules if name.split(".")[0] in ("stages", "torch"))]
        pathlib.Path(__file__).with_name(main.split(".")[-1] + ".txt").write_text(" ".join(names))

atexit.register(record)
"""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _a_users_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("DVC_NO_ANALYTICS", "1")
        patch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("dvc-site")))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # it would hide __pycache__ trouble
        config = tmp_path_factory.mktemp("git") / "config"
        config.write_text("[user]\nname = Test\nemail = test@example.invalid\n")
        patch.setenv("GIT_CONFIG_GLOBAL", str(config))
        yield


@pytest.fixture(scope="session")
def outside():
    """The folder of files that stagewise did not write."""
    if not (folder := os.environ.get("STAGEWISE_TEST_DATA")):
        pytest.skip("STAGEWISE_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def imports_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imports")
    (folder / "sitecustomize.py").write_text(RECORD_IMPORTS)
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, imports_folder):
    """A small project after one real `dvc repro`, committed. Tests only read it."""
    project = Project(tmp_path_factory.mktemp("tiny") / "project")
    stagewise("init", project.root, *(f"--set={setting}" for setting in TINY))
    project.first_run = project.dvc("repro", env={"PYTHONPATH": str(imports_folder)})
    project.commit()
    return project


@pytest.fixture
def project(tiny, tmp_path):
    """A copy of the tiny project, to change."""
    return Project(Path(shutil.copytree(tiny.root, tmp_path / "project", symlinks=True)))
