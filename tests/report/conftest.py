import shutil

import pytest

from tests.quiz import Quiz


@pytest.fixture(scope="session")
def _quiz_template(tmp_path_factory):
    return Quiz.create(tmp_path_factory.mktemp("quiz") / "project")


@pytest.fixture
def quiz(_quiz_template, tmp_path):
    return Quiz(shutil.copytree(_quiz_template.root, tmp_path / "project"))
