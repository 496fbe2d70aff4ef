"""Reading a piece of a large file, with no handle to share and no mapped pages to hold."""

import os
from pathlib import Path

from stages.console import UserError


def read_at(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb", buffering=0) as stream:
        data = os.pread(stream.fileno(), size, offset)
    if len(data) < size:
        raise UserError(f"{path}: is cut off; `dvc checkout --force` restores it")
    return data
