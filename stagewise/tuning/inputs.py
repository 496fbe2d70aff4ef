"""The outputs of the data stages, as a search needs them: fresh, and known without being read."""

from pathlib import Path
from typing import Any

from dvc.exceptions import DvcException
from dvc.repo import Repo

from stagewise.core.console import UserError, explaining, listed, say
from stagewise.core.dvc_yaml import PIPELINE, overlap
from stagewise.pipeline.inputs import inputs_hash, stage_running
from stagewise.pipeline.programs import dvc
from stagewise.report.revision import HERE, working_tree
from stagewise.report.staleness import Pipeline, leading_to, read_pipeline


def prepare_data() -> None:
    """Run the data stages if an input has changed. DVC itself would hash the test split too."""
    pipeline = read_pipeline(working_tree())
    names = _data_stages(pipeline)
    with explaining(PIPELINE, "DVC cannot check it", DvcException), Repo() as repo, repo.lock:
        stale = [
            name
            for name in names
            if not all(map(Path.exists, pipeline.declared[name].outs))
            or (stage := repo.stage.get_target(name)).changed_stage()
            or stage.changed_deps()
        ]
    if stale:
        say(f"tune: bringing the data up to date, from {stale[0]} on")
        if not dvc(HERE, "repro", *names):
            raise UserError(f"the data stages failed ({listed(names, 8)}), so no trial has run")


def search_key(settings: Any) -> str:
    """Hash the settings, train's code and, by what dvc.lock says of it, its data."""
    pipeline = read_pipeline(working_tree())
    deps = stage_running("train")[2].deps
    made = {out: it for out, it in pipeline.outs.items() if any(overlap(out, dep) for dep in deps)}
    hashes = {str(path): it.md5 for path, it in made.items()}
    files = {file for path in made for file in (path, *path.rglob("*"))}
    return inputs_hash("train", [settings, hashes], skipped=files)


def _data_stages(pipeline: Pipeline) -> list[str]:
    deps = stage_running("train")[2].deps
    needed = {name for dep in deps for name in leading_to(dep, pipeline.declared)}
    return [name for name in pipeline.declared if name in needed]
