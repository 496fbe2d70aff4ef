"""Tables, tags and masks on public data, against their rivals. Prints the documented figures."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.projects import Project, stagewise

pytestmark = pytest.mark.acceptance
TARGETS = {"telco": "Churn", "adult": "income", "housing": "median_house_value"}
BUNDLED = ("breast_cancer", "digits", "diabetes")


def reproduced(root, task, data, settings, *flags):
    """Give a new project's metrics."""
    stagewise(
        "init", root, "--task", task, "--data", data, *flags, *(f"--set={it}" for it in settings)
    )
    project = Project(root)
    project.dvc("repro")
    return project.json("metrics/eval.json")


def save_bundled(name, path):
    """Save one of scikit-learn's tables, and give it."""
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    frame.to_csv(path, index=False)
    return frame


def test_the_table_model_is_no_worse_than_its_rival(outside, tmp_path):
    tables = {name: (outside / f"tables/{name}.csv.gz", it) for name, it in TARGETS.items()}
    for name in BUNDLED:
        save_bundled(name, path := tmp_path / f"{name}.csv")
        tables[name] = path, "target"
    ratios = []
    for name, (path, target) in tables.items():
        settings = [(f"convert.target={target}", f"convert.seed={seed}") for seed in range(3)]
        runs = [
            reproduced(tmp_path / f"{name}{n}", "table", path, it) for n, it in enumerate(settings)
        ]
        loss = "rmse" if "rmse" in runs[0] else "log_loss"
        ours, theirs = np.array([(it[loss], it["rival"][loss]) for it in runs]).T
        ratios.append(ours.mean() / theirs.mean())
        print(f"\n{name}: {loss} {ours.mean():.5g} against {theirs.mean():.5g}, {ratios[-1]:.3f}")
        for it, ratio in zip(runs, ours / theirs, strict=True):
            print(f"  {ratio:.3f} of {it['rival']['chosen'][0]['method']}")
    assert np.mean(ratios) <= 1
    assert max(ratios) <= 1.04


@pytest.mark.parametrize("name", BUNDLED)
def test_the_table_model_keeps_up_with_models_fitted_outside_stagewise(tmp_path, name):
    frame = save_bundled(name, path := tmp_path / "table.csv")
    metric, linear, trees = "accuracy", LogisticRegression(), HistGradientBoostingClassifier()
    if name == "diabetes":
        metric, linear, trees = "r2", RidgeCV(), HistGradientBoostingRegressor()
    scores = []
    for seed in range(5):
        settings = f"convert.seed={seed}", "evaluate.rival=false"
        ours = reproduced(root := tmp_path / str(seed), "table", path, settings)[metric]
        splits = pd.read_csv(root / "data/rows/splits.csv").split
        train, test = (
            (it.drop(columns="target"), it.target)
            for it in (frame[splits == "train"], frame[splits == "test"])
        )
        others = make_pipeline(StandardScaler(), linear), trees
        scores.append([ours, *(it.fit(*train).score(*test) for it in others)])
    ours, *theirs = np.mean(scores, axis=0)
    print(f"\n{name}: {metric} {ours:.4f}; linear and trees {np.round(theirs, 4)}")
    assert ours >= max(theirs) - 0.02


@pytest.fixture
def corpora(outside, tmp_path):
    (pubmed := tmp_path / "pubmed").mkdir()
    with gzip.open(outside / "mesh/cohen2006.jsonl.gz") as lines:
        for line in lines:
            split = {8: "valid", 9: "test"}.get(int(json.loads(line)["pmid"]) % 10, "train")
            with (pubmed / f"{split}.jsonl").open("ab") as stream:
                stream.write(line)
    return {
        "GoEmotions": (outside / "goemotions", []),
        "PubMed, 100 labels": (pubmed, ["tokenize.max_labels=100"]),
        "PubMed, 760 labels": (pubmed, ["tokenize.min_label_count=20"]),
    }


