import contextlib
import json

import numpy as np
import pytest
from ruamel.yaml import YAML

from stagewise.tasks.table.rows import Rows
from tests.projects import script, table


class Converted:
    def __init__(self, folder):
        self.manifest = json.loads((folder / "manifest.json").read_text())
        self.columns = {column["name"]: column for column in self.manifest["columns"]}
        self.splits = np.array([it["split"] for it in table((folder / "splits.csv").read_text())])
        stored = {split: Rows(folder, split) for split in ("train", "valid", "test")}
        self.rows = {split: it.read(range(len(it))) for split, it in stored.items()}


@pytest.fixture
def converted(tmp_path):
    """Runs convert in this process, on a data frame, on text, or on a file of `tmp_path`."""

    def run(source, **settings):
        if not isinstance(source, str) or "\n" in source:
            text = source if isinstance(source, str) else source.to_csv(index=False)
            (tmp_path / (source := "a.csv")).write_text(text)
        values = {"format_version": 2, "task": "table", "convert": {"source": source, **settings}}
        YAML().dump(values, tmp_path / "params.yaml")
        with contextlib.chdir(tmp_path):
            script("table.convert").main()
        return Converted(tmp_path / "data/rows")

    return run
