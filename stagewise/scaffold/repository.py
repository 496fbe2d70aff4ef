"""Putting a new project under git: in a repository of its own, or in the one around it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stagewise.core.console import note
from stagewise.pipeline.programs import GitError, ask_git, git, has_identity

STAND_IN = "-c", "user.name=stagewise", "-c", "user.email=stagewise@localhost"


@dataclass(frozen=True)
class Place:
    root: Path  # of the repository
    folder: Path  # the project, from there

    @property
    def workflow(self) -> Path:
        """The path of the project's workflow, which GitHub looks for at the root alone."""
        name = "-".join(["report", *re.findall(r"\w+", self.folder.as_posix())])
        return self.root / ".github" / "workflows" / f"{name}.yml"


def place_of(folder: Path) -> Place:
    """Find the repository around the folder. One that ignores it could not track its metrics."""
    folder = folder.resolve()
    nearest = next(path for path in (folder, *folder.parents) if path.is_dir())
    root = ask_git(nearest, "rev-parse", "--show-toplevel")
    if not root or ask_git(nearest, "check-ignore", folder / "dvc.yaml"):
        return Place(folder, Path())
    return Place(Path(root), folder.relative_to(root))


def commit_project(place: Place, paragraphs: Sequence[str]) -> None:
    """Commit the project alone. Whatever else is changed or staged in the repository stays so."""
    root = place.root
    if not (root / ".git").exists():
        git(root, "init", "--quiet", "--initial-branch=main")
    own = "--", f":(literal){place.folder}", f":(literal){place.workflow.relative_to(root)}"
    known = has_identity(root)
    try:
        git(root, "add", "--all", *own)
        message = "\n\n".join(paragraphs)
        git(root, *(() if known else STAND_IN), "commit", "--quiet", "--message", message, *own)
    except GitError as error:
        note(f"the project is written, but you must commit it yourself. {error}")
    else:
        if place.folder != Path():
            note(f"committed to the repository at {root}, with {place.workflow.relative_to(root)}")
    if not known:
        note("git has no user.name and user.email yet; `dvc exp run` needs them")
