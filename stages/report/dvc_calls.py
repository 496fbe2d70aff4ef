"""Running the DVC that is installed beside stagewise."""

import os
import subprocess
import sys
from pathlib import Path


def dvc(folder: Path, *arguments: str | Path, quiet: bool = False) -> bool:
    """Whether it succeeded. What it says goes to standard error."""
    # DVC runs its stages with whichever python is first on PATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    output = subprocess.DEVNULL if quiet else sys.stderr
    done = subprocess.run(
        [sys.executable, "-m", "dvc", *arguments],
        cwd=folder,
        env={**os.environ, "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
    )
    return not done.returncode
