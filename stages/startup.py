"""What comes before every stage and command. It changes no result, so no `deps` need list it."""

import atexit
import os
import sys
from pathlib import Path

# OpenMP's threads spin while they wait for each other, which on a busy machine slows training a
# hundredfold. Torch reads this once, when it is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def check_imports(folder: Path) -> None:
    """Compare the files that this process imported with the `deps` of the stage that it runs."""
    files = [getattr(it, "__dict__", {}).get("__file__") for it in list(sys.modules.values())]
    files += [name for name in sys.argv[:1] if name.endswith(".py")]  # a script is forgotten by now
    from stages.pipeline.coverage import check_deps  # only now, so that it is not among them

    check_deps(folder, [folder / name for name in files if isinstance(name, str)])


if "DVC_STAGE" in os.environ and os.environ.get("RANK", "0") == "0":
    atexit.register(check_imports, Path.cwd())
