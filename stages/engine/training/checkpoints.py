"""Resume state on disk: a locked folder per experiment, which DVC knows nothing of."""

import errno
import fcntl
import hashlib
import io
import json
import os
import pickle
import re
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from stages.console import UserError, note, warn
from stages.formats.files.atomic import atomic_file
from stages.formats.files.versions import Format
from stages.pipeline.dvc_yaml import PIPELINE, Stage, running_stage, stages_around

FORMAT = Format("stagewise.checkpoint", 1)
KEPT = 2  # so that a damaged one has one before it
LOCK_SECONDS = 30  # for a run that is just ending


def experiment_folder(checkpoints_path: str, settings: dict[str, Any]) -> Path:
    """Name a folder by a hash of `settings` and of the train stage's data and code."""
    project, name, stage = _train_stage()
    digest = hashlib.sha256(json.dumps([settings, name.partition("@")[2]], sort_keys=True).encode())
    for path in (file for dep in stage.deps for file in _files(project, dep)):
        with path.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    # Queued and temporary experiments run in a copy that DVC deletes; DVC_ROOT is the real project.
    root = Path(os.environ.get("DVC_ROOT", ""))
    return root / Path(os.path.expandvars(checkpoints_path)).expanduser() / digest.hexdigest()[:16]


def _train_stage() -> tuple[Path, str, Stage]:
    """Find the stage that DVC is running or, outside DVC, the first that trains."""
    project, stages = stages_around(Path.cwd())
    training = (n for n, it in stages.items() if n == "train" or "stages.train" in str(it.command))
    if not (name := running_stage() if running_stage() in stages else next(training, None)):
        raise UserError(f"{PIPELINE}: no stage runs stages.train, to take the deps from")
    return project, name, stages[name]


def _files(project: Path, dep: Path) -> list[Path]:
    if re.search(r"\$\{|^\w+:/", str(dep)):  # an unknown variable, or a URL
        warn(f"{PIPELINE}: {dep} cannot be read here; if it changes, delete the checkpoints")
        return []
    path = Path(os.path.relpath(project / dep))
    below = (file for file in path.rglob("[!.]*") if "__pycache__" not in file.parts)
    return sorted(filter(Path.is_file, below)) if path.is_dir() else [path]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def latest(self) -> dict[str, Any] | None:
        for path in reversed(self._files()):
            try:
                with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
                    if archive.testzip():
                        raise zipfile.BadZipFile
                state = torch.load(path, map_location="cpu", weights_only=True)
            except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError, EOFError):
                warn(f"{path}: is damaged; going back to what came before it")
                path.replace(path.with_suffix(".damaged"))
                continue
            FORMAT.require(state, path)
            return state
        return None

    def save(self, step: int, state: dict[str, Any]) -> None:
        path, packed = self.folder / f"step_{step:09}.ckpt", io.BytesIO()
        torch.save({**FORMAT.stamp, **state}, packed)  # on a file, it would hide why a write failed
        try:
            with atomic_file(path) as draft, draft.open("wb") as stream:
                stream.write(packed.getbuffer())
                stream.flush()
                os.fsync(stream.fileno())
        except OSError as error:
            raise _unwritable(path, error) from None
        for old in self._files()[:-KEPT]:
            old.unlink()

    def clear(self) -> None:
        for path in self.folder.glob("step_*"):
            path.unlink()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("step_*.ckpt"))


@contextmanager
def claimed(folder: Path) -> Iterator[Checkpoints]:
    """Lock the folder for this run alone, and remove it afterwards if nothing is left in it."""
    lock = folder / "lock"
    with _locked(lock):
        for draft in folder.glob(".*.partial"):  # of a run that was killed while saving
            draft.unlink()
        try:
            yield Checkpoints(folder)
        finally:
            with suppress(OSError):
                lock.unlink()
                folder.rmdir()


def _locked(path: Path) -> IO[str]:
    """Take a POSIX lock, which ends with its process, skips workers, and works over NFS."""
    deadline = None
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stream = path.open("a")
        except OSError as error:
            raise _unwritable(path.parent, error) from None
        try:
            fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(stream.fileno()).st_nlink:  # or its last holder has just removed it
                return stream
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                warn(f"{path.parent}: cannot be locked ({error.strerror}); start only one such run")
                return stream
        stream.close()
        if deadline is None:
            note(f"{path.parent}: waiting for another run of this experiment to end")
            deadline = time.monotonic() + LOCK_SECONDS
        if time.monotonic() > deadline:
            raise UserError(f"{path.parent}: the same experiment is already training there")
        time.sleep(0.2)


def _unwritable(path: Path, error: OSError) -> UserError:
    return UserError(
        f"{path}: cannot be written ({error.strerror}); earlier checkpoints are untouched. Make "
        "room and run again, or move them and set runtime.checkpoints_path"
    )
