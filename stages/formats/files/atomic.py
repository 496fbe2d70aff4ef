"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stages.console import UserError


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Give a path to write to, which becomes `path` if the block succeeds."""
    if path.is_dir():
        raise UserError(f"{path}: is a folder; name a file")
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        yield path
        return
    draft = _beside(path)
    try:
        try:
            draft.touch()
        except OSError as error:
            raise UserError(f"{path}: cannot be written ({error.strerror})") from None
        yield draft
        draft.replace(_target(path))
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Give a folder to fill, which replaces `path` and all in it if the block succeeds."""
    draft = _beside(path)
    draft.mkdir()
    try:
        yield draft
        if path.exists():
            shutil.rmtree(path.resolve())
        draft.replace(path.resolve())
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def _target(path: Path) -> Path:
    """Follow a link, unless it leads into DVC's cache, whose files must not change."""
    target = path.resolve()
    return path.parent.resolve() / path.name if target.match("files/md5/??/*") else target


def _beside(path: Path) -> Path:
    """Name a draft beside the target, as a rename is atomic only within one file system."""
    target = _target(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{target.name}.{os.getpid()}.partial")
