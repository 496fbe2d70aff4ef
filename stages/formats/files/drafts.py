"""The hidden names that outputs have while they are written, and clearing away abandoned ones."""

import os
import re
import shutil
import socket
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

HOST = f"{zlib.crc32(socket.gethostname().encode()):08x}"
DRAFT = re.compile(r"\.(?P<name>.+)\.((?P<host>[0-9a-f]{8})-)?(?P<pid>\d{1,7})(-[a-z]+)?\.partial")


def draft_of(target: Path, suffix: str = "") -> Path:
    """Name a draft beside the target, as a rename is atomic only within one file system."""
    return target.with_name(f".{target.name}.{HOST}-{os.getpid()}{suffix}.partial")


def holder(path: Path) -> Path | None:
    """Return the output whose draft `path` is, or lies in."""
    for place in (*reversed(path.parents), path):
        if found := DRAFT.fullmatch(place.name):
            return place.with_name(found["name"])
    return None


def clear_abandoned(target: Path) -> None:
    """Remove the drafts that killed processes left beside the target.

    Another host's processes cannot be seen, so its drafts go only if they are of the same target.
    """
    for draft in _drafts_in(target.parent):
        is_ours = draft["host"] == HOST or draft["name"] == target.name
        if is_ours and not _is_running(int(draft["pid"])):
            remove(target.with_name(draft[0]))
    for suffix in ("", "-old", "-parts"):  # in a container, each run may have the same process id
        remove(draft_of(target, suffix))


def remove(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        draft.unlink()


@cache  # or writing thousands of files would list their folder thousands of times
def _drafts_in(folder: Path) -> list[re.Match[str]]:
    return [found for it in folder.glob(".*.partial") if (found := DRAFT.fullmatch(it.name))]


def _is_running(pid: int) -> bool:
    import psutil  # which few runs need

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)
