"""The command line. Each command imports what it needs, so that `--help` and `find` start fast."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from stages.console import UserError, counted, refuse_flags, run, say

app = typer.Typer(
    help="Training pipelines that redo only what changed. Stages run with `dvc repro`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Inputs = Annotated[
    list[Path], Argument(metavar="INPUT...", help="npz, HDF5 or .gkyl files, or folders of them.")
]
Out = Annotated[Path | None, Option(metavar="FILE", help="Write here, not to standard output.")]
Plot = Annotated[Path | None, Option(metavar="DIR", help="Draw pictures into this folder.")]
Key = Annotated[
    str | None, Option(help="Where a JSON object has its records, such as response.docs.")
]
Pattern = Annotated[str | None, Option(help="Read only the files that match, such as 'turb*'.")]
Frames = Annotated[str | None, Option(help="Read only these frame numbers, such as 2-10 or 50-.")]
Periodic = Annotated[
    str | None, Option(metavar="auto|xy|x|y|none", help="The periodic axes.  [default: auto]")
]
Subcells = Annotated[
    int | None, Option(help="Samples per cell and axis of modal data.  [default: 1, the average]")
]
Basis = Annotated[
    str | None, Option(metavar="serendipity|tensor", help="For modal files that state no basis.")
]
PolyOrder = Annotated[int | None, Option(help="For modal files that state no order.")]


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    task: Annotated[
        str, Option(metavar="xpoint|tags|particles|table", help="What to train.")
    ] = "xpoint",
    data: Annotated[
        Path | None, Option(help="Your own data; without it, data is simulated.")
    ] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a parameter.")
    ] = None,
) -> None:
    """Write a project that is ready for `dvc repro`."""
    if not Path(__file__).with_name("scaffold").is_dir():
        raise UserError("this is a project's copy of stagewise; run init from stagewise itself")
    from stages.scaffold.init import init_project

    init_project(folder, task, data, assignments or [])


@app.command()
def convert(
    source: Annotated[
        Path, Argument(metavar="SRC", help="JSON records, trajectories, or what `find` takes.")
    ],
    destination: Annotated[Path, Argument(metavar="DEST", help="A .jsonl or .h5 file.")],
    key: Key = None,
    set_aside: Annotated[
        Path | None, Option(metavar="FILE", help="Put broken JSON records here, and go on.")
    ] = None,
    pattern: Pattern = None,
    frames: Frames = None,
    periodic: Periodic = None,
    subcells: Subcells = None,
    basis: Basis = None,
    poly_order: PolyOrder = None,
) -> None:
    """Convert JSON to JSON Lines, or frames or particle trajectories to HDF5."""
    flags = _given(locals())
    _spare_inputs(destination, [source])
    if destination.suffix.lower() == ".jsonl":
        from stages.formats.jsonl import convert_json

        refuse_flags(flags.keys() - {"key", "set_aside"}, "JSON")
        _spare_inputs(set_aside, [source])
        if set_aside and set_aside.resolve() == destination.resolve():
            raise UserError(f"--set-aside {set_aside}: is DEST too; name another file")
        written = counted(convert_json(source, destination, key, set_aside), "record")
    elif destination.suffix.lower() in (".h5", ".hdf5"):
        written = _to_hdf5(source, destination, flags)
    else:
        raise UserError(f"{destination}: the suffix chooses the format; use .jsonl or .h5")
    say(f"convert: {written} → {destination}")


@app.command()
def find(
    inputs: Inputs,
    out: Out = None,
    plot: Plot = None,
    pattern: Pattern = None,
    frames: Frames = None,
    periodic: Periodic = None,
    subcells: Subcells = None,
    basis: Basis = None,
    poly_order: PolyOrder = None,
) -> None:
    """List X- and O-points by the classical finder: exact, for clean fields."""
    flags = _given(locals())
    _spare_inputs(out, inputs)
    _require("xpoint")
    from stages.xpoint import search
    from stages.xpoint.reading import from_flags

    search.find(search.Search(inputs, from_flags(flags), out, plot))


@app.command()
def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="Such as models/model.pt.")],
    inputs: Annotated[
        list[Path],
        Argument(metavar="INPUT...", help="Files or folders, such as it was trained on."),
    ],
    out: Out = None,
    plot: Plot = None,
    threshold: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="The lowest score to report: higher for precision, lower for recall.  "
            "[default: the best on validation]",
        ),
    ] = None,
    zoom: Annotated[
        float | None,
        Option(min=0.01, max=8, help="Resample frames by this factor, to the model's resolution."),
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Frames to roll out.  [default: to the trajectory's end]")
    ] = None,
    trajectory: Annotated[str | None, Option(metavar="NAME", help="Roll out only this.")] = None,
    key: Key = None,
    pattern: Pattern = None,
    frames: Frames = None,
    periodic: Periodic = None,
    subcells: Subcells = None,
    basis: Basis = None,
    poly_order: PolyOrder = None,
) -> None:
    """Apply a trained model to frames, documents, particles or a table, by its task."""
    flags = _given(locals())
    _spare_inputs(out, [model, *inputs])
    from stages.engine.devices import choose_devices
    from stages.engine.model_file import load_model
    from stages.engine.precision import inferring
    from stages.engine.runtime import Runtime
    from stages.engine.task import Request

    trained = load_model(model)
    with inferring(trained.model, trained.dtype, choose_devices(Runtime.model_validate({}))[0]):
        trained.task.predict(trained.model, Request(inputs, out, plot, flags))


@app.command()
def lr_find(
    plot: Annotated[Path, Option(metavar="PNG", help="Where the curve goes.")] = Path(
        "lr_find.png"
    ),
) -> None:
    """Suggest train.lr for this project, once its data stages have run."""
    from stages.engine.devices import choose_devices
    from stages.engine.lr_find import draw_sweep, find_rate
    from stages.engine.run import load_run
    from stages.engine.world import World

    job = load_run()
    try:
        sweep = find_rate(job, World(choose_devices(job.runtime)[:1]))
    except FileNotFoundError as error:
        raise UserError(
            f"{error.filename}: is missing; `dvc repro` the stages before train"
        ) from None
    draw_sweep(sweep, plot)
    say(f"lr-find: curve → {plot}")
    print(f"{sweep.suggestion:g}")


@app.command()
def report(
    base: Annotated[
        str, Option(metavar="REV", help="A commit, branch or DVC experiment.")
    ] = "HEAD",
    head: Annotated[
        str | None, Option(metavar="REV", help="The other side.  [default: the working tree]")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a page with curves and pictures.")
    ] = None,
    check: Annotated[
        bool,
        Option(
            "--check",
            help="Exit 1 if the main metric is clearly worse, or metrics are stale, missing or "
            "corrupt.",
        ),
    ] = False,
) -> None:
    """Compare the metrics of two revisions, and say whether the change is real."""
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--html {html}: name a file that ends in .html")
    from stages.report import command

    command.report(base, head, html, check)


@app.command()
def seeds(
    count: Annotated[int, Argument(metavar="N", min=2, help="How many; 5 is a fair start.")],
) -> None:
    """Retrain with N other seeds, and record how far the metrics move by luck alone."""
    from stages.report.seeds import measure_spread

    measure_spread(count)


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's options that the task interprets, and that were given."""
    places = "model", "inputs", "source", "destination", "out", "plot"
    return {name: it for name, it in arguments.items() if name not in places and it is not None}


