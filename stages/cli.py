"""The command line. Each command imports what it needs, so that `--help` starts fast."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from stages.console import UserError, counted, refuse_flags, run, say
from stages.engine.description import Command, ReleasedFlags, describe, descriptions
from stages.engine.flags import parse_flags, with_flags
from stages.formats.files.atomic import spare
from stages.params import DEFAULT_TASK

IS_A_COPY = not Path(__file__).with_name("scaffold").is_dir()  # which holds only its own tasks

Inputs = Annotated[list[Path], Argument(metavar="INPUT...", help="Files, or folders of them.")]
Out = Annotated[Path | None, Option(metavar="FILE", help="Write here, not to standard output.")]
Plot = Annotated[Path | None, Option(metavar="DIR", help="Draw pictures into this folder.")]

IN_THIS_FOLDER = "init", "lr-find", "report", "seeds", "tune"  # which take no --project
OTHER_CODE = "--project DIR runs the command with the code of the project in DIR."
# A copy's `main` would hand over again, to the project in this folder. 0.3.0 has no `dispatch`.
START = (
    "import sys; from stages import cli; sys.argv[0] = 'stagewise'; "
    "cli.run(lambda: cli.dispatch(sys.argv[1:]) if hasattr(cli, 'dispatch') else cli.app())"
)


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    task: Annotated[str, Option(help="What to train.")] = DEFAULT_TASK,
    data: Annotated[
        Path | None, Option(help="Your own data; without it, data is simulated.")
    ] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a parameter.")
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="Start from one of the task's sets of parameters.")
    ] = None,
) -> None:
    """Write a project that is ready for `dvc repro`."""
    if IS_A_COPY:
        raise UserError("this is a project's copy of stagewise; run init from stagewise itself")
    from stages.scaffold.init import init_project

    init_project(folder, task, data, assignments or [], preset or "")


def convert(
    source: Annotated[Path, Argument(metavar="SRC", help="JSON records, or a task's data.")],
    destination: Annotated[Path, Argument(metavar="DEST", help="A .jsonl or .h5 file.")],
    key: Annotated[
        str | None, Option(help="Where a JSON object has its records, such as response.docs.")
    ] = None,
    set_aside: Annotated[
        Path | None, Option(metavar="FILE", help="Put broken JSON records here, and go on.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of JSON that is not Unicode or cp1252.")
    ] = None,
    **flags: Any,
) -> None:
    """Convert JSON to JSON Lines, or a task's data to HDF5."""
    _spare_inputs(destination, [source])
    if destination.suffix.lower() == ".jsonl":
        from stages.formats.json.records import convert_json
        from stages.formats.text.header import Dialect

        refuse_flags(flags, "JSON")
        _spare_inputs(set_aside, [source])
        if set_aside and set_aside.resolve() == destination.resolve():
            raise UserError(f"--set-aside {set_aside}: is DEST too; name another file")
        dialect = Dialect(encoding=encoding)
        written = counted(convert_json(source, destination, key, set_aside, dialect), "record")
    elif destination.suffix.lower() in (".h5", ".hdf5"):
        for_json = {"key": key, "set_aside": set_aside, "encoding": encoding}
        flags |= {name: value for name, value in for_json.items() if value}
        written = _to_hdf5(source, destination, flags)
    else:
        raise UserError(f"{destination}: the suffix chooses the format; use .jsonl or .h5")
    say(f"convert: {written} → {destination}")


def predict(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A model file, such as models/model.pt.")
    ],
    inputs: Inputs,
    out: Out = None,
    plot: Plot = None,
    device: Annotated[
        str, Option(metavar="NAME", help="cpu, cuda, cuda:N or mps; auto takes a GPU if it can.")
    ] = "auto",
    **flags: Any,
) -> None:
    """Apply a trained model to new data. Each flag names its task."""
    _spare_inputs(out, [model, *inputs])
    from stages.engine.outputs.model_file import predicting
    from stages.engine.task import Request

    with predicting(model, device) as trained:
        task = trained.task_name
        checked = parse_flags(describe(task).predict, flags, f"a model of the {task} task")
        request = Request(inputs, out, plot, {name: getattr(checked, name) for name in flags})
        trained.task.predict(trained.model, request)


def lr_find(
    plot: Annotated[Path, Option(metavar="PNG", help="Draw the curve here.")] = Path("lr_find.png"),
) -> None:
    """Suggest train.lr for this project, once its data stages have run."""
    from stages.engine.lr_find import suggest_rate

    print(f"{suggest_rate(plot):g}")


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
        bool, Option("--check", help="Exit 1 if the metrics are worse, stale, missing or corrupt.")
    ] = False,
    accept: Annotated[
        bool,
        Option("--accept-new-test-data", help="If the test data differ, let no metric fail."),
    ] = False,
) -> None:
    """Say whether the metrics of two revisions really differ."""
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--html {html}: name a file that ends in .html")
    from stages.report import command

    command.report(base, head, html, check, accept)


