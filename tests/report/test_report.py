import json
import re
from html.parser import HTMLParser

import pytest
from scipy import stats

from tests.projects import call, refusal, row, stagewise, table


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    ("change", "verdict", "status"),
    [
        ({"train.skill": 0.8}, "better", 0),
        ({"train.skill": 0.6}, "worse", 1),
    ],
)
def test_a_change_is_judged_in_each_metrics_own_direction(quiz, change, verdict, status):
    quiz.rerun(change)
    report = quiz.check("--base", "main", status=status)
    assert report.startswith(f"### {verdict.capitalize()}: `accuracy` went from")
    assert row(report, "accuracy")[-1].strip("*") == row(report, "errors")[-1].strip("*") == verdict
    ((key, value),) = change.items()
    assert re.search(rf"\*\*Changed:\*\* `{key}` `.+` → `{value}`.\n", report)
    assert "Stages whose results changed: `evaluate`.\n" in report
    assert "not the variance between seeds" in report
    assert "`seconds`" not in report
    assert stagewise("report", cwd=quiz.root).stdout == report.replace("`main`", "`HEAD`")


def test_the_interval_is_near_the_paired_t_interval_of_the_groups(quiz):
    def shares():
        units = table((quiz.root / "metrics/units.csv").read_text())
        return [int(unit["right"]) / int(unit["asked"]) for unit in units]

    before = shares()
    quiz.rerun({"seed": 2})
    shown = map(float, row(quiz.check(), "accuracy")[3].split(" to "))
    expected = stats.ttest_rel(shares(), before).confidence_interval()
    assert tuple(shown) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("change", "paired"),
    [
        ({"convert.rounding": 1e-7}, True),
        ({"convert.rounding": 1e-3}, False),
        ({"convert.groups": 13}, False),
    ],
)
def test_other_test_data_are_not_paired_but_rounding_is_no_other_data(quiz, change, paired):
    quiz.rerun({**change, "train.skill": 0.5})
    report = quiz.check(status=1)
    assert report.startswith("### Worse" if paired else "### Different test data (worse)")
    assert ("unpaired 95% interval" in report) != paired
    accepted = quiz.check("--accept-new-test-data", status=1 if paired else 0)
    assert accepted.startswith("### Worse" if paired else "### Different test data (accepted)")


def test_other_test_data_pass_while_the_unpaired_interval_shows_no_loss(quiz):
    quiz.rerun({"convert.groups": 13, "seed": 1})
    assert quiz.check().startswith("### Different test data (cannot rule out a loss of 0.019)")


def test_a_base_without_metrics_is_calm_and_a_head_without_them_fails(quiz):
    assert quiz.check("--base", "unrun").startswith("### First metrics: `accuracy` is 0.")
    assert quiz.check("--head", "unrun", status=1).startswith("### Missing metrics in `unrun`")


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("metrics/eval.json", lambda text: text[:20], "cannot be read"),
        ("metrics/eval.json", lambda text: "[]", "holds no names"),
        ("metrics/eval.json", lambda text: text.replace(": 0.", ": 0.9", 1), "units add up to"),
        ("metrics/eval.json", lambda text: re.sub(r"0\.\d+", "NaN", text), "units add up to"),
        ("metrics/eval.json", lambda text: text + " ", "is not the file that `dvc.lock` records"),
        ("metrics/units.csv", lambda text: "", "not a row of numbers"),
        ("metrics/units.csv", lambda text: text[:-8], "not a row of numbers"),
        ("metrics/units.csv", lambda text: text.replace("200", "inf"), "not finite"),
        ("metrics/units.csv", lambda text: text.replace("right", "left"), "no column `right`"),
        ("metrics/units.csv", None, "is missing"),
        ("metrics/schema.json", lambda text: text.replace("main", "man"), "not laid out"),
        ("dvc.lock", lambda text: f"<<<<<<< HEAD\n{text}", "merge conflict.*`stagewise merge`"),
        ("dvc.lock", lambda text: "stages: {convert: 3}", "not laid out"),
        ("params.yaml", lambda text: "a: [", "cannot be read"),
    ],
)
def test_corrupt_files_fail_the_check_and_are_named(quiz, name, damage, cause):
    path = quiz.root / name
    path.write_text(damage(path.read_text())) if damage else path.unlink()
    report = quiz.check(status=1)
    assert report.startswith("### Corrupt metrics in `working tree`")
    assert re.search(f"`{name}` .*{cause}", report)


def test_a_change_that_mends_a_broken_base_passes(quiz):
    (quiz.root / "metrics/eval.json").write_text("{")
    quiz.commit()
    quiz.dvc("repro")
    assert "The metrics of `HEAD` are corrupt" in quiz.check()


def test_a_later_format_asks_for_an_upgrade(quiz):
    schema = quiz.json("metrics/schema.json") | {"format_version": 99}
    (quiz.root / "metrics/schema.json").write_text(json.dumps(schema))
    assert "upgrade stagewise" in refusal("report", cwd=quiz.root)