def _to_hdf5(source: Path, destination: Path, flags: dict[str, Any]) -> str:
    """Returns what was written, in words."""
    if _has("particles"):
        from stages.particles.reading import holds_trajectories, read_trajectories
        from stages.particles.writing import write_hdf5

        if not _has("xpoint") or holds_trajectories(source):
            refuse_flags(flags, "trajectories")
            return counted(write_hdf5(destination, read_trajectories(source)), "trajectory")
    refuse_flags(flags.keys() & {"key", "set_aside"}, "frames")
    _require("xpoint")
    from stages.xpoint.export import export
    from stages.xpoint.reading import from_flags

    return export(source, destination, from_flags(flags))


def _has(task: str) -> bool:
    return Path(__file__).with_name(task).is_dir()


def _require(task: str) -> None:
    if not _has(task):
        raise UserError(
            f"this project has no {task} task; run this with stagewise itself, elsewhere"
        )


def _spare_inputs(output: Path | None, inputs: Sequence[Path]) -> None:
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
        if output and output.exists():
            inside = output.resolve().is_relative_to(path.resolve()) and output.suffix != ".csv"
            if inside or output.samefile(path):
                raise UserError(f"{output}: is among the inputs, and would be overwritten")


def main() -> None:
    """At a project's root its own copy takes over, so an edited model meets its own class."""
    local = Path("stages/cli.py")
    in_project = local.is_file() and Path("dvc.yaml").is_file()
    if in_project and sys.argv[1:2] != ["init"] and not local.samefile(__file__):
        paths = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "stages", *sys.argv[1:]]
        os.execve(sys.executable, command, {**os.environ, "PYTHONPATH": paths})
    run(lambda: app(prog_name="stagewise"))
