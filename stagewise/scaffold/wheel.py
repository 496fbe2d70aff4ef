"""Packing the running library into a wheel: offline, and to the same bytes from any install."""

import hashlib
import io
from base64 import urlsafe_b64encode
from importlib import metadata
from zipfile import ZipFile, ZipInfo

from packaging.requirements import Requirement

from stagewise import __version__
from stagewise.core.console import UserError
from stagewise.pipeline.pins import VENDOR, library_files

WHEEL = VENDOR / f"stagewise-{__version__}-py3-none-any.whl"
INFO = f"stagewise-{__version__}.dist-info"
LICENSE = "licenses/LICENSE"
TAGS = "Wheel-Version: 1.0\nGenerator: stagewise\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
ENTRY_POINTS = "[console_scripts]\nstagewise = stagewise.cli:main\n"


def build_wheel() -> bytes:
    """Pack the library without compression, which differs between machines. Git compresses it."""
    files, installed = library_files(), installed_stagewise()
    files[f"{INFO}/METADATA"] = _metadata(installed).encode()
    files[f"{INFO}/{LICENSE}"] = (installed.read_text(LICENSE) or "").encode()
    files[f"{INFO}/WHEEL"] = TAGS.encode()
    files[f"{INFO}/entry_points.txt"] = ENTRY_POINTS.encode()
    record = ""
    for name, data in files.items():
        digest = urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        record += f"{name},sha256={digest},{len(data)}\n"
    files[f"{INFO}/RECORD"] = f"{record}{INFO}/RECORD,,\n".encode()

    packed = io.BytesIO()
    with ZipFile(packed, "w") as archive:
        for name, data in files.items():
            entry = ZipInfo(name)  # dated 1980
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data)
    return packed.getvalue()


def installed_stagewise() -> metadata.Distribution:
    """Find what pip installed, and not the .egg-info that a build leaves in a working folder."""
    for distribution in metadata.distributions(name="stagewise"):
        if distribution.read_text("RECORD"):
            return distribution
    raise UserError("this needs stagewise installed: run `make setup` in its clone")


def _metadata(installed: metadata.Distribution) -> str:
    """Write what pip needs, in an order that does not depend on the tool that installed it."""
    fields = installed.metadata
    requirements = (str(Requirement(line)) for line in installed.requires or [])
    lines = [
        "Metadata-Version: 2.4",
        "Name: stagewise",
        f"Version: {__version__}",
        f"License-Expression: {fields['License-Expression']}",
        "License-File: LICENSE",
        f"Requires-Python: {fields['Requires-Python']}",
        *(f"Provides-Extra: {extra}" for extra in sorted(fields.get_all("Provides-Extra", []))),
        *(f"Requires-Dist: {requirement}" for requirement in sorted(requirements)),
    ]
    return "\n".join(lines) + "\n"
