"""The heading, and whether the check passes."""

import math
import re

import numpy as np
import pytest
from scipy import stats

from stagewise.core.scores import Ratio
from stagewise.evaluation.intervals import Gain
from stagewise.evaluation.standing import Standing
from stagewise.report.comparison import judge
from tests.projects import row, stagewise


@pytest.mark.parametrize(
    ("change", "reach", "with_seeds", "without", "by_the_seed_alone"),
    [
        (5, 1, "better", "better", "no clear change"),
        (0, 1, "no clear change", "no clear change", "no clear change"),
        (-1, 0.5, "worse", "no clear change", "no clear change"),
        (-1, 3, "possible loss", "possible loss", "possible loss"),
        (9, None, "possible loss", "possible loss", "possible loss"),
        (-3, None, "unproven", "unproven", "unproven"),
        (-3, 4, "unproven", "unproven", "unproven"),
        (-3, 2, "worse", "unproven", "unproven"),
        (-9, 2, "worse", "worse", "unproven"),
    ],
)
def test_the_verdicts_with_a_tolerance_of_two(
    change, reach, with_seeds, without, by_the_seed_alone
):
    verdicts = [judge(Gain(change, reach), 2, luck) for luck in (0, 2, math.inf)]
    assert verdicts == [with_seeds, without, by_the_seed_alone]


def test_no_clear_change_needs_a_test_that_rules_a_loss_out(quiz):
    quiz.rerun({"seed": 1})
    report = quiz.check()
    heading = re.match(r"### Cannot rule out a loss of (\S+): .*; `folds: .* would tell\n", report)
    assert float(heading[1]) == pytest.approx(
        -float(row(report, "accuracy")[3].split()[0]), abs=1e-3
    )
    quiz.rerun({"evaluate.tolerance": 0.1})
    report = quiz.check()
    assert report.startswith("### No clear change")
    assert "**The tolerance was raised** from 2% to 10%" in report


def test_a_large_loss_fails_on_a_test_too_small_for_an_interval_unless_it_is_accepted(quiz):
    quiz.rerun({"convert.groups": 4})
    quiz.commit()
    assert quiz.check().startswith("### No clear change: `accuracy` stayed at")
    quiz.rerun({"train.skill": 0.9})
    assert quiz.check().startswith("### Cannot rule out a loss of any size")
    quiz.rerun({"train.skill": 0.3})
    assert quiz.check(status=1).startswith("### Unproven: `accuracy` went from")
    assert quiz.check("--accept-loss").startswith("### Unproven (accepted)")
    quiz.set("train.skill", 0.2)
    assert quiz.check("--accept-loss", status=1).startswith("### Stale")


def test_the_change_is_not_blamed_for_what_the_seed_may_have_done(quiz):
    quiz.rerun({"train.luck": 0.1})
    quiz.commit()
    quiz.rerun({"seed": 5})
    heading = quiz.check(status=1).splitlines()[0]
    assert re.fullmatch("### Unproven: .*, by the luck of training alone; `folds.*", heading)
    quiz.rerun({"train.note": "another"})
    heading = quiz.check(status=1).splitlines()[0]
    assert re.fullmatch("### Worse: .*, by the change or by the seed", heading)


@pytest.mark.parametrize("groups", [1, 12])
def test_a_model_no_better_than_its_baseline_fails_against_any_base(quiz, groups):
    quiz.rerun({"convert.groups": groups, "evaluate.guessed": 0.8})
    quiz.commit()
    for flags in (["--base=HEAD"], ["--base=unrun"], ["--base=HEAD~", "--accept-new-test-data"]):
        assert quiz.check(*flags, status=1).startswith("### No better than its baseline")
    quiz.rerun({"evaluate.guessed": 0.5})
    assert "baseline" not in quiz.check().partition("<details>")[0]


@pytest.mark.parametrize(
    ("model", "baseline", "better", "beats"),
    [
        (0.295, 0.29, "higher", False),
        (0.983, 0.966, "higher", True),
        (50, 1, "lower", False),
        (0.99, 1, "lower", False),
        (0.9, 1, "lower", True),
    ],
)
def test_without_an_interval_a_lead_over_the_baseline_must_be_sizeable(
    model, baseline, better, beats
):
    metrics = {name: Ratio({name: 1}, {"n": 1}, better) for name in ("other", "score", "constant")}
    counts = {"n": 1, "other": 1, "score": model, "constant": baseline}
    columns = {name: np.array([value], float) for name, value in counts.items()}
    standing = Standing("other", 0.02, metrics, {"score": "constant"}, columns)
    assert standing.beats_baseline() == beats
    assert ("does not beat" in (standing.short_of_baseline() or "")) != beats


def test_the_first_lines_name_every_change_and_hold_one_small_table(quiz):
    many = {f"train.key_{number}": 0 for number in range(20)}
    for key, value in many.items():
        quiz.set(key, value)
    quiz.rerun({})
    quiz.commit()
    quiz.edit("quiz_stages.py", "import sys", "import sys  # edited")
    quiz.rerun(dict.fromkeys(many, 1))
    first, _, folded = quiz.check().partition("<details>")
    assert all(f"`{name}`" in first for name in (*many, "quiz_stages.py"))
    assert len(first.splitlines()) <= 8
    assert "`train.key_19` `0` → `1`" in folded


@pytest.mark.slow
def test_groups_of_seeds_are_compared_by_their_means(quiz):
    quiz.rerun({"train.luck": 0.03})
    quiz.commit()
    scores = {"low": [], "high": []}
    for name, skill, seeds in (("low", 0.6, (1, 2)), ("high", 0.8, (3, 4))):
        for seed in seeds:
            settings = f"-Strain.skill={skill}", f"-Sseed={seed}"
            quiz.dvc("exp", "run", f"--name={name}-{seed}", *settings)
            scores[name].append(quiz.json("metrics/eval.json")["accuracy"])
    done = stagewise("report", "--base", "low-*", "--head", "high-3,high-4", cwd=quiz.root)
    before, after, _, interval, _ = row(done.stdout, "accuracy")
    assert [float(before), float(after)] == pytest.approx(np.mean([*scores.values()], 1), abs=1e-4)
    low, high = map(float, interval.split(" to "))
    error = np.hypot(*map(stats.sem, scores.values()))
    assert (high - low) / 2 > 1.96 * error
    assert "as measured over 2 seeds" in done.stdout
