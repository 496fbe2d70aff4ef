"""`stagewise init` in a folder or repository that has files."""

import os
import sys

import numpy as np
import pandas as pd
import pytest
from dvc.utils.hydra import apply_overrides
from ruamel.yaml import YAML

from stagewise.core.console import UserError
from stagewise.scaffold import init
from stagewise.scaffold.blocks import block_of, with_block
from stagewise.scaffold.joining import Joining
from stagewise.scaffold.repository import place_of
from stagewise.scaffold.stock import project_files
from tests.fields import save_islands
from tests.projects import Project, call, refusal, stages_run, stagewise

LAB = {
    "README.md": "# Our lab\n",
    "Makefile": "paper:\n\tlatexmk\n",
    "pyproject.toml": '[project]\nname = "lab"\n',
    "requirements.txt": "numpy>=1.20\r\ntqdm==4.66.1  # ours\r\nseaborn",
    ".gitignore": "*.csv\ndata/\nvendor/\n*.lock\n*.txt\n",
    ".gitattributes": "* text=auto\nrequirements.txt -text\n",
    ".github/workflows/report.yml": "name: Weekly\n",
    ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
    ".dvc/config": (
        "[core]\n    remote = shelf\n    check_update = false\n"
        "['remote \"shelf\"']\n    url = ../../shelf\n"
    ),
    "dvc.yaml": (
        "# Ours\nstages:\n    figure:   # the first\n        cmd: echo ${dpi} > figure.md\n"
        "        outs:\n        - figure.md: {cache: false}\n"
        "artifacts: {figure: {path: figure.md}}\n"
    ),
    "params.yaml": "dpi: 300\nlr: 0.1  # of a notebook\n",
    "models/resnet.py": "DEPTH = 18\n",
    "metrics/dice.py": "SMOOTH = 1\n",
    "checkpoints/best.md": "epoch 3\n",
}
IGNORED = {"data/secret.json": "{}", "vendor/solver.c": "int x;", "metrics/old.csv": "1"}
QUICK = "--set=train.max_steps=20", "--set=runtime.workers=0"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


def contents(root):
    """Every file and folder, but for git's own."""
    paths = (path for path in root.rglob("*") if ".git" not in path.parts[:-1])
    return {path: path.is_file() and path.read_bytes() for path in paths}


def repository(root, files):
    write(root, files)
    project = Project(root)
    project.git("init", "--initial-branch=main")
    project.git("add", "--all", "--force")
    project.git("commit", "--message", "Our work")
    return project


@pytest.fixture
def lab(tmp_path):
    lab = repository(tmp_path / "lab", LAB)
    write(lab.root, IGNORED)
    inputs = np.random.default_rng(0).normal(size=(300, 2))
    rows = pd.DataFrame(inputs, columns=["a", "b"]).assign(y=inputs @ [1, 2] + inputs[:, 0] ** 2)
    rows.to_csv(lab.root / "data/x.csv", index=False)
    return lab


def join(lab, folder=".", *options):
    table = "--task=table", "--data=data/x.csv", "--set=convert.target=y"
    return stagewise("init", folder, *table, *options, cwd=lab.root)


def test_joining_only_adds_lines_and_says_what_it_added(lab):
    said = join(lab).stderr
    changes = [line.split("\t") for line in lab.git("show", "--numstat", "--format=").splitlines()]
    extended = {name: removed for _, removed, name in changes if name in LAB}
    assert extended == {
        ".gitattributes": "0",
        ".gitignore": "0",
        "dvc.yaml": "0",
        "params.yaml": "0",
        "requirements.txt": "1",  # its last line had no ending
    }
    assert lab.git("status", "--porcelain", "--untracked-files=all") == ""
    assert not IGNORED.keys() & set(lab.git("ls-files").split())
    assert "added lines to dvc.yaml, params.yaml, requirements.txt, .gitignore, .gitattr" in said
    for name in ("STAGEWISE.md", "stagewise.mk", ".github/workflows/stagewise.yml", "stages/"):
        assert name in said
    assert (
        "make -f stagewise.mk setup" in (lab.root / ".github/workflows/stagewise.yml").read_text()
    )

    requirements = (lab.root / "requirements.txt").read_bytes().decode()
    assert requirements.startswith(LAB["requirements.txt"] + "\r\n")
    assert "\n" not in requirements.replace("\r\n", "")
    assert (requirements.count("\ntqdm=="), requirements.count("\nnumpy==")) == (1, 1)
    assert YAML().load(lab.root / "params.yaml")["convert"]["source"] == "data/x.csv"
    assert lab.git("check-attr", "text", "models/resnet.py", "stages/train.py").split()[2::3] == [
        "auto",
        "unset",
    ]
    write(lab.root, {"models/vit.py": "", "checkpoints/last.md": ""})
    assert lab.git("status", "--porcelain") == "?? checkpoints/last.md\n?? models/vit.py\n"