def test_a_commit_in_which_git_changed_line_endings_is_neither_stale_nor_corrupt(quiz):
    for name in ("quiz_stages.py", "metrics/units.csv"):
        text = (quiz.root / name).read_bytes()
        other = text.replace(b"\r", b"") if b"\r" in text else text.replace(b"\n", b"\r\n")
        (quiz.root / name).write_bytes(other)
    quiz.commit()
    assert quiz.check("--head=HEAD").startswith("### No clear change: `accuracy` stayed at")


def test_the_users_text_stays_text(quiz):
    name, note = "a\\|b `x` <img src=x> *c* @d", "[e](http://f)\n# <script>g</script>"
    quiz.rerun({"evaluate.name": name})
    quiz.commit()
    quiz.git("branch", "<b>&amp;")
    quiz.rerun({"train.note": note})
    quiz.check("--base", "<b>&amp;", "--html", "page.html")
    page = Page(quiz.root / "page.html")
    assert {name, note.replace("\n", "�"), "<b>&amp;"} <= set(page.texts)
    assert not {"img", "script", "a", "em", "b", "h1"} & set(page.tags)
    assert page.tags.count("td") == (1 + 2) * 6


def test_the_page_holds_both_sides_pictures_and_the_report_needs_neither_torch_nor_dvc(project):
    (project.root / "absent").mkdir()
    for name in ("torch", "dvc", "lightning", "h5py"):
        (project.root / f"absent/{name}.py").write_text("raise ImportError")
    (project.root / "metrics/steps.csv").write_text("step,loss\n1,x\n")
    report = project.stagewise(
        "report", "--html", "report.html", env={"PYTHONPATH": "absent"}
    ).stdout
    assert len(report.partition("<details>")[0].splitlines()) <= 12
    page = Page(project.root / "report.html")
    assert "frame.png" in page.texts
    curves = re.findall(r'alt="(\w+ by \w+)"', (project.root / "report.html").read_text())
    assert curves == [
        *(f"{it} by epoch" for it in ("train_loss", "valid_loss", "valid_f1")),
        "loss by step",
    ]
    assert len(page.links) == 2 * 3 + 4
    assert all(link.startswith("data:image/png;base64,iVBOR") for link in page.links)


@pytest.mark.slow
def test_experiments_are_found_by_name_and_mistakes_are_explained(quiz, tmp_path):
    for skill in (0.9, 0.5):
        quiz.dvc("exp", "run", "--temp", "--name", "trial", "-S", f"train.skill={skill}")
        assert f"→ `{skill}`" in quiz.check("--head", "trial", status=None)
        quiz.git("commit", "--allow-empty", "--message", "Move on")
    assert "several experiments" in refusal("report", "--head", "trial", cwd=quiz.root)
    assert "did you mean main?" in refusal("report", "--base", "mian", cwd=quiz.root)
    assert "ends in .html" in refusal("report", "--html", "params.yaml", cwd=quiz.root)
    assert "root of a project" in refusal("report", cwd=tmp_path)
    call("git", "clone", "--quiet", "--branch", "unrun", quiz.root, tmp_path / "clone")
    assert "First metrics" in stagewise("report", "--head", "main", cwd=tmp_path / "clone").stdout


@pytest.mark.slow
def test_recorded_seeds_are_used_and_do_not_excuse_a_worse_model(quiz):
    quiz.rerun({"train.luck": 0.04, "seed": 20})
    quiz.commit()
    (quiz.root / "questions.txt").rename(quiz.root / "data/questions.txt")  # which git ignores
    quiz.rerun({"convert.source": "data/questions.txt"})
    before = quiz.json("metrics/eval.json")
    done = stagewise("seeds", "4", cwd=quiz.root)
    assert "Running stage 'convert'" not in done.stderr
    assert quiz.json("metrics/eval.json") == before
    record = quiz.json("metrics/seeds.json")
    values = record["metrics"]["accuracy"]["values"]
    assert record["seeds"] == [21, 22, 23, 24]
    assert float(row(done.stdout, "accuracy")[-1]) == pytest.approx(stats.tstd(values), rel=0.05)

    quiz.rerun({"seed": record["seeds"][values.index(max(values))]})
    quiz.commit()
    quiz.rerun({"seed": record["seeds"][values.index(min(values))]})
    report = quiz.check(status=None)
    assert "as measured over 4 seeds." in report
    low, high = map(float, row(report, "accuracy")[3].split(" to "))
    assert low < 0 < high
    record_file = (quiz.root / "metrics/seeds.json").rename(quiz.root / "data/seeds.json")
    assert "as measured over 4 seeds." in quiz.check(status=None)  # the experiments themselves
    record_file.rename(quiz.root / "metrics/seeds.json")
    quiz.rerun({"train.skill": 0.2})
    assert quiz.check(status=1).startswith("### Worse")

    (quiz.root / "metrics/seeds.json").write_text(json.dumps(record | {"metrics": {"a": 1}}))
    assert "`metrics/seeds.json` is not laid out" in quiz.check(status=1)


def test_a_failed_seed_leaves_the_record_as_it_was(quiz):
    (quiz.root / "metrics/seeds.json").write_text("earlier")
    quiz.set("train.skill", "none")
    done = stagewise("seeds", "2", cwd=quiz.root, status=2)
    assert "spread-seed-1 failed" in done.stderr
    assert (quiz.root / "metrics/seeds.json").read_text() == "earlier"
