import json

import pytest


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Runs a stage's module in this process, in `tmp_path`, with these parameters."""
    monkeypatch.chdir(tmp_path)

    def stage(module, **section):
        name = module.__name__.split(".")[-1]
        (tmp_path / "params.yaml").write_text(json.dumps({name: section}))
        module.main()

    return stage