def test_only_the_users_own_unused_keys_are_let_pass(lab):
    join(lab)
    apply_overrides(lab.root / "params.yaml", ["lr=0.2", "seed=1"])  # as `dvc exp run -S` does
    lab.run_here("table.convert")
    with (lab.root / "params.yaml").open("a") as stream:
        stream.write("batch_size: 4\n")
    assert "batch_size is in the wrong place" in lab.run_here("table.convert", status=2).stderr


@pytest.mark.slow
def test_a_joined_project_runs_on_added_data_with_the_repositorys_remote(lab):
    join(lab, ".", *QUICK, "--set=evaluate.rival=false")
    lab.dvc("add", "data/x.csv")
    lab.git("add", "data/x.csv.dvc")
    lab.commit()
    done = lab.dvc("exp", "run", "--temp", "--name=first")
    assert {*stages_run(done)} == {"figure", "fingerprint", "convert", "train", "evaluate", "folds"}
    lab.dvc("exp", "apply", "first")
    assert not lab.stale()
    lab.commit()
    assert {"dvc.lock", "metrics/units.csv"} <= set(lab.git("ls-files").split())
    assert not {*IGNORED, "data/x.csv", "models/model.pt"} & set(lab.git("ls-files").split())
    lab.check()
    lab.dvc("push")
    assert any(lab.root.with_name("shelf").rglob("*.dir"))


@pytest.mark.slow
def test_a_sub_folder_shares_the_dvc_set_up_and_keeps_its_own_checkpoints(lab):
    lab.git("add", "--force", "data/x.csv")
    lab.edit(".gitignore", "*.lock\n", "*.lock\n!/dvc.lock\n")  # as the lab's own pipeline needs
    lab.commit()
    join(lab, "work/rates", *QUICK)
    project = Project(lab.root / "work/rates")
    assert not (project.root / ".dvc").exists()
    assert YAML().load(project.root / "params.yaml")["convert"]["source"] == "../../data/x.csv"
    before = set(lab.root.iterdir()), set((lab.root / "checkpoints").iterdir())
    project.dvc("exp", "run", "--temp", "--name=first")
    assert (project.root / "checkpoints").is_dir()
    assert any((lab.root / ".dvc/tmp/rivals").iterdir())
    assert (set(lab.root.iterdir()), set((lab.root / "checkpoints").iterdir())) == before
    assert lab.git("status", "--porcelain") == ""
    project.dvc("exp", "apply", "first")
    project.check("--head=first")
    project.dvc("push")
    assert any(lab.root.with_name("shelf").rglob("*.dir"))


