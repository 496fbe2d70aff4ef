"""Following docs/adding-a-task.md."""

import re

from tests.projects import REPO, stagewise

GUIDE = (REPO / "docs/adding-a-task.md").read_text()
BASICS, FLAGS = GUIDE.split("## Predicting, with flags of your own")
FILE = re.compile(r"^`(\S+)`\n\n```\w+\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILES = dict(FILE.findall(BASICS))


def follow_guide(root):
    stagewise("init", root, "--task", "table")
    (root / "stages/ring").mkdir()
    for name, text in FILES.items():
        (root / name).write_text(text)


def add_the_guides_flag(project):
    ((name, text),) = FILE.findall(FLAGS)
    (project.root / name).write_text(text)
    method = re.search(r"^    def predict.*?(?=^```)", FLAGS, re.MULTILINE | re.DOTALL)[0]
    project.edit("stages/ring/task.py", "    def evaluation", f"{method}\n    def evaluation")
