"""`stagewise upgrade`, on projects that the releases wrote. tests/released has their models."""

import json
import re
import shutil
import sys
from zipfile import ZipFile

import pytest
import torch
from packaging.version import Version
from ruamel.yaml import YAML

from stagewise import __version__
from stagewise.core.console import UserError
from stagewise.pipeline.sources import RELEASES
from stagewise.scaffold import released
from stagewise.scaffold.copied import declared_flags
from stagewise.scaffold.editing import with_items, with_value
from stagewise.scaffold.imports import ImportRewriter
from stagewise.scaffold.wheel import WHEEL
from tests.projects import REPO, Project, call, library_file, refusal, stages_run, stagewise
from tests.scaffold.copies import code_of, copied_project, table_of_releases

TEMPLATE = "stagewise/scaffold/template"
OLD_WHEEL = "vendor/stagewise-0.5.9-py3-none-any.whl"
TASK_WITHOUT_EXAMPLE = """
    sources = ["mine/task.py", "engine/supervised.py"]

    def example_input(self):
        return None
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Makes a project of a release, or of today's `init`, once."""
    projects = {}

    def make(release, task):
        if (release, task) not in projects:
            root = tmp_path_factory.mktemp("made") / "project"
            if release:
                copied_project(release, root, task)
            else:
                stagewise("init", root, "--task", task)
            projects[release, task] = Project(root)
        return projects[release, task].copy(tmp_path_factory.mktemp("copy") / "project")

    return make


def upgrade(project):
    return stagewise("upgrade", cwd=project.root).stderr


def files_of(project):
    paths = (path.relative_to(project.root) for path in project.root.rglob("*") if path.is_file())
    return {
        str(path): (project.root / path).read_bytes() for path in paths if path.parts[0] != ".git"
    }


def stop_of(project):
    """The message of an upgrade that must stop, and leave every file as it was."""
    before = files_of(project)
    message = refusal("upgrade", cwd=project.root)
    assert files_of(project) == before
    return message


def read(project, name):
    return (project.root / name).read_text()


def append(project, name, text):
    (project.root / name).parent.mkdir(parents=True, exist_ok=True)
    with (project.root / name).open("a") as stream:
        stream.write(text)


def loaded(text):
    return YAML(typ="safe").load(text)


def module_of(definition):
    return ".".join(library_file(definition).with_suffix("").parts)


def test_the_table_of_released_files_is_that_of_the_history():
    assert RELEASES.read_text() == table_of_releases()


@pytest.mark.parametrize("release", ["0.3.0", "0.5.0"])
def test_a_stock_copy_becomes_what_init_writes_and_a_second_upgrade_changes_nothing(made, release):
    project, new = made(release, "table"), made(None, "table")
    (project.root / "stages/engine/__pycache__").mkdir()
    assert f"from stagewise {release} to {__version__}" in upgrade(project)
    files, expected = files_of(project), files_of(new)
    assert files.keys() == expected.keys()
    assert not (project.root / "stages/engine").exists()
    for name in files:
        if name.startswith(
            ("stages/", "vendor/", "fingerprints/", "requirements", "README", ".github")
        ):
            assert files[name] == expected[name], name
    stages, new_stages = (loaded(tree["dvc.yaml"])["stages"] for tree in (files, expected))
    for name, stage in new_stages.items():
        upgraded, stage = stages[name].get("do", stages[name]), stage.get("do", stage)
        assert set(upgraded["deps"]) == set(stage["deps"])
        assert upgraded.get("params") == stage.get("params")
        assert upgraded.get("outs") == stage.get("outs")
    assert "already" in upgrade(project)
    assert files_of(project) == files
    project.commit()
    assert "data/folds/.gitkeep" in project.git("ls-files")  # without which a clone cannot run


