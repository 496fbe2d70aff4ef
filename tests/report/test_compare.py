"""`stagewise compare`, and the groups of seeds that it shares with `report` and `seeds`."""

import contextlib
import re
import shlex
import sys

import numpy as np
import pytest
from dvc.repo import Repo
from PIL import Image
from scipy import stats

from stagewise.core.console import UserError
from stagewise.core.metric_files import METRICS
from stagewise.report import groups
from stagewise.report.compare import Metric, Scored, rank
from stagewise.report.groups import named_group, other_seeds
from stagewise.report.results import read_side
from stagewise.report.revision import committed, working_tree
from tests.projects import call, refusal, stagewise
from tests.quiz import Quiz

# By skill and seed. The best run is of 0.8, and the best mean of 0.75.
VALID = {
    0.7: [0.700, 0.710, 0.690],
    0.6: [0.610, 0.590, 0.600],
    0.65: [0.640, 0.660, 0.655],
    0.75: [0.790, 0.800, 0.795],
    0.8: [0.760, 0.820, 0.770],
}
TRAIN = f"""
import json, pathlib
from ruamel.yaml import YAML

params = YAML(typ="safe").load(pathlib.Path("params.yaml"))
train, seed = params["train"], params["seed"]
score = {VALID}[train["skill"]][seed % 3] + seed // 3 / 1000
metrics = dict(valid_loss=1 - score, valid_accuracy=score, valid_odd=score)
if train["note"] == "diverges":
    metrics["valid_accuracy"] = None
if train["note"] == "ignores the seed":
    metrics["weights_sha256"] = "same"
pathlib.Path("metrics/train.json").write_text(json.dumps(metrics))
"""
STAGE = """  train:
    cmd: python train.py
    params: [seed, train]
    deps: [train.py, data/groups.json]
    metrics: [{metrics/train.json: {cache: false}}]
"""


class Sweep(Quiz):
    def reproduce(self):
        with contextlib.chdir(self.root), Repo() as repo:
            repo.reproduce()

    def experiment(self, name, values, reproduce=True):
        """Keep a run under the ref of a DVC experiment, in a fraction of `dvc exp run`'s time."""
        start = self.git("rev-parse", "HEAD").strip()
        for key, value in values.items():
            self.set(key, value)
        if reproduce:
            self.reproduce()
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message", name)
        self.git("update-ref", f"refs/exps/{start[:2]}/{start[2:]}/{name}", "HEAD")
        self.git("reset", "--hard", start)

    def compare(self, *arguments):
        return stagewise("compare", *arguments, cwd=self.root).stdout


@pytest.fixture(scope="module")
def _swept(_quiz_template, tmp_path_factory):
    project = Sweep(_quiz_template.root).copy(tmp_path_factory.mktemp("sweep") / "project")
    (project.root / "train.py").write_text(TRAIN)
    (project.root / ".gitignore").write_text("/data/\n*.png\n")
    project.edit("dvc.yaml", "  evaluate:", STAGE + "  evaluate:")
    project.edit("dvc.yaml", "[quiz_stages.py, data/", "[quiz_stages.py, metrics/train.json, data/")
    project.edit("quiz_stages.py", '"seconds":', '"debug": train.get("debug"), "seconds":')
    project.reproduce()
    project.commit()
    for skill in VALID:
        for seed in range(3):
            project.experiment(f"s{skill * 100:.0f}-{seed}", {"train.skill": skill, "seed": seed})
    return project


@pytest.fixture
def sweep(_swept, tmp_path, monkeypatch):
    project = _swept.copy(tmp_path / "project")
    monkeypatch.chdir(project.root)
    return project


def rows(text):
    lines = [line for line in text.splitlines() if line.startswith("|")]
    header, _, *body = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, cells, strict=True)) for cells in body]


def names(sides):
    return [side.revision.name for side in sides]


def test_the_best_mean_wins_and_not_the_best_run(sweep):
    text = sweep.compare()
    shown = rows(text)
    assert [row["train.skill"] for row in shown] == ["0.75", "0.8", "0.7", "0.65", "0.6"]
    samples = [VALID[float(row["train.skill"])] for row in shown]
    chances = stats.tukey_hsd(*samples).pvalue[0]
    for place, (row, values) in enumerate(zip(shown, samples, strict=True)):
        assert row["seeds"] == "3"
        assert float(row["valid_accuracy"]) == pytest.approx(np.mean(values), abs=1e-4)
        assert float(row["spread"].strip("± ")) == pytest.approx(stats.tstd(values), rel=0.05)
        assert ("≈" in row["rank"]) == (place > 0 and chances[place] > 0.05) == (place == 1)
    assert "higher is better" in text
    assert "`s70-0` repeats the seed" in text
    command = "stagewise report --base HEAD,s70-1,s70-2 --head s75-0,s75-1,s75-2"
    assert text.splitlines()[-1].strip() == command
    for name in shlex.split(command)[3::2]:
        assert len(named_group(name)) == 3


