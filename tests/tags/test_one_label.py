"""Documents with one label each get exactly one, and the usual fields need no settings."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import accuracy_score, f1_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

import stagewise as library
from tests.projects import Project, stagewise, table

STAGES = "tags.convert", "tags.augment", "tags.tokenize", "train", "evaluate"
TOPICS = ["cards", "fees", "loans", "travel"]


def messages(count=900):
    """Texts without spaces. Each has a few signs of its topic, but fees may have those of cards."""
    rng, rows = np.random.default_rng(0), []
    for topic in rng.choice(4, count, p=[0.4, 0.3, 0.2, 0.1]):
        shown = 0 if topic == 1 and rng.random() < 0.2 else topic
        signs = [*rng.integers(40, 200, 9), *(10 * shown + rng.integers(10, size=3))]
        rows.append(("".join(chr(0x4E00 + sign) for sign in rng.permutation(signs)), TOPICS[topic]))
    return pd.DataFrame(rows, columns=["text", "label"])


def run_all(project, stages=STAGES):
    return "".join(project.run_here(stage).stderr for stage in stages)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_label")
    messages().to_csv(folder / "a.csv", index=False)
    project = Project(folder / "project")
    project.said = stagewise("init", project.root, "--task=tags", "--data", folder / "a.csv").stderr
    project.set("convert.test", 0.25)
    project.set("train.lr", 0.02)
    project.said += run_all(project)
    return project


def documents(project, split):
    frame = pd.read_json(project.root / f"data/documents/{split}.jsonl", lines=True)
    return frame.assign(label=frame.labels.str[0])


def answers(project, **options):
    model = library.load(project.root / "models/model.pt")
    return model.predict(documents(project, "test").text, **options)


def test_every_document_gets_one_label_and_the_metrics_are_scikit_learns(project):
    test, said, metrics = (
        documents(project, "test"),
        answers(project),
        project.json("metrics/eval.json"),
    )
    assert set(map(len, said.tags)) == {1}
    predicted = said.tags.str[0]
    assert project.json("metrics/schema.json")["main"] == "accuracy"
    assert metrics["accuracy"] == pytest.approx(accuracy_score(test.label, predicted), abs=1e-5)
    assert metrics["accuracy"] > 0.85
    macro = f1_score(test.label, predicted, average="macro")
    assert metrics["macro"]["f1"] == pytest.approx(macro, abs=1e-5)
    assert metrics["baseline"]["accuracy"] == pytest.approx(
        (test.label == "cards").mean(), abs=1e-5
    )
    assert said.scores.str[0].mean() == pytest.approx(metrics["accuracy"], abs=0.05)

    wrong = Counter(pair for pair in zip(test.label, predicted, strict=True) if len(set(pair)) > 1)
    rows = table((project.root / "metrics/plots/confusions.csv").read_text())
    assert {(row["true"], row["predicted"]): int(row["documents"]) for row in rows} == wrong
    assert "the most confused labels: 'fees' taken for 'cards'" in project.said
    assert (project.root / "metrics/plots/confusions.png").exists()


def test_the_rival_answers_with_one_label_too(project):
    train, test = documents(project, "train"), documents(project, "test")
    rival = project.json("metrics/eval.json")["rival"]
    (chosen,), options = rival["chosen"], {"min_df": 2, "sublinear_tf": True}
    terms = TfidfVectorizer(token_pattern=".", ngram_range=(1, 2), **options)
    if "characters" in chosen["terms"]:
        terms = make_union(
            terms, TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **options)
        )
    svm = make_pipeline(terms, LinearSVC(C=chosen["C"])).fit(train.text, train.label)
    assert rival["accuracy"] == pytest.approx(svm.score(test.text, test.label), abs=0.01)
    assert "its rival on accuracy" in project.said


def test_a_threshold_gives_the_runners_up(project):
    said = answers(project, threshold=0)
    assert said.tags.str[0].tolist() == answers(project).tags.str[0].tolist()
    assert said.scores.map(sum).tolist() == pytest.approx([1] * len(said), abs=1e-3)


def test_the_loss_is_the_log_loss_of_the_scores(project):
    test, said = documents(project, "test"), answers(project, threshold=0)
    rows = zip(test.label, said.tags, said.scores, strict=True)
    chances = [scores[tags.index(label)] for label, tags, scores in rows]
    expected = -np.log(np.maximum(chances, 5e-5)).mean()
    assert project.json("metrics/eval.json")["loss"] == pytest.approx(expected, abs=0.01)


def test_a_parameter_makes_it_many_labels_and_refits_the_rival(project, tmp_path):
    other = project.copy(tmp_path / "project")
    other.set("model.one_label", False)
    assert "its rival on micro.f1" in run_all(other, STAGES[-2:])
    metrics = other.json("metrics/eval.json")
    assert "accuracy" not in metrics
    assert "threshold" in metrics["rival"]["chosen"][0]


def test_a_parameter_makes_it_one_label(tags):
    tags.configure(model={"one_label": True}, train={"max_steps": 20}, evaluate={"rival": False})
    run_all(tags, STAGES[-2:])
    test, said = documents(tags, "test"), answers(tags)
    is_right = [tag in labels for (tag,), labels in zip(said.tags, test.labels, strict=True)]
    assert tags.json("metrics/eval.json")["accuracy"] == pytest.approx(np.mean(is_right), abs=1e-5)
    tags.set("model.thresholds", "per_label")
    assert "model.thresholds does nothing" in tags.run_here("train", status=2).stderr


@pytest.mark.parametrize(("with_two", "one_label"), [(2, True), (30, False)])
def test_a_few_slips_leave_it_one_label(stage, tmp_path, with_two, one_label):
    frame = messages(400)
    frame.loc[: with_two - 1, "label"] = "cards;fees"
    frame.to_csv(tmp_path / "a.csv", index=False)
    stage("convert", source="a.csv")
    stage("augment")
    stage("tokenize")
    manifest = json.loads((tmp_path / "data/tokens/manifest.json").read_text())
    assert manifest["vocabulary"]["one_label"] == one_label


def test_nothing_mentions_pmid_for_the_usual_fields(project):
    files = [
        project.root / name for name in ("params.yaml", "README.md", "data/documents/fields.json")
    ]
    assert "pmid" not in project.said + "".join(path.read_text() for path in files)


@pytest.mark.parametrize("name", ["label", "labels", "tags", "Tags"])
@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_the_usual_fields_need_no_settings(stage, tmp_path, name, suffix):
    frame = messages(60).rename(columns={"label": name}).assign(id=range(60), title="On it")
    getattr(frame, f"to_{suffix}")(tmp_path / f"a.{suffix}")
    splits = stage("convert", source=f"a.{suffix}")
    found = {int(it["id"]): (it["text"], it["labels"]) for own in splits.values() for it in own}
    assert found == {row.id: (f"On it\n{row.text}", [row[name]]) for _, row in frame.iterrows()}


@pytest.mark.parametrize(
    ("columns", "told"),
    [
        (["text", "label", "tags"], 'convert.labels: "tags"'),
        (["text", "intent"], "has the fields text, intent; name the right one in convert.labels"),
        (["body", "label"], "name the right one in convert.text"),
        (["body", "intent"], "convert.text and in convert.labels"),
    ],
)
def test_other_fields_are_asked_for(tmp_path, columns, told):
    pd.DataFrame([["a b"] * len(columns)] * 9, columns=columns).to_csv(
        tmp_path / "a.csv", index=False
    )
    arguments = "init", tmp_path / "project", "--task=tags", "--data", tmp_path / "a.csv"
    said = stagewise(*arguments, status=None).stderr
    assert told in said
    assert "pmid" not in said