def test_a_copy_keeps_all_that_is_the_users_even_uncommitted_and_with_windows_line_ends(made):
    project = made("0.5.0", "table")
    append(project, "stages/table/model/mine.py", "from .ensemble import Ensemble  # größer\n")
    append(project, "tools/plot.py", "from stages import params\n\nparams.read()\n")
    append(project, "look.ipynb", json.dumps({"source": ["from stages.console import say"]}))
    own_stage = "  plot:  # mine\n    cmd: python tools/plot.py\n    deps: [tools, stages]\n"
    project.edit("dvc.yaml", "  train:\n", f"{own_stage}  train:\n")
    project.edit("dvc.yaml", "- stages/engine/task.py", "- stages/engine/task.py  # a remark")
    project.edit(".github/workflows/report.yml", "timeout-minutes: 120", "timeout-minutes: 333")
    own_lines = {
        "Makefile": "\nclean:\n\trm -r data/rows\n",
        "README.md": "Ask us.\n",
        "pyproject.toml": "[tool.ruff]\n",
        "requirements.txt": "rich-click==1.8  # for plots\n",
        ".gitignore": "/notes/\n",
        ".dvcignore": "*.log\n",
    }
    for name, lines in own_lines.items():
        append(project, name, lines)
    append(project, "requirements.txt", "optuna==4.0\n")
    for name, data in files_of(project).items():
        (project.root / name).write_bytes(data.replace(b"\n", b"\r\n"))

    said = upgrade(project)
    for name, lines in own_lines.items():
        assert lines in read(project, name)
    assert "--editable" not in read(project, "Makefile")
    assert "timeout-minutes: 333" in read(project, ".github/workflows/report.yml")
    assert all(
        words in said for words in ("pyproject.toml: is kept", "look.ipynb", "optuna 4.0 → ")
    )
    assert "\ncolorlog==" in read(project, "requirements.txt")  # which optuna needs
    expected = f"from {module_of('class Ensemble')} import Ensemble  # größer\r\n"
    assert files_of(project)["stages/table/model/mine.py"] == expected.encode()
    assert read(project, "tools/plot.py") == "from stagewise.core import params\n\nparams.read()\n"

    pipeline = read(project, "dvc.yaml")
    assert "# mine" in pipeline
    assert "# a remark" in pipeline
    stages = loaded(pipeline)["stages"]
    assert "stages/table/model" in stages["train"]["deps"]
    own_code = {"tools", "stages/table/model", "stages/table/task.py", "fingerprints/plot.txt"}
    assert set(stages["plot"]["deps"]) == own_code
    assert "stagewise/cli.py" not in read(project, "fingerprints/plot.txt")


def test_every_edit_and_unknown_import_stops_the_upgrade_until_it_is_set_aside(made):
    project = made("0.5.0", "table")
    project.edit("stages/table/convert.py", "def main() -> None:\n", "def main() -> None:\n    1\n")
    project.edit("stages/table/task.py", "/ members, len(answers)", "/ members, 1")
    project.edit("Makefile", "--editable .", "--editable . --no-cache-dir")
    append(
        project, "mine.py", "import os\nfrom stages.pipeline.upgrade import add_evaluate_section"
    )
    stop = stop_of(project)
    assert "The new stages/table/convert.py is a short script" in stop
    assert re.search(r"class in the new stages/table/task.py:\n +def loss\(self, model", stop)
    assert "+\t.venv/bin/python -m pip install --quiet --editable . --no-cache-dir" in stop
    assert "mine.py:2: the library has no sure match" in stop

    shutil.rmtree(project.root / ".git")
    stop = stop_of(project)
    assert "stages/table/task.py: differs from the stock file, which git's history lacks" in stop
    (project.root / "mine.py").unlink()
    for command in re.findall(r"\bmv .*", stop):
        call(*command.split(), cwd=project.root)
    upgrade(project)
    assert "--no-cache-dir" in read(project, "Makefile.edited")
    for name in ("stages/table/task.py", "stages/table/convert.py"):
        assert read(project, name) == (REPO / TEMPLATE / "table" / name).read_text()
    assert "uninstall" in read(project, "Makefile")