@pytest.mark.parametrize("seed", range(4))
def test_ties_are_those_of_scipys_tukey_test_with_unequal_numbers_of_seeds(seed):
    rng = np.random.default_rng(seed)
    samples = [list(rng.normal(0.8 * place, 1, rng.integers(2, 6))) for place in range(6)]
    ranking = rank([Scored(None, values) for values in samples], Metric("valid_loss", False))
    chances = stats.tukey_hsd(*sorted(samples, key=np.mean)).pvalue[0]
    assert ranking.tied == list(chances > 0.05)


def test_only_the_chosen_settings_test_score_is_shown_unless_asked(sweep):
    text, picture = sweep.compare("s6*", "s75-0"), (sweep.root / "compare.png").read_bytes()
    everything = sweep.compare("s6*", "s75-0", "--test", "--plot", "all.png")
    best, *others = (row["test `accuracy"] for row in rows(everything))
    tests = [committed(f"s75-{seed}").mapping(METRICS)["accuracy"] for seed in range(3)]
    assert float(best) == pytest.approx(np.mean(tests), abs=1e-4)
    assert best in text
    assert len(others) == 2
    assert not any(score in text for score in others)
    assert (sweep.root / "all.png").read_bytes() == picture


def test_the_metric_is_one_of_validation_and_has_a_known_direction(sweep):
    def winner(metric):
        return rows(sweep.compare("s60-0,s75-0", "--metric", metric))[0]["train.skill"]

    assert (winner("valid_loss"), winner("valid_odd:min")) == ("0.75", "0.6")
    assert "--metric valid_odd:max" in refusal("compare", "HEAD", "--metric", "valid_odd")
    assert "from valid_loss, valid_accuracy" in refusal("compare", "HEAD", "--metric", "accuracy")
    assert "ends in .png" in refusal("compare", "--plot", "params.yaml")
    assert "no finished experiment" in refusal("compare", "none-*")
    assert "`unrun` is without metrics" in refusal("compare", "unrun")


def test_edited_code_is_another_setting_whose_loss_may_be_another_loss(sweep):
    sweep.edit("train.py", "1 - score", "(1 - score) / 2")
    sweep.experiment("edited", {"seed": 4})
    assert names(other_seeds(read_side(committed("HEAD")))) == ["s70-1", "s70-2"]
    with pytest.raises(UserError, match=r"differ in train\.py"):
        named_group("HEAD,edited")
    text = sweep.compare("HEAD", "edited")
    assert [(row["code"], row["seeds"]) for row in rows(text)] == [("v1", "1"), ("v2", "3")]
    assert "The code differs in `train.py`" in text
    by_loss = sweep.compare("HEAD", "edited", "--metric", "valid_loss")
    assert [(row["set"], row["test `accuracy"]) for row in rows(by_loss)] == [("1", ""), ("2", "")]
    assert "stagewise report" not in by_loss


def test_settings_with_other_validation_data_are_ranked_apart(sweep):
    sweep.experiment("fewer", {"convert.groups": 8, "train.skill": 0.75})
    text = sweep.compare("fewer", "s6*")
    assert [(row["set"], row["rank"]) for row in rows(text)] == [("1", "1"), ("1", "2"), ("2", "1")]
    assert "They differ in `data/groups.json`" in text
    assert "--head s65-0,s65-1,s65-2" in text
    assert "--head fewer" in sweep.compare("fewer", "s6*", "--together")


def test_unsound_runs_never_count_and_are_named(sweep):
    sweep.experiment("x-stale", {"seed": 5}, reproduce=False)
    sweep.experiment("x-debug", {"train.debug": "train.fast_dev_run"})
    sweep.experiment("x-diverged", {"train.note": "diverges"})
    sweep.set("seed", 6)
    sweep.reproduce()
    (sweep.root / "metrics/units.csv").write_text("broken")
    sweep.experiment("x-corrupt", {}, reproduce=False)
    (sweep.root / "dvc.lock").unlink()
    sweep.experiment("x-unlocked", {}, reproduce=False)
    text = sweep.compare("HEAD", "x-*")
    assert [row["seeds"] for row in rows(text)] == ["3"]
    for cause in ("stale` is stale", "debug` is a debugging", "corrupt` is corrupt"):
        assert f"`x-{cause}" in text
    assert "`x-diverged` lacks a `valid_accuracy`" in text
    assert other_seeds(read_side(committed("x-stale"))) == []
    with pytest.raises(UserError, match="x-stale cannot count, as it is stale"):
        named_group("HEAD,x-stale")


