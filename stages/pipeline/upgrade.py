"""Keeping a params.yaml from 0.3.0 usable beside today's dvc.yaml."""

from stages.console import note
from stages.formats.files.atomic import writing
from stages.pipeline.dvc_yaml import PARAMS, PIPELINE
from stages.pipeline.values import parse_yaml


def add_evaluate_section() -> None:
    """Add the section if dvc.yaml names it, as DVC starts no stage whose section is absent."""
    values, pipeline = (parse_yaml(it.read_bytes(), str(it)) for it in (PARAMS, PIPELINE))
    named = pipeline["stages"].get("evaluate", {}).get("params") or ()
    if "evaluate" in named and "evaluate" not in values:
        with writing(PARAMS), PARAMS.open("a", encoding="utf-8") as stream:
            stream.write("\nevaluate: {}\n")
        note(f"{PARAMS}: added an empty `evaluate` section, which keeps the defaults")