def test_a_project_that_git_apply_took_from_one_release_to_the_next_is_upgraded(made):
    project, newer = made("0.3.0", "table"), made("0.5.0", "table")
    project.git("fetch", newer.root, "main")
    project.git("tag", "stock", "FETCH_HEAD")
    project.git("read-tree", "-u", "--reset", "stock")
    append(project, "Makefile", "\nclean:\n\trm -r data/rows\n")
    project.commit()
    assert "from stagewise 0.5.0 to" in upgrade(project)
    assert "\nclean:" in read(project, "Makefile")
    assert "--editable" not in read(project, "Makefile")


def test_a_copy_in_a_sub_folder_gets_its_own_workflow_upgraded(made, tmp_path):
    call("git", "init", tmp_path)
    project = copied_project("0.3.0", tmp_path / "ml", "table")
    upgrade(project)
    workflow = (tmp_path / ".github/workflows/report-ml.yml").read_text()
    new = read(made(None, "table"), ".github/workflows/report.yml")
    assert workflow == new.replace('"Metrics"', '"Metrics of ml"').replace('y: "."', 'y: "ml"')
    assert not (project.root / ".github").exists()


def test_a_failure_half_way_leaves_the_copy_as_it_was(made, monkeypatch):
    def full_disk(_root):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("stagewise.scaffold.upgrade.fingerprints", full_disk)
    assert "No space left" in stop_of(made("0.5.0", "table"))


@pytest.mark.slow
def test_an_own_task_reproduces_and_its_model_without_an_example_loads_until_a_real_edit(made):
    project = made("0.5.0", "blank")
    (project.root / "stages/blank").rename(project.root / "stages/mine")
    project.edit(
        "stages/mine/task.py", "Settings = Model\n", "Settings = Model\n" + TASK_WITHOUT_EXAMPLE
    )
    project.set("task", "mine")
    project.set("train.max_steps", 20)
    project.stage("train")
    model = shutil.copy(project.root / "models/model.pt", project.root.parent)
    signals = REPO / "tests/released/0.5.0/blank/signals.npy"
    before = call(sys.executable, "-m", "stages", "predict", model, signals, cwd=project.root)

    upgrade(project)
    assert stagewise("predict", model, signals, cwd=project.root).stdout == before.stdout
    done = project.dvc("repro")
    assert stages_run(done) == ["fingerprint", "train", "evaluate", "folds"]
    assert "deps do not cover" not in done.stderr
    now, then = (torch.load(path)["weights"] for path in (project.root / "models/model.pt", model))
    torch.testing.assert_close(now, then, atol=0, rtol=0)
    project.edit("stages/mine/task.py", "nn.GELU()", "nn.Tanh()")
    stop = refusal("predict", model, signals, cwd=project.root)
    assert "stages/mine/task.py changed since this model was trained" in stop


def with_old_wheel(project, edits):
    """Make it the project of another release, whose template differs by these replacements."""
    with ZipFile(project.root / WHEEL) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    (project.root / WHEEL).unlink()
    for name, (path, new, old) in edits.items():
        text = files.get(name, b"").decode()
        assert new in text
        files[name] = text.replace(new, old, 1).encode()
        if path:
            project.edit(path, new, old)
    with ZipFile(project.root / OLD_WHEEL, "w") as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    project.edit("requirements.txt", str(WHEEL), OLD_WHEEL)
    project.commit()
    return project


@pytest.fixture
def older(made):
    edits = {
        f"{TEMPLATE}/shared/stages/train.py": ("stages/train.py", '"""', '"""Old. '),
        f"{TEMPLATE}/shared/stages/evaluate.py": ("stages/evaluate.py", '"""', '"""Old. '),
        f"{TEMPLATE}/table/pipeline.yaml": ("dvc.yaml", "      - data/rows\n", ""),
        "stagewise/core/former.py": (None, "", "def counted(count, noun): ...\n"),
    }
    return with_old_wheel(made(None, "table"), edits)


def test_a_new_project_is_up_to_date(made):
    project = made(None, "table")
    assert "already" in upgrade(project)
    assert not project.git("status", "--porcelain")


