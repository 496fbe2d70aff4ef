"""Following docs/adding-a-task.md."""

import re

from tests.projects import REPO, stagewise

GUIDE = (REPO / "docs/adding-a-task.md").read_text()
FILES = dict(re.findall(r"^`(\S+)`\n\n```\w+\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL))


def follow_guide(root):
    stagewise("init", root, "--task", "table")
    (root / "stages/ring").mkdir()
    for name, text in FILES.items():
        (root / name).write_text(text)
