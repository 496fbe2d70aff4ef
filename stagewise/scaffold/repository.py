"""Putting a project under git and DVC: in a repository of its own, or in the one around it."""

import os
import re
from collections.abc import Collection, Sequence
from configparser import ConfigParser, Error as ConfigError
from dataclasses import dataclass
from pathlib import Path

from stagewise.core.console import explaining
from stagewise.pipeline.programs import GitError, ask_git, git, has_identity

STAND_IN = "-c", "user.name=stagewise", "-c", "user.email=stagewise@localhost"
UNFIT_FOR_DVC = {
    ("core", "no_scm"): "and experiments and reports need git",
    ("hydra", "enabled"): "so that each experiment would overwrite params.yaml",
}


@dataclass(frozen=True)
class Place:
    """Where a project lies. Neither the folder nor the repository has to exist yet."""

    root: Path  # of the repository
    folder: Path  # the project, from there

    @property
    def project(self) -> Path:
        return self.root / self.folder

    @property
    def workflow(self) -> str:
        """The path from the project to its workflow, which GitHub looks for at the root alone."""
        name = "-".join(["report", *re.findall(r"\w+", self.folder.as_posix())])
        return "../" * len(self.folder.parts) + f".github/workflows/{name}.yml"

    @property
    def has_git(self) -> bool:
        return (self.root / ".git").exists()

    @property
    def dvc_root(self) -> Path | None:
        """The nearest folder of the repository, from the project up, with a usable DVC set-up."""
        for folder in (self.folder, *self.folder.parents):
            if (self.root / folder / ".dvc").is_dir():
                return None if unfit_dvc_settings(self.root / folder) else self.root / folder
        return None

    def path(self, name: str | Path) -> Path:
        """Locate a file of the project, also one above it while the folder does not exist yet."""
        return Path(os.path.normpath(self.project / name))

    def ignores(self, name: str) -> bool:
        return ask_git(self.project, "check-ignore", "--no-index", name) is not None

    def tracks(self, path: Path) -> bool:
        """Tell whether git has the file or folder, or a .dvc file that stands for it."""
        if not self.has_git or self.root not in path.parents:
            return False
        inside = path.relative_to(self.root)
        pointers = [f"{part}.dvc" for part in (inside, *inside.parents[:-1])]
        return bool(git(self.root, "--literal-pathspecs", "ls-files", "--", inside, *pointers))

    def is_committed(self, name: str) -> bool:
        """Tell whether a file of the project is as the last commit has it, or absent from both."""
        path = self.path(name)
        if not self.has_git:
            return not path.exists()
        status = "status", "--porcelain", "--ignored", "--untracked-files=all"
        return not git(self.root, "--literal-pathspecs", *status, "--", path)


def unfit_dvc_settings(folder: Path) -> list[str]:
    """Describe the settings in a folder's .dvc/config under which a project cannot work."""
    config, path = ConfigParser(strict=False, interpolation=None), folder / ".dvc" / "config"
    with explaining(path, "cannot be read", ConfigError, ValueError):
        config.read(path, encoding="utf-8")
        return [
            f".dvc/config sets {section}.{key}, {effect}"
            for (section, key), effect in UNFIT_FOR_DVC.items()
            if config.getboolean(section, key, fallback=False)
        ]


def place_of(folder: Path) -> Place:
    """Find the repository around the folder. One that ignores it could not track its metrics."""
    folder = folder.resolve()
    nearest = next(path for path in (folder, *folder.parents) if path.is_dir())
    root = ask_git(nearest, "rev-parse", "--show-toplevel")
    if not root or ask_git(nearest, "check-ignore", folder / "dvc.yaml"):
        return Place(folder, Path())
    return Place(Path(root), folder.relative_to(root))


def commit(place: Place, names: Collection[str], paragraphs: Sequence[str]) -> None:
    """Commit these files of the project. Whatever else is changed or staged stays so.

    If git refuses, as a hook may, they stay staged.
    """
    identity = () if has_identity(place.root) else STAND_IN
    message = "\n\n".join(paragraphs)
    paths = "--", *(f":(literal){name}" for name in names)
    try:
        git(place.project, "add", "--force", *paths)
        git(place.project, *identity, "commit", "--quiet", "--message", message, *paths)
    except GitError:
        raise
    except BaseException:  # a full disk or Ctrl-C, after which the files are taken back
        ask_git(place.project, "reset", "--quiet", *paths)
        raise
