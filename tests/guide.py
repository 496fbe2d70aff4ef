"""Following docs/adding-a-task.md."""

import re

from tests.projects import REPO, Project, stagewise

GUIDE = (REPO / "docs/adding-a-task.md").read_text()
FILES = dict(re.findall(r"^`(\S+)`\n\n```\w+\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL))
TASK = "stages/blank/task.py"


def blocks(language, start=""):
    return re.findall(rf"^```{language}\n({start}.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)


def follow_guide(root):
    stagewise("init", root, "--task", "blank")
    project, (dataset,) = Project(root), blocks("python", "class Signals")
    before = re.search(r"class Signals.*?\n(?=\n\nclass)", (root / TASK).read_text(), re.DOTALL)[0]
    project.edit(TASK, before, dataset)
    project.edit(TASK, "import torch\n", "import numpy as np\nimport torch\n")
    (root / "stages/blank/simulate.py").write_text(FILES["stages/blank/simulate.py"])
    for change in blocks("diff"):
        lines = [line[1:] for line in change.splitlines(keepends=True)]
        project.edit("dvc.yaml", lines[0], "".join(lines))


def add_the_guides_flag(project):
    (project.root / "stages/blank/project.py").write_text(FILES["stages/blank/project.py"])
    (method,) = blocks("python", "    def predict")
    project.edit(TASK, "    def build_model", f"{method}\n    def build_model")