def test_a_new_wheel_replaces_unedited_files_and_merges_edited_ones(made, older, monkeypatch):
    former = {Version("0.5.9"): {"table": {"train": {"lr": 0.5, "batch_size": 7}}}}
    monkeypatch.setattr(released, "FORMER_DEFAULTS", released.FORMER_DEFAULTS | former)
    append(older, "stages/train.py", "from stagewise.core.former import counted\n")
    append(older, "dvc.yaml", "# mine\n")
    (older.root / "params.yaml").write_text(re.sub(r"\n  lr: .*", "", read(older, "params.yaml")))
    older.edit("fingerprints/convert.txt", "stagewise/", "stale/")

    assert "defaults that they had: train.lr\n" in upgrade(older)
    files, expected = files_of(older), files_of(made(None, "table"))
    expected["stages/train.py"] += f"from {module_of('def counted')} import counted\n".encode()
    expected["dvc.yaml"] += b"# mine\n"
    values = loaded(expected.pop("params.yaml"))
    values["train"]["lr"] = 0.5
    assert loaded(files.pop("params.yaml")) == values
    assert files == expected


def test_an_edit_of_a_line_that_the_release_changes_too_stops_the_upgrade(older):
    older.edit("stages/train.py", "Old. ", "Mine. ")
    stop = stop_of(older)
    assert '+"""Mine. ' in stop
    assert "mv stages/train.py stages/train.py.edited" in stop


def test_a_wheel_of_the_same_version_with_other_bytes_is_swapped(made, older):
    (older.root / OLD_WHEEL).rename(older.root / WHEEL)
    older.edit("requirements.txt", OLD_WHEEL, str(WHEEL))
    upgrade(older)
    assert files_of(older) == files_of(made(None, "table"))


def test_an_older_stagewise_does_not_downgrade_a_project(older):
    (older.root / OLD_WHEEL).rename(older.root / OLD_WHEEL.replace("0.5.9", "99.0"))
    assert "is at stagewise 99.0" in stop_of(older)


@pytest.mark.parametrize("is_its_source", [True, False])
def test_a_git_url_stays_only_if_the_running_stagewise_came_from_it(
    older, monkeypatch, is_its_source
):
    url = "stagewise @ git+file:///somewhere/stagewise@v1"
    monkeypatch.setattr("stagewise.pipeline.pins.is_installed_from", lambda _: is_its_source)
    older.edit("requirements.txt", f"./{OLD_WHEEL}", url)
    (older.root / OLD_WHEEL).unlink()
    older.commit()
    assert (url in upgrade(older)) != is_its_source
    lines = read(older, "requirements.txt").splitlines()
    assert [line for line in lines if line.startswith(("stagewise", "./"))] == [
        url if is_its_source else f"./{WHEEL}"
    ]
    assert "Old. " not in read(older, "stages/train.py")


def test_a_lone_params_file_of_version_1_is_migrated_with_its_comments(made):
    project = made(None, "table")
    old = (REPO / "tests/released/0.3.0/table/params.yaml").read_text()
    (project.root / "params.yaml").write_text(old)
    append(project, "checkpoints/abc/step_000000017.ckpt", "")
    assert "checkpoints/abc: holds an interrupted training" in upgrade(project)
    lines = iter(read(project, "params.yaml").splitlines())
    assert all(line in lines for line in old.splitlines())  # in their order
    values = loaded(read(project, "params.yaml"))
    assert (values["format_version"], values["model"]["network"], values["evaluate"]) == (
        2,
        "mlp",
        {},
    )


def test_a_default_that_gave_wrong_results_is_corrected_and_named_but_an_answer_stays():
    text = "format_version: 2\nconvert:\n  separator: ';'  # mine\n  vectors: true\n"
    new, notes = released.migrate_params(text, Version("0.5.0"), "tags", ["convert"])
    former_fields = "  id: pmid\n  text: [title, abstractText]\n  labels: meshMajor\n"
    assert new == text.replace("';'", "null") + former_fields
    assert re.findall(r"corrected (\S+)", " ".join(notes)) == [
        "convert.repeated_ids",
        "convert.separator",
    ]
    assert released.migrate_params(text, Version("0.6.0"), "tags", ["convert"]) == (text, [])