@pytest.mark.slow
def test_a_stage_imports_the_projects_packages_and_is_told_to_depend_on_them(tmp_path):
    """A copy of the package is installed too, as after `pip install .`."""
    files = {"flat/__init__.py": "", "flat/a.py": "A = 1\n"}
    files |= {"src/nested/__init__.py": "", "src/nested/b.py": "import scipy\nB = 2\n"}
    project = repository(tmp_path / "lab", files)
    stagewise("init", ".", "--task=blank", *QUICK, cwd=project.root)
    imports = "from flat.a import A\nfrom nested.b import B\n\nprint('sum', A + B)\nimport torch\n"
    project.edit("stages/blank/task.py", "import torch\n", imports)
    write(tmp_path, {"site-packages/nested/__init__.py": "", "site-packages/nested/b.py": "B = 0"})
    installed = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path / "site-packages")])
    env = {"PYTHONPATH": installed}

    stopped = project.dvc("repro", "train", env=env, status=255)
    assert "add `flat` and `src/nested` to the deps of train and evaluate" in stopped.stderr
    project.edit("dvc.yaml", "- stages/train.py", "- stages/train.py\n      - flat\n      - src")
    assert "sum 3" in project.dvc("repro", "train", env=env).stdout
    assert "\nscipy==" in (project.root / "fingerprints/train.txt").read_text()
    script = "import stagewise; stagewise.load('lab/models/model.pt', project='lab')"
    assert "sum 3" in call(sys.executable, "-c", script, cwd=tmp_path, env=env).stdout


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"models/model.pt": "ours"}, "models/model.pt exists already, and `dvc repro` would"),
        ({"metrics/plots/a.png": "ours"}, "metrics/plots exists already"),
        ({"fingerprints/thumb.png": "ours"}, "fingerprints exists already"),
        ({"stages/ours.py": "", "dvc.yaml": ""}, "stages exists already"),
        ({"data/points/cities.csv": ""}, "data/points exists already"),
        ({"data/sources/a.txt": ""}, "data/sources exists already"),
        ({"data": "a file"}, "data is a link or a file"),
        ({"models.dvc": "outs: [{path: models}]"}, "models.dvc has DVC keep all of models"),
        ({"dvc.yaml": "stages:\n  train: {cmd: fit}\n"}, "has the stage train already"),
        ({"dvc.yaml": "stages:\n  fit: {cmd: fit, outs: [models]}\n"}, "the stage fit uses models"),
        ({"dvc.yaml": "stages:\n  zip: {cmd: zip, deps: [data]}\n"}, "the stage zip uses data"),
        ({"dvc.yaml": "stages: {fit: {cmd: fit}}\n"}, "`stages:` on a line of its own"),
        ({"dvc.yaml": "vars: [{seed: 1}]\n"}, "has seed among its vars"),
        ({"params.yaml": "seed: 1\ntrain: {}\n"}, "has the key seed, train already"),
        ({"params.yaml": '{"dpi": 300}'}, "keys cannot be added at its end"),
        ({".dvc/config": "[hydra]\n    enabled = True\n"}, "would overwrite params.yaml"),
        ({".dvc/config": "[core]\n    no_scm = True\n"}, "sets core.no_scm"),
        ({"requirements.txt": "NumPy==1.26.4"}, "has NumPy==1.26.4, and stagewise needs numpy"),
        ({"requirements.txt": "pandas<2"}, "has pandas<2, and stagewise pins pandas==3"),
        ({"requirements.txt": "six==1.0 \\\n  --hash=sha256:00"}, "gives hashes"),
    ],
)
def test_a_collision_is_refused_before_anything_is_written(tmp_path, files, cause):
    write(tmp_path, files)
    before = contents(tmp_path)
    message = refusal("init", ".", cwd=tmp_path)
    assert cause in message
    assert "stagewise init pipeline" in message
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("task", "pipeline"),
    [
        ("xpoint", "stages:\r\n    fit:\r\n        cmd: fit\r\nplots:\r\n- fit.csv"),
        ("tags", "\N{BYTE ORDER MARK}stages:  # none yet\nvars: [{dpi: 72}]\n"),
        ("blank", "# to do\n"),
        ("masks", "stages:\n fit: {cmd: fit}"),
        ("particles", "artifacts: {}\nstages:\n\n# first\n  fit:\n    cmd: |\n      fit\n"),
    ],
)
def test_a_joined_pipeline_means_what_its_two_parts_did(tmp_path, task, pipeline):
    write(tmp_path, {"dvc.yaml": pipeline})
    place, yaml = place_of(tmp_path), YAML(typ="safe")
    files = project_files(task, place)
    merged = Joining(place, files, (), (), None).merged_files()["dvc.yaml"]
    stock, users = yaml.load(files["dvc.yaml"]), yaml.load(pipeline) or {}
    stages = stock["stages"] | (users.get("stages") or {})
    assert yaml.load(merged) == stock | users | {"stages": stages}


def test_data_among_which_the_stages_would_write_is_refused(tmp_path):
    save_islands(tmp_path / "data/frame_1.npz")
    assert "would read data, and also write" in refusal("init", ".", "--data=data", cwd=tmp_path)


def test_uncommitted_work_is_never_committed(lab):
    write(lab.root, {"README.md": "draft", "notes.md": "staged", "params.yaml": "dpi: 72\n"})
    lab.git("add", "notes.md")
    assert "git add params.yaml" in join(lab).stderr
    assert lab.git("status", "--porcelain") == " M README.md\nA  notes.md\n M params.yaml\n"
    assert lab.git("show", "HEAD:params.yaml") == LAB["params.yaml"]


def test_no_file_of_a_folder_without_git_is_committed_or_hidden(tmp_path):
    write(tmp_path, {"data/a.csv": "1", "requirements.txt": "seaborn\n", "report.html": "ours"})
    stagewise("init", ".", "--task=blank", cwd=tmp_path)
    status = Project(tmp_path).git("status", "--porcelain")
    assert status == "?? data/a.csv\n?? report.html\n?? requirements.txt\n"


@pytest.mark.parametrize("has_git", [True, False])
def test_a_failure_half_way_undoes_everything(tmp_path, monkeypatch, has_git):
    def fail(_root):
        raise UserError("the disk is gone")

    repository(tmp_path, LAB) if has_git else write(tmp_path, LAB)
    before = contents(tmp_path)
    monkeypatch.setattr(init, "fingerprints", fail)
    for folder in (".", "new/below"):
        assert "the disk is gone" in refusal("init", folder, "--task=blank", cwd=tmp_path)
        assert contents(tmp_path) == before


def test_a_block_is_replaced_between_the_users_lines():
    text = with_block("above\r\n", "old\n") + "below\r\n"
    replaced = with_block(text, "new\nlines\n")
    assert replaced == text.replace("old\r\n", "new\r\nlines\r\n")
    assert block_of(replaced) == "new\nlines\n"
