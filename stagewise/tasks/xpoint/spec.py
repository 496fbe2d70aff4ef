"""What the commands know of the X-point task. All of them import this, so it stays light."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stagewise.core.spec import Command, Converter, Sections, TaskSpec, gpu_preset, if_few
from stagewise.tasks.xpoint.commands.flags import FindFlags, PredictFlags, TrackFlags
from stagewise.tasks.xpoint.field.paths import LINK
from stagewise.tasks.xpoint.readers.options import Reading, asking_for_parameters


def find(inputs: list[Path], out: Path | None, plot: Path | None, flags: FindFlags) -> None:
    """List the X- and O-points of a simulation's frames."""
    from stagewise.tasks.xpoint.commands import search
    from stagewise.tasks.xpoint.ingest.runs import open_runs

    search.find(open_runs(inputs, flags), out, plot, flags)


def track(inputs: list[Path], out: Path | None, plot: Path | None, flags: TrackFlags) -> None:
    """Follow points through time, and give each X-point's reconnection rate."""
    from stagewise.tasks.xpoint.commands import track
    from stagewise.tasks.xpoint.ingest.runs import open_runs

    track.track(open_runs(inputs, flags), out, plot, flags)


def convert(source: Path, destination: Path, flags: Reading) -> str:
    from stagewise.tasks.xpoint.commands.export import export

    return export(source, destination, flags)


def sections() -> Sections:
    from stagewise.tasks.xpoint import convert, label, patchify, simulate
    from stagewise.tasks.xpoint.evaluation import Evaluate

    return {
        "simulate": simulate.Simulate,
        "convert": convert.Convert,
        "label": label.Label,
        "patchify": patchify.Patchify,
        "evaluate": Evaluate,
    }


def check_data(settings: Any) -> str | None:
    """Fail if the user's data has no frames, and ask what `convert` would of its first run."""
    from stagewise.core.dvc_files import require_hashed
    from stagewise.tasks.xpoint.ingest.runs import open_runs

    source = Path(settings.source)
    with asking_for_parameters():
        runs = open_runs([source], settings)
        next(runs[0].frames())
    require_hashed((file for run in runs for file in run.files), source)
    return if_few(len(runs), "run", enough=25)


def dvcignore(settings: Any) -> str:
    """Have DVC ignore the other files in the user's folder of frames."""
    from stagewise.tasks.xpoint.ingest.catalog import catalog
    from stagewise.tasks.xpoint.ingest.dvcignore import ignore_rules
    from stagewise.tasks.xpoint.readers.registry import is_folder

    source = Path(settings.source)
    if not source.is_dir():
        return ""
    if not is_folder(source):  # an ADIOS2 container, whose suffix the link does not have
        return f"!/{LINK}/*\n"
    found = catalog([source], settings)
    return ignore_rules(source, {entry.file for _, run in found for entry in run})


def extras(settings: Any) -> list[str]:
    """Ask for the reader of ADIOS if the user's data needs it."""
    from stagewise.tasks.xpoint.ingest.catalog import files_below
    from stagewise.tasks.xpoint.readers.openpmd import is_adios

    source = Path(settings.source)
    paths = [source, *files_below(source)]
    return ["adios"] if find_spec("openpmd_api") and any(map(is_adios, paths)) else []


GPU = {
    "patchify.max_patches": 64000,
    "model.width": 64,
    "train.batch_size": 64,
    "train.max_epochs": 3,
    "train.lr": 0.002,
}

SPEC = TaskSpec(
    predict=PredictFlags,
    convert=Converter("frames", convert, Reading),
    commands=[Command(find, FindFlags), Command(track, TrackFlags)],
    sections=sections,
    fold_stages=("patchify",),
    check_data=check_data,
    dvcignore=dvcignore,
    extras=extras,
    headline=("valid_f1",),
    validation_parameters=(
        "model.target",
        "model.noise",
        "model.correlated_share",
        "model.noise_length",
        "model.noisy_share",
        "model.heatmap_sigma",
        "model.mask_size",
    ),
    path_parameters=("convert.source", "label.points", "train.init_from"),
    data_link=LINK,
    presets={"gpu": gpu_preset(GPU)},
    search_space={
        "train.lr": "0.001..0.016:log",
        "train.weight_decay": "0.001..0.3:log",
        "train.batch_size": [4, 8, 16],
        "model.width": [6, 8, 12],
    },
)