@pytest.mark.parametrize(
    "project_py", ["", "from stagewise import Description\nDESCRIPTION = Description()\n"]
)
def test_a_task_gets_the_undeclared_flags_that_it_reads_and_no_others(project_py):
    names = {}
    exec(declared_flags(project_py, 'request.options["threshold"] + steps', ""), names)
    assert list(names["DESCRIPTION"].predict.model_fields) == ["threshold"]


def test_a_folder_that_is_no_project_is_refused(tmp_path):
    assert "root of a project" in refusal("upgrade", cwd=tmp_path)


def rewritten(text):
    files = code_of("0.5.0").items()
    old = {
        name[:-3].replace("/", "."): data.decode() for name, data in files if name.endswith(".py")
    }
    return ImportRewriter("stages/mine/task.py", text, old, {}).rewritten()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from ..console import say as tell  # why", "from stagewise import say as tell  # why"),
        (
            "def f():\n  from stages.engine.scores import (\n    Ratio,  # a\n    mean_of,\n  )\n",
            "def f():\n  # a\n  from stagewise import Ratio, mean_of\n",
        ),
        (
            "é = 1; from stages.formats.files.atomic import together",
            "é = 1; from stagewise.core.files import transaction as together",
        ),
        (
            "import os, stages.params\nstages.params.load('a', b)",
            "import os\nimport stagewise.core.params\nstagewise.core.params.load('a', b)",
        ),
        (
            "import stages.formats.files.atomic as a\na.together()",
            "import stagewise.core.files as a\na.transaction()",
        ),
        ("from stages.params import load", "from stagewise.core.params import load"),
        ("from stages.table.task import Request", "from stagewise import Request"),
        ("from . import net\nfrom stages.mine.net import A\nimport stagewise", None),
    ],
)
def test_an_import_is_rewritten_and_all_around_it_stays(before, after):
    assert rewritten(before) == (after or before)


@pytest.mark.parametrize(
    "text",
    [
        "\nfrom stages.console import *",
        "from stages import console\nconsole.say = print",
        "import importlib\nimportlib.import_module('stages.console')",
        "\nfrom stages.engine.description import ReleasedFlags",
        "import stages.console\ndef f(:",
        "\nfrom stages.table.model.example import ROWS",  # a count, and the library's is a path
        "\nfrom stages.interface import load",  # of a model, and the library's is of parameters
    ],
)
def test_an_import_without_a_sure_match_is_refused_by_file_and_line(text):
    with pytest.raises(UserError, match=r"^stages/mine/task\.py:2: "):
        rewritten(text)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a: {x: 1}  # c\n", "a: {b: 2, x: 1}  # c\n"),
        ("a: {}\n", "a: {b: 2}\n"),
        ("a:  # c\nz: 1\n", "a: {b: 2}  # c\nz: 1\n"),
        ("a:\n    x:\n\n# of z\nz: 1\n", "a:\n    x:\n    b: 2\n\n# of z\nz: 1\n"),
        ("a:\n  x: |\n    text\n\nz: 1\n", "a:\n  x: |\n    text\n  b: 2\n\nz: 1\n"),
        ("z: 1", "z: 1\na: {b: 2}\n"),
    ],
)
def test_a_key_is_added_to_yaml_however_it_was_typed(before, after):
    assert with_value(before, ["a", "b"], 2) == after


def test_a_list_keeps_its_anchor_and_its_comments():
    assert with_items("a: &x [p]\nb: *x\n", ["a"], ["q"]) == "a: &x [q]\nb: *x\n"
    assert with_items("a:\n- p  # c\n# d\n- q\n", ["a"], ["q", "r"]) == "a:\n# c\n# d\n- q\n- r\n"
