"""Asking git."""

import os
import shlex
import subprocess
from pathlib import Path

from stages.console import UserError


class GitError(UserError):
    pass


def git_bytes(folder: Path, *arguments: str | Path) -> bytes:
    command = ["git", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        cause = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise GitError(f"{folder}: `{shlex.join(command)}` failed: {cause}")
    return done.stdout


def git(folder: Path, *arguments: str | Path) -> str:
    return os.fsdecode(git_bytes(folder, *arguments)).removesuffix("\n")


def ask_git(folder: Path, *arguments: str | Path) -> str | None:
    """None if git says no."""
    try:
        return git(folder, *arguments)
    except GitError:
        return None


def has_identity(folder: Path) -> bool:
    return ask_git(folder, "var", "GIT_COMMITTER_IDENT") is not None
