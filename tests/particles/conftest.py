import contextlib
import json

import pytest
from ruamel.yaml import YAML

from tests.projects import script


@pytest.fixture(scope="session")
def collapsed(trained):
    return trained("particles")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def converted(tmp_path, source):
    """Runs convert on `source` in this process, and gives the scene."""

    def run(**settings):
        YAML().dump(
            {"format_version": 2, "convert": {"source": str(source), **settings}},
            tmp_path / "params.yaml",
        )
        with contextlib.chdir(tmp_path):
            script("particles.convert").main()
        return json.loads((tmp_path / "data/trajectories/metadata.json").read_text())

    return run
