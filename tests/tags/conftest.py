import contextlib
import json

import pytest
from ruamel.yaml import YAML

from tests.projects import script


@pytest.fixture(scope="session")
def tagged(trained):
    return trained("tags")


@pytest.fixture
def tags(tagged, tmp_path):
    """A copy of it, to change."""
    return tagged.copy(tmp_path / "project")


@pytest.fixture
def stage(tmp_path):
    """Runs a data stage in this process, in `tmp_path`, and gives the documents by split."""

    def run(name, **settings):
        YAML().dump({"format_version": 2, name: settings}, tmp_path / "params.yaml")
        with contextlib.chdir(tmp_path):
            script(f"tags.{name}").main()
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
