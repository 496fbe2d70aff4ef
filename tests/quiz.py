"""A real DVC project of another task, which needs no training: pupils answer questions."""

import shutil
from pathlib import Path

from ruamel.yaml import YAML

from tests.projects import REPO, Project, call

PARAMS = {
    "format_version": 2,
    "seed": 0,
    "convert": {"source": "questions.txt", "groups": 12, "rounding": 0.0},
    "train": {"skill": 0.7, "luck": 0.0, "note": "plain"},
    "evaluate": {"name": "accuracy"},
}
PIPELINE = """
stages:
  convert:
    cmd: python quiz_stages.py convert
    params: [convert]
    deps: [quiz_stages.py, '${convert.source}']
    outs: [data/groups.json]
  evaluate:
    cmd: python quiz_stages.py evaluate
    params: [seed, train, evaluate]
    deps: [quiz_stages.py, data/groups.json]
    metrics: [{metrics/eval.json: {cache: false}}, {metrics/schema.json: {cache: false}}]
    plots: [{metrics/units.csv: {cache: false}}]
"""


class Quiz(Project):
    @classmethod
    def create(cls, root):
        project = cls(root)
        call("git", "init", "--initial-branch=main", root)
        shutil.copytree(REPO / ".dvc", root / ".dvc", ignore=lambda *_: ["cache", "tmp"])
        shutil.copy(Path(__file__).with_name("quiz_stages.py"), root)
        (root / ".gitignore").write_text("/data/\n")
        (root / "questions.txt").write_text("200\n")
        (root / "dvc.yaml").write_text(PIPELINE)
        YAML().dump(PARAMS, root / "params.yaml")
        project.commit()
        project.git("tag", "unrun")
        project.dvc("repro")
        project.commit()
        return project

    def rerun(self, values):
        for key, value in values.items():
            self.set(key, value)
        self.dvc("repro")