def test_the_same_weights_count_once(sweep):
    for seed in (0, 1):
        sweep.experiment(f"same-{seed}", {"train.note": "ignores the seed", "seed": seed})
    assert names(named_group("same-*")) == ["same-0"]


def test_other_seeds_are_found_on_any_commit_without_reading_other_settings(sweep, monkeypatch):
    sweep.git("commit", "--allow-empty", "--message", "Move on")
    sweep.experiment("s80-1", {"train.skill": 0.6, "seed": 7})  # hides the older one's name
    sweep.set("train.skill", 0.8)
    sweep.reproduce()
    read = []
    monkeypatch.setattr(groups, "read_side", lambda it: read.append(it) or read_side(it))
    others = other_seeds(read_side(working_tree()))
    assert [side.params["seed"] for side in others] == [1, 2]
    assert [committed(name).commit for name in names(others)] == [
        side.revision.commit for side in others
    ]
    assert len(read) == 3
    assert sweep.compare().splitlines()[-1].endswith("report --base HEAD,s70-1,s70-2")


def test_folds_do_not_make_another_setting(sweep):
    folds = "  fold_train:\n    foreach: ${folds}\n    do: {cmd: 'true', params: [seed]}\n"
    sweep.edit("dvc.yaml", "  evaluate:", folds + "  evaluate:")
    sweep.edit("dvc.yaml", "[seed, train]", "[seed, train, folds]")
    sweep.experiment("folded", {"folds": [0, 1], "seed": 3})
    assert names(named_group("HEAD,folded")) == ["HEAD", "folded"]


def test_only_a_list_or_a_glob_names_a_group(sweep):
    assert named_group("s60-1") is named_group("main") is named_group(":/s60.*1") is None
    assert names(named_group("s60-*,s60-1")) == ["s60-0", "s60-1", "s60-2"]
    with pytest.raises(UserError, match=r"s60-0 and s65-0 differ in train\.skill"):
        named_group("s6*")
    with pytest.raises(UserError, match="comma without a name"):
        named_group("s60-0,")


def test_with_one_seed_each_it_cannot_tell_and_values_stay_text_and_secret(sweep):
    sweep.experiment("odd-1", {"train.note": r"$\nothing$ | @all " * 20})
    sweep.experiment("odd-2", {"train.api_key": "hunter2", "train.skill": 0.8})
    text = sweep.compare("odd-*")
    assert "With one seed each, it cannot tell" in text
    assert "hunter2" not in text
    assert "≈" not in text
    assert "@all" not in re.sub("`[^`]*`", "", text)
    with Image.open(sweep.root / "compare.png") as picture:
        assert picture.width == 1000


def test_groups_need_neither_torch_nor_dvc():
    script = "import sys, stagewise.report.groups; assert not {'torch', 'dvc'} & {*sys.modules}"
    call(sys.executable, "-c", script)


@pytest.mark.slow
def test_seeds_trains_only_those_that_git_lacks_and_spares_another_settings(sweep):
    sweep.dvc("repro")
    done = stagewise("seeds", "3")
    assert re.findall(r"seed (\d+), \d of 3", done.stderr) == ["3"]
    assert sweep.json("metrics/seeds.json")["seeds"] == [1, 2, 3]
    assert "of 2" not in stagewise("seeds", "2").stderr

    sweep.set("train.skill", 0.8)  # which has not run in the workspace
    sweep.set("seed", 2)
    done = stagewise("seeds", "3")
    assert re.findall(r"seed (\d+), \d of 3", done.stderr) == ["3"]
    assert sweep.json("metrics/seeds.json")["seeds"] == [0, 1, 3]
    assert [row["seeds"] for row in rows(sweep.compare("spread*"))] == ["4", "4"]


@pytest.mark.slow
def test_queued_and_failed_experiments_are_named(sweep):
    sweep.dvc("exp", "run", "--queue", "--name", "fails", "-S", "train.skill=0.1")
    sweep.dvc("exp", "run", "--run-all", status=None)
    sweep.dvc("exp", "run", "--queue", "--name", "waits", "-S", "seed=9")
    text = sweep.compare()
    assert "`fails` has failed" in text
    assert "`waits` is still queued" in text
