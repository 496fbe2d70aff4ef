"""The rules that keep the code easy to enter."""

import re

import pytest
from ruamel.yaml import YAML

from tests.projects import REPO, SMALL


@pytest.mark.parametrize("task", SMALL)
def test_a_tasks_own_modules_are_its_stages(task):
    data_stages = YAML().load(REPO / f"stages/{task}/pipeline.yaml")["stages"].keys() - {
        "train",
        "evaluate",
    }
    modules = {path.stem for path in REPO.glob(f"stages/{task}/*.py")}
    assert modules == {*data_stages, "task", "project", "__init__"}


def test_the_shared_code_names_no_task():
    tasks = "|".join(SMALL)
    for pattern in ("cli.py", "engine/**/*.py", "report/**/*.py", "tuning/*.py"):
        for path in (REPO / "stages").glob(pattern):
            assert not re.search(
                rf"stages[./]({tasks})\b|\"({tasks})\"\)?[,:]|xpoint", path.read_text()
            ), path
