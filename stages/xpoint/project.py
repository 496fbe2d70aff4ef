"""What the commands know of the X-point task."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from stages.console import flag
from stages.engine.description import Command, Converter, Description, Sections
from stages.xpoint.field.paths import LINK
from stages.xpoint.ingest.options import Reading
from stages.xpoint.labels.options import Finding


class FindFlags(Finding, Reading):
    """The flags of `find`."""


class PredictFlags(Reading):
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The lowest score to report: higher for precision, lower for recall. By "
        "default it is the best on validation.",
    )
    zoom: float = Field(
        1, ge=0.01, le=8, description="Resample frames by this factor, for a heatmap or mask model."
    )
    kinds: Literal["X", "XO"] = Field("X", description="Report O-points too, with XO.")
    min_depth: float | None = Finding.model_fields["min_depth"]  # type: ignore[assignment]


def find(inputs: list[Path], out: Path | None, plot: Path | None, flags: FindFlags) -> None:
    """List the X- and O-points of npz, HDF5 or .gkyl frames."""
    from stages.xpoint.commands.search import search
    from stages.xpoint.ingest.runs import open_runs
    from stages.xpoint.labels.classical import Finder

    finder = Finder(flags, lambda name, value: f"{flag(name)} {value}")
    extras = [] if flags.min_depth is None else ["depth"]
    search("find", open_runs(inputs, flags), finder, extras, out, plot)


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
    commands=[Command(find, FindFlags)],
    sections=sections,
    check_data=check_data,
    headline=("valid_f1", "noisy.f1"),
    path_parameters=("convert.source", "label.points", "train.init_from"),
    data_link=LINK,
)
