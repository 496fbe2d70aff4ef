"""What the commands know of the X-point task."""

from pathlib import Path
from typing import Any

from pydantic import Field

from stages.engine.description import Command, Converter, Description, Sections
from stages.xpoint.field.paths import LINK
from stages.xpoint.ingest.options import Reading


class PredictFlags(Reading):
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The lowest score to report: higher for precision, lower for recall. By "
        "default it is the best on validation.",
    )
    zoom: float = Field(
        1, ge=0.01, le=8, description="Resample frames by this factor, to the model's resolution."
    )


def find(inputs: list[Path], out: Path | None, plot: Path | None, flags: Reading) -> None:
    """List the X- and O-points of clean npz, HDF5 or .gkyl frames."""
    from stages.xpoint.commands.search import search
    from stages.xpoint.ingest.runs import open_runs
    from stages.xpoint.labels.finder import Finder

    search(open_runs(inputs, flags), Finder("`stagewise predict` copes with noise"), out, plot)


def convert(source: Path, destination: Path, flags: Reading) -> str:
    from stages.xpoint.commands.export import export

    return export(source, destination, flags)


def sections() -> Sections:
    from stages.xpoint import convert, label, patchify, simulate
    from stages.xpoint.scoring.metrics import Evaluate

    return {
        "simulate": simulate.Simulate,
        "convert": convert.Convert,
        "label": label.Label,
        "patchify": patchify.Patchify,
        "evaluate": Evaluate,
    }


def check_data(settings: Any) -> str | None:
    """Fail if the user's data has no frames, and have DVC ignore its other files."""
    from stages.xpoint.ingest import catalog, runs, watching

    if not (source := Path(settings.source)).is_dir():
        runs.open_runs([source], settings)
        return None
    found = catalog.catalog([source], settings)
    return watching.other_series(source, [entry.path for _, run in found for entry in run])


DESCRIPTION = Description(
    predict=PredictFlags,
    convert=Converter("frames", convert, Reading),
    commands=[Command(find, Reading)],
    sections=sections,
    check_data=check_data,
    headline=("f1", "noisy.f1", "loss"),
    path_parameters=("convert.source", "label.points", "train.init_from"),
    data_link=LINK,
)
