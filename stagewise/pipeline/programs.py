"""Calling git, and the DVC that is installed beside stagewise."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from subprocess import DEVNULL

from stagewise.core.console import NO_ROOM, UserError
from stagewise.core.files import WriteError


class GitError(UserError):
    pass


def git_bytes(folder: Path, *arguments: str | Path) -> bytes:
    command = ["git", *map(str, arguments)]
    # With Python's signals, a file that grows too large is an error with a cause.
    done = subprocess.run(
        command, cwd=folder, capture_output=True, stdin=DEVNULL, restore_signals=False
    )
    if done.returncode:
        cause = (done.stderr or done.stdout).decode(errors="replace").strip()
        for full in (*map(os.strerror, NO_ROOM), "Out of diskspace"):
            if full in cause:
                raise WriteError(folder, full)
        raise GitError(f"{folder}: `{shlex.join(command)}` failed: {cause}")
    return done.stdout


def git(folder: Path, *arguments: str | Path) -> str:
    return os.fsdecode(git_bytes(folder, *arguments)).removesuffix("\n")


def ask_git(folder: Path, *arguments: str | Path) -> str | None:
    """Return git's answer, or None if it fails."""
    try:
        return git(folder, *arguments)
    except GitError:
        return None


def has_identity(folder: Path) -> bool:
    return ask_git(folder, "var", "GIT_COMMITTER_IDENT") is not None


def dvc(
    folder: Path, *arguments: str | Path, quiet: bool = False, python: str = sys.executable
) -> bool:
    """Run DVC, and tell whether it succeeded. What it says goes to standard error."""
    # DVC runs its stages with whichever python is first on PATH.
    path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", "")])
    output = DEVNULL if quiet else sys.stderr
    command, env = [python, "-m", "dvc", *arguments], {**os.environ, "PATH": path}
    done = subprocess.run(command, cwd=folder, env=env, stdin=DEVNULL, stdout=output, stderr=output)
    return not done.returncode
