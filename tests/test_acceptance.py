"""The default pipeline at full size, in a fresh clone of HEAD. Prints the documented figures."""

import gzip
import json
import time

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.fields import f1_between, f1_on_real_noise
from tests.projects import HEATMAP, REPO, STAGES, Project, call, stages_run, stagewise, table

pytestmark = pytest.mark.acceptance
TAGGERS = {
    "100 labels": ["tokenize.max_labels=100"],
    "all labels": ["tokenize.min_label_count=20"],
    "MiniLM": [
        "tokenize.max_labels=100",
        "tokenize.encoder=sentence-transformers/all-MiniLM-L6-v2",
        "tokenize.max_tokens=96",
        "model.dropout=0.1",
        "model.backbone_lr=0.1",
        "train.batch_size=16",
        "train.max_epochs=1",
        "train.weight_decay=0.01",
    ],
}


def show(label, project):
    metrics, trained = project.json("metrics/eval.json"), project.json("metrics/train.json")
    print(f"\n{label}: {metrics}, {trained}")
    return metrics


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("default") / "clone")
    call("git", "clone", REPO, project.root)
    started = time.monotonic()
    # Where the model comes out as it was committed, evaluate would not run unforced.
    assert stages_run(project.dvc("repro", "--force")) == STAGES
    project.metrics = show(f"dvc repro took {time.monotonic() - started:.0f} s", project)
    return project


def test_the_network_is_exact_on_clean_frames_and_ahead_of_its_rival_on_noise(default):
    assert default.metrics["f1"] >= 0.995
    assert "the model is ahead of its rival" in stagewise("report", cwd=default.root).stdout.lower()
    assert default.metrics["pic"]["f1"] >= default.metrics["rival"]["pic"]["f1"] + 0.02
    assert default.metrics["noisy"]["f1"] >= default.metrics["noisy"]["finder_f1"] + 0.02
    assert len(table((default.root / "metrics/units.csv").read_text())) >= 10
    assert stages_run(default.dvc("repro")) == []


def test_the_lead_grows_with_the_noise(default):
    changes = "-S", "evaluate.noise=0.3", "-S", "evaluate.radius=2"
    assert stages_run(default.dvc("exp", "run", *changes)) == ["evaluate"]
    noisy = show("30% noise, within 2 cells", default)["noisy"]
    default.git("checkout", "params.yaml")
    assert noisy["f1"] >= noisy["finder_f1"] + 0.08


def test_the_default_model_carries_over_to_gkeyll(default, outside):
    frames = outside / "gkeyll/turbulence"
    predicted = stagewise("predict", "models/model.pt", frames, cwd=default.root).stdout
    f1 = f1_between(table(predicted), table(stagewise("find", frames).stdout), 256, radius=5)
    print(f"\nF1 against find on Gkeyll's turbulence: {f1:.4f}")
    assert f1 >= 0.95


@pytest.mark.parametrize("run", ["ppc1", "ppc4"])
def test_the_default_model_carries_over_to_real_particle_noise(default, outside, run):
    frames = outside / "pic/turbulence" / run
    found = table(stagewise("predict", "models/model.pt", frames, cwd=default.root).stdout)
    assert f1_on_real_noise(found, outside) >= 0.95


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_are_as_accurate(default, dtype):
    assert stages_run(default.dvc("exp", "run", "-S", f"amp.dtype={dtype}")) == STAGES[4:]
    expected = default.metrics["noisy"]["f1"]
    assert show(dtype, default)["noisy"]["f1"] == pytest.approx(expected, abs=0.01)
    default.set("amp.dtype", "float32")
    assert stages_run(default.dvc("repro")) == []


# native trains on two frames and tests on one, with 16 X-points.
@pytest.mark.parametrize(("folder", "least"), [("turbulence", 0.9), ("native", 0.8)])
def test_a_new_project_learns_from_gkeyll(outside, tmp_path, folder, least):
    project = Project(tmp_path / "project")
    stagewise("init", project.root, "--data", outside / "gkeyll" / folder)
    assert stages_run(project.dvc("repro")) == STAGES[1:]
    metrics = show(folder, project)
    assert metrics["f1"] >= 0.995
    assert metrics["noisy"]["f1"] >= least


