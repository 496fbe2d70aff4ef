"""Small projects with every kind of model, made without git or DVC."""

import json
import shutil
from functools import cache

import pandas as pd
import pytest

from benchmarks.measuring import PREPARATION, plain_project
from stagewise.scaffold.params_file import all_sections, parse_assignments
from tests.projects import HEATMAP, SMALL, Project
from tests.tags.tiny_bert import save_tiny_bert

# By model: its task and its settings.
MODELS = {
    "field": ("xpoint", {}),
    "heatmap": ("xpoint", HEATMAP),
    "mask": ("xpoint", HEATMAP | {"model.target": "mask"}),
    "bag": ("tags", {}),
    "encoder": ("tags", {}),
    "both": ("tags", {"model.one_label": True}),
    "particles": ("particles", {}),
    "classes": ("table", {}),
    "numbers": ("table", {"convert.target": "age"}),
    "pictures": ("masks", {}),
    "mlp": ("table", {"model.network": "mlp"}),
}
PREDICT = {
    "xpoint": ["data/simulated/run_000", "--out", "predicted.csv"],
    "tags": ["data/documents/test.jsonl", "--out", "predicted.jsonl"],
    "particles": ["data/simulated/valid.npz", "--out", "predicted.h5"],
    "table": ["data/simulated.csv", "--out", "predicted.csv"],
    "masks": ["data/simulated/images", "--out", "predicted"],
}
SHORTER = {
    "xpoint": {"simulate.runs": 5, "simulate.sheets": 0, "patchify.max_patches": 80},
    "particles": {"simulate.train": 3, "simulate.test": 2, "simulate.steps": 16},
}


class Case(Project):
    @property
    def predict(self):
        return ["predict", "models/model.pt", *PREDICT[self.task]]

    def figures(self):
        """All that training and the test came to, but for times and hashes."""
        names = "train.json", "eval.json"
        flat = pd.json_normalize([{name: self.json(f"metrics/{name}") for name in names}])
        kept = flat.select_dtypes("number").filter(regex=r"^(?!.*(second|memory))")
        losses = pd.read_csv(self.root / "metrics/steps.csv").loss
        return json.loads(kept.iloc[0].to_json()) | {f"loss {n}": it for n, it in losses.items()}


@pytest.fixture(scope="session")
def _prepared(tmp_path_factory):
    @cache
    def prepare(task):
        settings = parse_assignments(SMALL[task], all_sections(task)) | SHORTER.get(task, {})
        settings |= {"train.max_steps": 8, "runtime.accelerator": "cpu", "runtime.workers": 0}
        case = Case(plain_project(tmp_path_factory.mktemp(task) / "project", task, settings))
        for name in PREPARATION[task]:
            case.run_here(f"{task}.{name}")
        case.task = task
        return case

    return prepare


@pytest.fixture(params=MODELS)
def model(request):
    return request.param


@pytest.fixture
def case(model, _prepared, tmp_path):
    task, settings = MODELS[model]
    case = _prepared(task).copy(tmp_path / "project")
    for key, value in settings.items():
        case.set(key, value)
    if model in ("encoder", "both"):
        pytest.importorskip("transformers")
        save_tiny_bert(case, tmp_path / "bert")
    if model == "both":
        case.set("tokenize.encoder_tokens", 16)
        case.run_here("tags.tokenize")
    if model == "numbers":
        shutil.rmtree(case.root / "data/rows")
        case.run_here("table.convert")
    return case
