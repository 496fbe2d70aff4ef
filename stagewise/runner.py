"""How a stage or command starts and ends. Nothing here changes a result."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NoReturn

from stagewise.core import console, params
from stagewise.core.console import STDOUT, UNWINDING, UserError, as_message, tell_error
from stagewise.core.dvc_yaml import running_stage, stages_around
from stagewise.core.project import SET_ASIDE, STAGES, put_on_path


def run(main: Callable[[], object]) -> None:
    """Run a stage or command: a user's mistake exits 2, without a traceback."""
    for stop in UNWINDING:
        signal.signal(stop, _unwind)
    console.working_on(None)
    try:
        _naming_misplaced_keys(main)
        sys.stdout.flush()
    except BrokenPipeError:  # `stagewise find … | head`
        _drop_output()
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        if not (message := as_message(error)):
            raise
        if message.startswith(STDOUT):
            _drop_output()
        atexit.unregister(_check_imports)  # explaining a mistake may import what the stage does not
        tell_error(message)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        for stop in UNWINDING:
            signal.signal(stop, signal.SIG_DFL)  # nothing is left to unwind


def guard_stage() -> None:
    """Let a project's stages import from its src/, and guard the one that this process runs."""
    if package := getattr(sys.modules.get(STAGES.name), "__file__", None):
        put_on_path(Path(package).parents[1])
    _guard_process()


@cache
def _guard_process() -> None:
    """If this process is a stage, check its packages now, and its imports when it ends."""
    # While `python -m` imports a module's packages, the first argument is "-m".
    if "DVC_STAGE" in os.environ or sys.argv[:1] == ["-m"]:
        run(_check_packages)
    if "DVC_STAGE" in os.environ and os.environ.get("RANK", "0") == "0":
        atexit.register(_check_imports, Path.cwd())


def _check_packages() -> None:
    from stagewise.pipeline.fingerprints import require_fingerprint
    from stagewise.pipeline.pins import require_pinned_library

    module = sys.orig_argv[-len(sys.argv)]
    if not running_stage() and not module.startswith("stages."):
        return
    root, stages = stages_around(Path.cwd())
    by_hand = (stage for stage in stages.values() if module in str(stage.command).split())
    if stage := stages.get(running_stage()) if running_stage() else next(by_hand, None):
        require_pinned_library(root)
        require_fingerprint(root, stage)
        if edit := min((root / STAGES).rglob(f"*{SET_ASIDE}"), default=None):
            raise UserError(
                f"{edit.relative_to(root)}: was set aside for an upgrade, and nothing uses it; "
                "carry its edit over to the project's task or script, and then delete it"
            )


def _check_imports(folder: Path) -> None:
    from stagewise.pipeline.coverage import check_deps

    files = [getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]]
    files += [name for name in sys.argv[:1] if name.endswith(".py")]  # a script is forgotten by now
    check_deps(folder, [folder / name for name in files if isinstance(name, str)])


def _naming_misplaced_keys(main: Callable[[], object]) -> None:
    """Say where an unknown key belongs. That imports every stage, so only a mistake pays for it."""
    try:
        main()
    except params.UnknownKey as unknown:
        from stagewise.scaffold.params_file import refuse_if_misplaced

        refuse_if_misplaced(unknown.key, unknown.task)
        raise


def _drop_output() -> None:
    """Keep Python from trying standard output again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _unwind(number: int, _frame: FrameType | None) -> NoReturn:
    """Leave by an exception, so that half-written files are removed on the way."""
    sys.exit(128 + number)
