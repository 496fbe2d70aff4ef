"""Projects as the releases that copied their code wrote them, from this repository's history.

`python -m tests.scaffold.copies` writes the library's table of those releases' files.
"""

import csv
import functools
import io
import subprocess
import sys
import tarfile
from collections import defaultdict

import pytest

from stagewise.pipeline.sources import DIGITS, RELEASES, text_hash
from tests.projects import REPO, Project, call

COMMITS = {"0.2.0": "ed53455", "0.3.0": "48329f0", "0.5.0": "5992e8f", "0.5.0.post1": "12c2a2c"}
# Of 0.2.0 only models are known, and these are the files that they name.
SOURCES = [f"stages/xpoint/{name}.py" for name in ("features", "cues", "unet", "targets")]
TEMPLATE = "stages/scaffold/template/"
MERGED = "Makefile", "README.md", "pyproject.toml", "report.yml"


@functools.cache
def code_of(release):
    """The bytes of the release's files, by path."""
    command = "git", "archive", COMMITS[release], "stages", *["stagewise"] * (release >= "0.5")
    done = subprocess.run(command, cwd=REPO, capture_output=True)
    if done.returncode:
        pytest.skip(f"this clone's history lacks {release}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        return {
            entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()
        }


def copied_project(release, folder, task, *options):
    """Run the release's own `init`."""
    checkout = folder.parent / f".{release}"
    for name, data in code_of(release).items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_bytes(data)
    call(sys.executable, "-m", "stages", "init", folder, "--task", task, *options, cwd=checkout)
    return Project(folder)


def table_of_releases():
    rows = defaultdict(lambda: {release: set() for release in COMMITS})
    for release in COMMITS:
        for path, data in code_of(release).items():
            if path.startswith(TEMPLATE) and path.endswith(MERGED):
                path = path.removeprefix(TEMPLATE).partition("/")[2].replace("dot-", ".")
            if path in SOURCES or (release != "0.2.0" and "/scaffold/" not in path):
                rows[path][release].add(text_hash(data.decode())[:DIGITS])
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["path", *COMMITS])
    for path, hashes in sorted(rows.items()):
        writer.writerow([path, *(" ".join(sorted(digests)) for digests in hashes.values())])
    return text.getvalue()


if __name__ == "__main__":
    RELEASES.write_text(table_of_releases(), encoding="utf-8")