def seeds(
    count: Annotated[int, Argument(metavar="N", min=2, help="How many; 5 is a fair start.")],
) -> None:
    """Record how far N other seeds move the metrics, by retraining."""
    from stages.report.seeds import measure_spread

    measure_spread(count)


def tune(
    trials: Annotated[
        int | None, Option(metavar="N", help="How many in all.  [default: tune.trials]")
    ] = None,
    ranges: Annotated[
        list[str] | None,
        Option(
            "--range",
            metavar="KEY=RANGE",
            help="Search this and not tune.space, as LOW..HIGH, LOW..HIGH:log or choices A,B,C.",
        ),
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="Of validation.  [default: tune.metric]")
    ] = None,
    out: Out = None,
    plot: Annotated[Path, Option(metavar="PNG", help="Draw the history here.")] = Path("tune.png"),
    experiment: Annotated[bool, Option(help="Run the best as a DVC experiment.")] = True,
) -> None:
    """Search parameters on validation data, and list the trials as CSV."""
    from stages.tuning.command import tune as search

    search({"trials": trials, "metric": metric}, ranges or [], out, plot, experiment)


def _task_command(task: str, command: Command) -> Callable[..., None]:
    def call(inputs: Inputs, out: Out = None, plot: Plot = None, **flags: Any) -> None:
        _spare_inputs(out, inputs)
        command.run(inputs, out, plot, parse_flags(command.flags, flags, command.run.__name__))

    call.__doc__ = command.run.__doc__
    return with_flags(call, {task: command.flags})


def _to_hdf5(source: Path, destination: Path, flags: dict[str, Any]) -> str:
    """Let the task that recognises the source convert it, and return what it wrote, in words."""
    converters = [it.convert for it in descriptions().values() if it.convert]
    if not converters:
        raise UserError("no task of this project writes HDF5; run stagewise itself, elsewhere")
    chosen = max(converters, key=lambda it: 2 * it.recognises(source) if it.recognises else 1)
    return chosen.write(source, destination, parse_flags(chosen.flags, flags, chosen.what))


def _spare_inputs(output: Path | None, inputs: Sequence[Path]) -> None:
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
        # An earlier table of results may lie in the folder. A task that reads CSV looks closer.
        inside = output and output.resolve().is_relative_to(path.resolve())
        spare([output if output and inside and output.suffix != ".csv" else path], output)


def dispatch(arguments: Sequence[str]) -> None:
    """Run the command that the arguments name, among ours and those of the tasks that are here."""
    tasks = descriptions()
    converting = {name: it.convert.flags for name, it in tasks.items() if it.convert}
    predicting = {name: it.predict for name, it in tasks.items() if it.predict is not ReleasedFlags}
    commands: dict[str, Callable[..., None]] = {
        "init": init,
        "convert": with_flags(convert, converting),
        **{it.run.__name__: _task_command(n, it) for n in tasks for it in tasks[n].commands},
        "predict": with_flags(predict, {**predicting, "": ReleasedFlags}),
        "lr-find": lr_find,
        "report": report,
        "seeds": seeds,
        "tune": tune,
    }
    if IS_A_COPY and arguments and arguments[0] not in commands and arguments[0][:1] != "-":
        raise UserError(
            f"this project has no command {arguments[0]}, only {', '.join(commands)}; for that "
            "of another task, run stagewise itself, elsewhere"
        )
    app = Typer(
        help="Training pipelines that redo only what changed. Stages run with `dvc repro`.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    presets = " ".join(f"The preset {it} is for {n}." for n in tasks for it in tasks[n].presets)
    for name, command in commands.items():
        epilog = None if name in IN_THIS_FOLDER else OTHER_CODE
        epilog = f"The tasks are {', '.join(tasks)}. {presets}" if command is init else epilog
        app.command(name, epilog=epilog)(command)
    try:
        app(list(arguments), prog_name="stagewise")
    except SystemExit as ended:
        if isinstance(ended.__context__, BrokenPipeError):  # which typer turns into status 1
            raise ended.__context__ from None
        if ended.code:
            raise


def hand_over(arguments: list[str]) -> None:
    """Run the command with the code of `--project`, or of the project in this folder if any."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--project", type=Path, nargs="?", const=False)
    project = None
    if any(it.startswith("--project") for it in arguments) and arguments[0] not in IN_THIS_FOLDER:
        given, arguments = parser.parse_known_args(arguments)
        project = given.project
    root = project or Path()
    is_project = (root / "stages/cli.py").is_file() and (root / "dvc.yaml").is_file()
    if project is not None and not (project and is_project):
        named = f"--project {project}:" if project else "--project:"
        raise UserError(f"{named} give the root of a project, which has stages/ and dvc.yaml")
    if is_project and arguments[:1] != ["init"] and not (root / "stages/cli.py").samefile(__file__):
        paths = os.pathsep.join(filter(None, [str(root.resolve()), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-P", "-c", START, *arguments]
        os.execve(sys.executable, command, {**os.environ, "PYTHONPATH": paths})
    dispatch(arguments)


def main() -> None:
    run(lambda: hand_over(sys.argv[1:]))
