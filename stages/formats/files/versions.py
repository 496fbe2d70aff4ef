"""Every file that stagewise stores says what it is, and in which version of its format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.console import UserError, explaining
from stages.formats.files.atomic import write_text


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    @property
    def stamp(self) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version}

    def matches(self, header: Mapping[str, Any]) -> bool:
        return str(header.get("format")) == self.name

    def require(self, header: Mapping[str, Any], path: Path) -> None:
        if not self.matches(header) or "format_version" not in header:
            raise UserError(f"{path}: not a {self.name} file")
        if header["format_version"] > self.version:
            raise UserError(
                f"{path}: has version {header['format_version']} of the {self.name} format, and "
                f"this stagewise reads up to {self.version}; upgrade stagewise"
            )

    def read_json(self, path: Path) -> dict[str, Any]:
        with explaining(path, "is damaged; restore it from git or DVC", ValueError, TypeError):
            contents = dict(json.loads(path.read_bytes()))
        self.require(contents, path)
        return contents

    def write_json(self, path: Path, contents: Mapping[str, Any], indent: int | None = 1) -> None:
        write_text(path, json.dumps({**self.stamp, **contents}, indent=indent, default=str) + "\n")
