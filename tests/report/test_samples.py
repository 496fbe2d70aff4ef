"""Which samples changed, in a real DVC project whose stage copies rows into a cached folder."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from sklearn.metrics import f1_score

from stagewise.core.metric_files import SAMPLES
from stagewise.io.tables import save_table
from stagewise.report.results import read_side
from stagewise.report.revision import committed, working_tree
from stagewise.report.samples import changed_samples
from tests.projects import call, row
from tests.quiz import Quiz

COLUMNS = "id", "truth", "prediction", "loss", "kind", "confidence", "group"
COPYING = """
  copy:
    foreach: [metrics/private, data/folds/0, data/folds/1]
    do:
      cmd: mkdir -p ${item} && cp -r given/${train.note}/. ${item}
      outs: ['${item}']
"""
NASTY = "=@all | <b>\n`x`"


def classes(is_after):
    """Cats get a little worse, dogs stay, and the only owl gets far worse."""
    rows = [(f"cat {n}", "cat", "cat", 1 + is_after * n / 100, "north") for n in range(40)]
    rows += [(f"dog {n}", "dog", "dog", 1, "south") for n in range(40)]
    rows.append((NASTY, "owl", "cat" if is_after else "owl", 50 if is_after else 0.5, ""))
    rows.append(("NA", "dog", "dog" if is_after else "cat", 0.25 if is_after else 3, "south"))
    rows.append(("new" if is_after else "old", "dog", "cat", 99 * is_after, ""))
    rows.append(("relabelled", "cat" if is_after else "dog", "dog", 99 * is_after, ""))
    return [(*cells, "class", 0.75, group) for *cells, group in rows[:: -1 if is_after else 1]]


def tags(is_after):
    rows = []
    for n in range(60):
        true = {"even" if n % 2 == 0 else "odd", *(["once"] if n == 1 else [])}
        said = {"even"} if is_after and n % 3 == 1 else true
        rows.append((n, *(json.dumps(sorted(it)) for it in (true, said)), len(true ^ said)))
    return [(*cells, "labels", None, "") for cells in rows]


def numbers(is_after):
    return [(n, n + is_after * 1e-5, n + is_after, is_after, "number", None, "") for n in range(9)]


@pytest.fixture(scope="module")
def template(_quiz_template, tmp_path_factory):
    """The project, in a sub-folder, with the rows `before` committed and `after` an experiment."""
    top = tmp_path_factory.mktemp("samples") / "top"
    project = Quiz(shutil.copytree(_quiz_template.root, top / "project"))
    shutil.move(project.root / ".git", top)
    for note in ("before", "after"):
        for name, rows in (("samples", classes), ("tags", tags), ("numbers", numbers)):
            save_table(project.root / f"given/{note}/{name}.csv", COLUMNS, rows(note == "after"))
    project.edit("dvc.yaml", "stages:\n", f"stages:{COPYING}")
    project.edit("dvc.yaml", "py, data/groups.json]", "py, data/groups.json, metrics/private]")
    project.edit("dvc.yaml", "metrics/private]\n", "metrics/private, data/folds]\n")
    project.rerun({"train.note": "before"})
    project.commit()
    project.dvc("exp", "run", "-n", "later", "-S", "train.note=after")
    return top


@pytest.fixture
def project(template, tmp_path, monkeypatch):
    root = shutil.copytree(template, tmp_path / "top", symlinks=True) / "project"
    monkeypatch.chdir(root)
    return Quiz(root)


def changed(base="HEAD", head=None, paths=(SAMPLES,)):
    sides = (read_side(committed(name) if name else working_tree()) for name in (base, head))
    return changed_samples(*sides, paths)


def names_under(text, heading):
    block = next(block for block in text.split("\n\n") if block.startswith(f"| {heading} "))
    return [line.split(" | ")[0].strip("| `") for line in block.splitlines()[2:]]


def cached(project, content):
    files = (path for path in project.root.glob(".dvc/cache/files/md5/*/*"))
    return [path for path in files if content in path.read_bytes()]


def test_the_samples_that_moved_most_lead_and_a_class_of_one_does_not(project):
    text = changed()
    assert text.startswith(
        "Of 82 test samples, the loss rose for 40 and fell for 1. 1 became wrong, and 1 became "
        "right."
    )
    assert "Left out: 2 that only one side has. Left out: 1 with another truth" in text
    assert names_under(text, "most worse")[1:] == [f"cat {n}" for n in (39, 38, 37, 36)]
    assert "| `` =@all \\| <b>\N{REPLACEMENT CHARACTER}`x` `` | `owl` " in text
    assert row(text, "NA") == ["`dog`", "`cat` 75%", "`dog` 75%", "3 → 0.25"]
    assert names_under(text, "class") == ["cat", "dog"]
    assert names_under(text, "group") == ["north", "south"]
    assert row(text, "cat") == row(text, "north") == ["40", "1", "1.195", "+0.195"]


def test_a_tag_has_scikit_learns_f1(project):
    text = changed(paths=[SAMPLES.with_name("tags.csv")])
    assert names_under(text, "tag") == ["odd", "even"]
    for tag in ("odd", "even"):
        true, said = ([tag in json.loads(it[column]) for it in tags(True)] for column in (1, 2))
        assert row(text, tag)[:3] == ["30", "1", f"{f1_score(true, said):.4g}"]
    assert row(text, "1") == ["`odd`, `once`", "`odd`, `once`", "`even`", "0 → 3"]


def test_folds_are_joined_and_a_numbers_rounding_is_no_other_truth(project):
    paths = [Path(f"data/folds/{fold}/numbers.csv") for fold in range(3)]
    summary = "Of 18 test samples, the loss rose for 18 and fell for 0.\n"
    assert changed(paths=paths).startswith(summary)


def test_an_experiment_is_found_in_the_cache_whatever_the_workspace_has(project):
    expected = row(changed(), "NA")
    assert changed("later") == changed("HEAD", "HEAD") == ""
    project.git("checkout", ".")
    assert changed() == ""
    assert row(changed(head="later"), "NA") == expected


def test_a_cache_in_another_folder_is_found(project, tmp_path):
    expected = changed()
    shutil.move(".dvc/cache", tmp_path / "shared")
    assert changed() == ""
    Path(".dvc/config.local").write_text("[cache]\ndir = ../../../shared\n")
    assert changed() == expected != ""


@pytest.mark.parametrize("content", [b"\nnew,", b"samples.csv"], ids=["file", "listing"])
def test_the_workspace_stands_in_for_a_damaged_cache_only_with_the_same_run(project, content):
    expected, md5 = changed(), read_side(working_tree()).outputs["copy@metrics/private"]
    for path in cached(project, content):
        if content == b"\nnew," or path.parent.name + path.name in md5.values():
            path.unlink()
            path.write_bytes(b"\xff[")
    assert changed() == expected != ""
    project.edit(SAMPLES, "cat 39,cat,cat,1.39", "cat 39,cat,cat,9.39")
    assert changed() == ""


def test_a_side_without_rows_or_with_a_broken_lock_says_nothing(project):
    assert changed("HEAD~") == changed("unrun") == changed(paths=[SAMPLES.with_name("no")]) == ""
    Path("dvc.lock").write_text("stages: [")
    assert changed() == ""


def test_it_imports_only_what_the_workflow_installs():
    code = "import sys, stagewise.report.samples; print(*sys.modules)"
    assert not {"torch", "dvc", "pandas"} & set(call(sys.executable, "-c", code).stdout.split())
