"""The tags pipeline from tokenize on, with real dvc."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score, precision_recall_fscore_support
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.svm import LinearSVC

from stagewise.tasks.tags.corpus import text_hash
from stagewise.tasks.tags.inference import add_scores, choose_thresholds, empty_histogram
from stagewise.tasks.tags.tokens import Shards, Tokenized, write_shards
from tests.projects import refusal, row, stagewise, table

OWN_NETWORK = """
import torch
from stagewise.tasks.tags.task import Tags

class Linear(torch.nn.Module):
    def __init__(self, tokens, labels):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(tokens, labels))
        self.bias = torch.nn.Parameter(-torch.ones(labels))

    def forward(self, tokens, counts):
        return self.bias + (self.weights[tokens] * counts[..., None]).sum(dim=1)

class Mine(Tags):
    def build_model(self):
        return Linear(self.vocabulary.tokenizer.size, len(self.vocabulary.labels))

TASK = Mine
"""
STAGES = ["simulate", "convert", "augment", "tokenize", "train", "evaluate"]


def documents(project, split):
    lines = (project.root / f"data/documents/{split}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def predictions(project, *arguments):
    done = stagewise("predict", "models/model.pt", *arguments, cwd=project.root)
    return list(map(json.loads, done.stdout.splitlines()))


def test_the_synthetic_corpus_is_learned(tagged):
    metrics = tagged.json("metrics/eval.json")
    assert metrics["micro"]["f1"] > 0.8 > 0.6 > metrics["baseline"]["micro_f1"]


def test_the_metrics_are_scikit_learns_of_what_predict_says(tagged):
    test, rows = (
        documents(tagged, "test"),
        table((tagged.root / "metrics/plots/labels.csv").read_text()),
    )
    said = predictions(tagged, "data/documents/test.jsonl")
    assert [it["id"] for it in said] == [it["id"] for it in test]
    assert all(it["scores"] == sorted(it["scores"], reverse=True) for it in said)
    binarizer = MultiLabelBinarizer(classes=[row["label"] for row in rows])
    true = binarizer.fit_transform(it["labels"] for it in test)
    predicted, metrics = (
        binarizer.transform(it["tags"] for it in said),
        tagged.json("metrics/eval.json"),
    )
    names = ["precision", "recall", "f1", "support"]
    for average in ("micro", "macro", "weighted", "samples"):
        *values, _ = precision_recall_fscore_support(
            true, predicted, average=average, zero_division=0
        )
        expected = dict(zip(names, [*values, true.sum()], strict=True))
        assert metrics[average] == pytest.approx(expected, abs=1e-5)
    per_label = precision_recall_fscore_support(true, predicted, zero_division=0)
    shown = [[float(row[name]) for row in rows] for name in names]
    assert np.allclose(shown, per_label, atol=1e-5)

    common = Counter(label for it in documents(tagged, "train") for label in it["labels"])
    always = [label for label, _ in common.most_common(metrics["baseline"]["labels"])]
    baseline = f1_score(true, binarizer.transform(len(test) * [always]), average="micro")
    assert metrics["baseline"]["micro_f1"] == pytest.approx(baseline, abs=1e-5)

    unit = table((tagged.root / "metrics/units.csv").read_text())[0]
    others = [text_hash(it["text"]) % 20 != int(unit["unit"][-2:]) for it in test]
    without = f1_score(true[others], predicted[others], average="macro", zero_division=0)
    assert float(unit["macro_f1_without"]) == pytest.approx(without)


def test_a_network_of_ones_own_is_trained_scored_and_asked(tags):
    (tags.root / "stages/tags/task.py").write_text(OWN_NETWORK)
    tags.configure(evaluate={"rival": False})
    tags.run_here("train")
    tags.run_here("evaluate")
    metrics = tags.json("metrics/eval.json")
    assert metrics["micro"]["f1"] > metrics["baseline"]["micro_f1"]
    assert set(torch.load(tags.root / "models/model.pt")["weights"]) == {"weights", "bias"}
    said = predictions(tags, "data/documents/test.jsonl")
    hits = sum(
        len({*result["tags"]} & {*document["labels"]})
        for result, document in zip(said, documents(tags, "test"), strict=True)
    )
    assert hits / metrics["micro"]["support"] == pytest.approx(metrics["micro"]["recall"], abs=1e-5)


def test_the_rival_is_scikit_learns_svm_with_the_choices_that_it_states(tagged):
    rival = tagged.json("metrics/eval.json")["rival"]
    (chosen,), (train, test) = rival["chosen"], (documents(tagged, it) for it in ("train", "test"))
    terms = TfidfVectorizer(
        ngram_range=(1, 2), min_df=2, sublinear_tf=True, token_pattern=r"\w+|\S"
    )
    if "characters" in chosen["terms"]:
        options = {"analyzer": "char_wb", "ngram_range": (2, 5), "min_df": 2, "sublinear_tf": True}
        terms = make_union(terms, TfidfVectorizer(**options))
    svm, labels = (
        make_pipeline(terms, OneVsRestClassifier(LinearSVC(C=chosen["C"]))),
        MultiLabelBinarizer(),
    )
    svm.fit([it["text"] for it in train], labels.fit_transform(it["labels"] for it in train))
    said = svm.decision_function([it["text"] for it in test]) >= chosen["threshold"]
    true = labels.transform(it["labels"] for it in test)
    for average in ("micro", "macro"):
        assert rival[average]["f1"] == pytest.approx(
            f1_score(true, said, average=average), abs=0.005
        )
    assert "its rival on micro.f1" in tagged.first_run.stderr


def test_on_a_large_corpus_the_rival_states_its_sample(tags, monkeypatch):
    monkeypatch.setattr("stagewise.tasks.tags.rival.MOST_DOCUMENTS", 300)
    monkeypatch.setattr("stagewise.tasks.tags.rival.MOST_LABELS", 5)
    shutil.rmtree(tags.root / ".dvc/tmp/rivals")
    sample = f"300 of {len(documents(tags, 'train'))} documents, 5 of 12 labels"
    assert sample in tags.run_here("evaluate").stderr
    assert 0 < tags.json("metrics/eval.json")["rival"]["macro"]["f1"] <= 5 / 12


def test_predict_reads_the_users_fields_and_explains_mistakes(tagged, tmp_path):
    word = tagged.json("data/tokens/manifest.json")["vocabulary"]["labels"][3]
    (tmp_path / "new.csv").write_text(f"pmid,abstractText\n1,{word} {word}\n2,\n3,unknown\n")
    options = {"cwd": tagged.root}
    assert "has no title" in refusal("predict", "models/model.pt", tmp_path / "new.csv", **options)
    pd.read_csv(tmp_path / "new.csv").assign(title="").to_csv(tmp_path / "new.csv", index=False)
    said = predictions(tagged, tmp_path / "new.csv", "--threshold", "0")
    assert [len(it["tags"]) for it in said] == [12, 0, 12]
    assert said[0]["tags"][0] == word
    (tmp_path / "other.json").write_text('[{"body": "a"}]')
    assert "line 1: has none of" in refusal(
        "predict", "models/model.pt", tmp_path / "other.json", **options
    )
    assert "--zoom does not apply" in refusal(
        "predict", "models/model.pt", "data", "--zoom=2", **options
    )


@pytest.mark.slow
def test_preparation_gives_the_same_bytes_on_one_core_and_labels_come_from_train(tagged, tags):
    for name in STAGES[:4]:
        command = "taskset", "--cpu-list", "0", sys.executable, "-m", f"stages.tags.{name}"
        subprocess.run(command, cwd=tags.root, check=True)
    assert tags.stale() == set()
    counts = Counter(label for it in documents(tags, "train") for label in it["labels"])
    for settings in (
        {"max_labels": 5},
        {"max_labels": None, "min_label_count": counts.most_common()[4][1]},
    ):
        tags.configure(tokenize=settings)
        tags.run_here("tags.tokenize")
        manifest = tags.json("data/tokens/manifest.json")
        assert manifest["vocabulary"]["labels"] == [label for label, _ in counts.most_common(5)]
        assert manifest["test"] != tagged.json("data/tokens/manifest.json")["test"]


@pytest.mark.slow
def test_each_label_can_have_its_threshold_and_the_report_judges_macro_f1(tags):
    tags.configure(model={"thresholds": "per_label"}, train={"max_steps": 8})
    tags.dvc("repro")
    rows = table((tags.root / "metrics/plots/labels.csv").read_text())
    assert len({row["threshold"] for row in rows}) > 1
    report = stagewise("report", cwd=tags.root).stdout
    assert row(report, "macro.f1")[-1] == "**worse**"


def test_thresholds_are_the_best_that_a_search_of_all_scores_finds():
    rng = np.random.default_rng(0)
    true = rng.random((400, 3)) < [0.5, 0.2, 0.01]
    scores = np.clip(rng.normal(true * [0.6, 0.2, 0.5] + 0.1, 0.2), 0, 1)
    counts = empty_histogram(3)
    for part in np.array_split(np.arange(400), 7):
        add_scores(counts, torch.tensor(scores[part]), torch.tensor(true[part]))
    one, own = choose_thresholds(counts, per_label=True)

    def f1(threshold, labels):
        return f1_score(true[:, labels].ravel(), scores[:, labels].ravel() >= threshold)

    for chosen, labels in ((one, [0, 1, 2]), (own[0], [0]), (own[1], [1])):
        assert f1(chosen, labels) == max(f1(step / 100, labels) for step in range(5, 100))
    assert own[2] == one
    assert choose_thresholds(counts, per_label=False)[1] == 3 * [one]


def test_shards_give_back_any_document(tmp_path, monkeypatch):
    monkeypatch.setattr("stagewise.tasks.tags.tokens.PER_SHARD", 3)
    written = [Tokenized(np.arange(n) + 70_000, list(range(n % 3)), n) for n in range(6)]
    assert write_shards(tmp_path, "a", (it.packed("<u4") for it in written)) == 6
    for place in (5, 0, 3, 2):
        read = Shards(tmp_path, "a", 6, "<u4")[place]
        assert all(map(np.array_equal, read, written[place]))