def test_with_recorded_seeds_the_check_passes_luck_and_fails_a_short_training(tmp_path):
    project = Project(tmp_path / "reduced")
    settings = HEATMAP | {"train.max_steps": 500, "simulate.sheets": 0, "evaluate.main": "f1"}
    stagewise("init", project.root, *(f"--set={key}={it}" for key, it in settings.items()))
    project.dvc("repro")
    print("\n" + stagewise("seeds", "5", cwd=project.root).stdout)
    project.commit()

    def passes(setting):
        name = setting.replace("=", "-")
        project.dvc("exp", "run", "--temp", "--name", name, "-S", setting)
        done = stagewise("report", "--check", "--head", name, cwd=project.root, status=None)
        print(setting, *(line for line in done.stdout.splitlines() if "`f1`" in line), sep="\n  ")
        assert done.stdout.startswith(("### No clear change", "### Better", "### Worse"))
        return done.returncode == 0

    assert not passes(f"train.max_steps={project.json('metrics/train.json')['steps'] // 10}")
    assert sum(passes(f"seed={seed}") for seed in range(101, 111)) >= 9


def test_a_simulator_learns_sand(tmp_path):
    project = Project(tmp_path / "project")
    stagewise("init", project.root, "--task=particles")
    started = time.monotonic()
    project.dvc("repro")
    metrics = show(f"sand, in {time.monotonic() - started:.0f} s", project)
    assert metrics["rollout_mse"] <= metrics["baseline"]["rollout_mse"] / 3
    project.dvc("exp", "run", "-S", "amp.dtype=bfloat16")
    assert show("bfloat16", project)["rollout_mse"] <= metrics["baseline"]["rollout_mse"] / 3


@pytest.mark.parametrize(
    ("name", "least"), [("100 labels", 0.76), ("all labels", 0.6), ("MiniLM", 0.6)]
)
def test_a_tagger_learns_mesh_headings(outside, tmp_path, name, least):
    with gzip.open(outside / "mesh/cohen2006.jsonl.gz") as lines:
        (tmp_path / "cohen").mkdir()
        for line in lines:
            split = {8: "valid", 9: "test"}.get(int(json.loads(line)["pmid"]) % 10, "train")
            with (tmp_path / f"cohen/{split}.jsonl").open("ab") as stream:
                stream.write(line)
    project, started = Project(tmp_path / "project"), time.monotonic()
    settings = (f"--set={setting}" for setting in TAGGERS[name])
    stagewise("init", project.root, "--task=tags", "--data", tmp_path / "cohen", *settings)
    project.dvc("repro")
    assert show(f"{name}, in {time.monotonic() - started:.0f} s", project)["micro"]["f1"] >= least


@pytest.mark.parametrize("name", ["breast_cancer", "digits", "diabetes"])
def test_the_table_model_keeps_up_with_scikit_learn(tmp_path, name):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    frame.to_csv(tmp_path / "table.csv", index=False)
    metric, linear, trees = (
        "accuracy",
        LogisticRegression(max_iter=1000),
        HistGradientBoostingClassifier(),
    )
    if name == "diabetes":
        metric, linear, trees = "r2", RidgeCV(), HistGradientBoostingRegressor()
    scores, seconds = [], []
    for seed in range(5):
        project = Project(tmp_path / str(seed))
        options = "--task=table", f"--set=convert.seed={seed}"
        stagewise("init", project.root, "--data", tmp_path / "table.csv", *options)
        started = time.monotonic()
        project.dvc("repro")
        seconds.append(time.monotonic() - started)
        splits = pd.read_csv(project.root / "data/rows/splits.csv").split
        train, test = (
            (it.drop(columns="target"), it.target)
            for it in (frame[splits == "train"], frame[splits == "test"])
        )
        rivals = (
            it.fit(*train).score(*test) for it in (make_pipeline(StandardScaler(), linear), trees)
        )
        scores.append([project.json("metrics/eval.json")[metric], *rivals])
    ours, *theirs = np.mean(scores, axis=0)
    print(f"\n{name}: {ours:.4f}; linear and trees {np.round(theirs, 4)}; {max(seconds):.0f} s")
    assert ours >= max(theirs) - 0.02
