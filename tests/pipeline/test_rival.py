"""The rival and the verdict, on the tiny project and on made-up counts."""

import numpy as np
import pytest
from scipy import stats

from stagewise.core.scores import Ratio
from stagewise.evaluation.standing import Standing
from stagewise.tasks.xpoint.augmentation import Noise
from stagewise.tasks.xpoint.evaluation import best_choices
from stagewise.tasks.xpoint.labels.finder import find_nulls
from tests.fields import box, f1_between, frame_of, turbulence, with_noise
from tests.projects import stagewise, table

FITTING = "fitting the rival"


def verdict(ours, theirs, better="higher"):
    metrics = {
        "score": Ratio({"sum": 1}, {"n": 1}, better),
        "rival.score": Ratio({"rival_sum": 1}, {"rival_n": 1}, better),
    }
    ones = np.ones(len(ours))
    counts = {"sum": ours, "n": ones, "rival_sum": theirs, "rival_n": ones}
    return Standing("score", 0.02, metrics, {}, counts).against_rival()


@pytest.mark.parametrize(
    ("lead", "better", "words"),
    [
        (0.05, "higher", "is ahead of"),
        (0.05, "lower", "is behind"),
        (-0.05, "higher", "is behind"),
        (0.002, "higher", "is level with"),
        (0.005, "higher", "cannot be told from"),
    ],
)
def test_the_verdict_follows_the_paired_t_interval(lead, better, words):
    rng = np.random.default_rng(0)
    theirs = rng.uniform(0.2, 0.8, 20)  # which spread far more than the lead
    ours = theirs + lead + rng.normal(0, 0.02, 20)
    line = verdict(ours, theirs, better)
    assert line.startswith(f"the model {words} its rival on score")
    shown = map(float, line.rsplit(": ", 1)[1].rstrip(")").split(" to "))
    assert tuple(shown) == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval(), 0.05)


def test_equal_scores_are_level_and_few_units_cannot_tell():
    scores = np.linspace(0.5, 0.9, 12)
    assert "is level with" in verdict(scores, scores)
    assert verdict(scores[:2] + 0.3, scores[:2]).startswith("cannot tell")


def test_the_rival_is_find_with_flags_that_no_others_beat(tmp_path):
    grid, clean = box(192, 192), turbulence()
    noisy = with_noise(clean, Noise(blur=1), 0.2)
    for name, (bx, by) in {"clean": clean, "noisy": noisy}.items():
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "a.npz", bx=bx, by=by)
    true = table(stagewise("find", tmp_path / "clean").stdout)

    def quality(denoise, depth):
        found = stagewise("find", tmp_path / "noisy", "--denoise", denoise, "--min-depth", depth)
        return f1_between(table(found.stdout), true, 192, radius=5)

    (choice,) = best_choices([(frame_of(noisy, grid), find_nulls(*clean, grid)["X"])], [5])
    others = [quality(width, depth) for width in (0, "auto", 4, 8, 16) for depth in (0, 0.00384)]
    assert quality(choice.denoise, choice.min_depth) >= max(others) > 0.8


def test_evaluate_and_report_say_how_the_model_stands(tiny):
    metrics = tiny.json("metrics/eval.json")
    figures = f"{metrics['noisy']['f1']:.4g} against {metrics['rival']['noisy']['f1']:.4g}"
    assert f"its rival on noisy.f1: {figures}" in tiny.first_run.stderr
    assert f"its rival on `noisy.f1`: {figures}" in stagewise("report", cwd=tiny.root).stdout


@pytest.mark.slow
def test_the_rival_is_refitted_for_other_noise_or_code_and_not_for_another_model(tiny, project):
    project.set("train.max_steps", 3)
    project.run_here("train")
    assert FITTING not in project.run_here("evaluate").stderr
    before, after = (it.json("metrics/eval.json") for it in (tiny, project))
    assert after["rival"] == before["rival"]
    assert after["loss"] != before["loss"]

    project.edit("fingerprints/evaluate.txt", "\nscipy==", "\nscipy==1")
    assert FITTING in project.run_here("evaluate").stderr
    project.set("evaluate.noise", 0.4)
    assert FITTING in project.run_here("evaluate").stderr
    assert project.json("metrics/eval.json")["rival"]["pic"]["f1"] < before["rival"]["pic"]["f1"]


def test_the_rival_can_be_switched_off_and_another_metric_judged(project):
    project.set("evaluate.rival", False)
    project.set("evaluate.main", "pic.f1_within_2")
    assert "rival" not in project.run_here("evaluate").stderr
    assert "rival" not in project.json("metrics/eval.json")
    assert project.json("metrics/schema.json")["main"] == "pic.f1_within_2"
    project.set("evaluate.main", "f2")
    assert "evaluate.main cannot be 'f2'" in project.run_here("evaluate", status=2).stderr