BEHIND = pytest.mark.xfail(raises=pytest.fail.Exception, reason="as docs/performance.md says")


# `least` keeps a weak rival from lowering the bar. It is the micro F1 of an SVM that was fitted
# outside stagewise or, for 760 labels, a little less than the tagger's own.
@pytest.mark.parametrize(
    ("name", "flags", "least", "lead"),
    [
        ("GoEmotions", [], 0.576, -0.003),
        ("PubMed, 100 labels", [], 0.764, -0.003),
        pytest.param("PubMed, 760 labels", [], 0.688, -0.003, marks=BEHIND),
        ("GoEmotions", ["--preset=encoder"], 0.576, 0.01),
    ],
)
def test_the_tagger_keeps_up_with_the_svm(corpora, tmp_path, name, flags, least, lead):
    metrics = reproduced(tmp_path / "project", "tags", *corpora[name], *flags)
    print(f"\n{name} {flags}: {metrics}")
    ours, theirs = (it["kept_labels"]["micro"]["f1"] for it in (metrics, metrics["rival"]))
    assert ours >= least + lead
    if ours < theirs + lead:
        pytest.fail(f"the tagger has {ours}, and its rival {theirs}")


# A seed moves the bag's accuracy by about as much as it has to spare, so it gets three.
@pytest.mark.parametrize(
    ("flags", "seeds", "least"), [([], 3, 0.915), (["--preset=encoder"], 1, 0.93)]
)
def test_messages_get_their_one_intent(outside, tmp_path, flags, seeds, least):
    scores = []
    for seed in range(seeds):
        settings = "convert.labels=category", f"seed={seed}"
        metrics = reproduced(tmp_path / str(seed), "tags", outside / "banking77", settings, *flags)
        print(f"\nBanking77 {flags}: {metrics}")
        scores.append((metrics["accuracy"], metrics["rival"]["accuracy"]))
    ours, theirs = np.mean(scores, axis=0)
    assert ours >= max(least, theirs)


def masks_run(root, folder, settings):
    found = reproduced(root, "masks", folder, settings)
    figures = ", ".join(f"{it} {found[it]:.3f}" for it in ("dice", "mean_iou"))
    print(f"\n{root.name}: {figures}; the rival: {found.get('rival')}")
    return found


def test_masks_of_membranes_beat_the_rival_with_no_settings(outside, tmp_path):
    found = masks_run(tmp_path / "membrane", outside / "masks/membrane", ())
    assert found["dice"] >= max(0.8, found["rival"]["dice"])


def test_masks_of_blowholes_beat_the_rival_and_gain_from_balancing(outside, tmp_path):
    folder = outside / "masks/blowholes"
    found = masks_run(tmp_path / "balanced", folder, ())
    assert found["dice"] >= max(0.6, found["rival"]["dice"])
    plain = "patchify.empty_ratio=null", "evaluate.rival=false"
    assert masks_run(tmp_path / "unbalanced", folder, plain)["dice"] < found["dice"]


def test_masks_of_streets_have_every_class(outside, tmp_path):
    found = masks_run(tmp_path / "camvid", outside / "masks/camvid", ["convert.ignore=11"])
    assert found["mean_iou"] >= max(0.5, found["rival"]["mean_iou"])
    assert [scores["recall"] > 0.1 for scores in found["class"].values()] == 11 * [True]


def test_masks_of_mri_volumes_need_no_settings(outside, tmp_path):
    found = masks_run(tmp_path / "hippocampus", outside / "masks/hippocampus", ())
    assert found["dice"] >= max(0.885, found["rival"]["dice"])


def test_masks_of_nuclei_need_no_settings_and_no_merging(outside, tmp_path):
    shutil.unpack_archive(outside / "masks/nuclei.zip", tmp_path / "unpacked")
    found = masks_run(tmp_path / "nuclei", tmp_path / "unpacked", ())
    assert found["dice"] >= max(0.89, found["rival"]["dice"])
