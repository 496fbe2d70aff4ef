import shutil

import pytest

from tests.toy_project import ToyProject


@pytest.fixture(scope="session")
def _toy_template(tmp_path_factory):
    return ToyProject.create(tmp_path_factory.mktemp("toy") / "project")


@pytest.fixture
def toy(_toy_template, tmp_path):
    return ToyProject(shutil.copytree(_toy_template.root, tmp_path / "project"))
