import fcntl
import functools
import importlib
import json
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.guide import follow_guide
from tests.lab import Lab
from tests.projects import HEATMAP, SMALL, script, stagewise
from tests.quiz import Quiz
from tests.toy_project import ToyProject

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Tests see none of the caller's settings. This comes before any test imports torch or stages.
CALLERS = (
    r"GIT_(?!SSL|EXEC).*|(DVC|GITHUB|GOMP|MASTER|MLFLOW|OMP|OPENAI|SLURM|TOY)_.*|(LOCAL_)?(RANK|WORLD_SIZE)"
    r"|STAGEWISE_(STARTER|RENDEZVOUS|SETTINGS)|PYTHON(DONTWRITEBYTECODE|WARNINGS)|TORCH|CI|COLUMNS|EMAIL|MAKE.*"
)
for name in filter(re.compile(CALLERS).fullmatch, list(os.environ)):
    del os.environ[name]
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, where more would only contend

QUICK_TASKS = "xpoint", "table"  # on which CI runs the whole contract of a task

# The tests start hundreds of short processes, which would spend a fifth of their time on collecting
# garbage among the objects that importing torch makes.
SELDOM_COLLECT = """
import atexit, gc
gc.set_threshold(200_000)
atexit.register(gc.freeze)
"""
# Each stage lists the modules that it really imported, for comparing with its fingerprint.
RECORD_IMPORTS = """
import atexit, pathlib, sys
PACKAGES = "stagewise", "torch"

def record():
    main = getattr(sys.modules["__main__"].__spec__, "name", "")
    if main.startswith("stages."):
        names = [main, *(name for name in sys.modules if name.split(".")[0] in PACKAGES)]
        pathlib.Path(__file__).with_name(main.split(".")[-1] + ".txt").write_text(" ".join(names))

atexit.register(record)
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Share the tests of trained projects among `make test`, `test-slow` and `acceptance`."""
    for item in items:
        task = getattr(item, "callspec", None) and item.callspec.params.get("task")
        is_costly = "trained" in item.fixturenames and task not in (None, *QUICK_TASKS)
        if is_costly and item.path.name == "test_tasks.py" and item.get_closest_marker("slow"):
            item.add_marker("acceptance")
        if is_costly or {"tagged", "collapsed", "marking"} & set(item.fixturenames):
            item.add_marker("slow")
        # The tests that share a module's fixture stay on one worker, so that it is made once.
        definitions = item._fixtureinfo.name2fixturedefs.values()
        is_shared = any(each[-1].scope == "module" for each in definitions)
        if is_shared and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _a_users_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        (site := tmp_path_factory.mktemp("site") / "sitecustomize.py").write_text(SELDOM_COLLECT)
        patch.setenv("PYTHONPATH", str(site.parent), prepend=os.pathsep)
        patch.setenv("DVC_NO_ANALYTICS", "1")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("dvc-site")))
        for level in ("GLOBAL", "SYSTEM"):
            patch.setenv(f"DVC_{level}_CONFIG_DIR", str(tmp_path_factory.mktemp("dvc-config")))
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        config = tmp_path_factory.mktemp("git") / "config"
        config.write_text("[user]\nname = Test\nemail = test@example.invalid\n")
        patch.setenv("GIT_CONFIG_GLOBAL", str(config))
        yield


@pytest.fixture(scope="session")
def outside():
    """The folder of files that stagewise did not write."""
    if not (folder := os.environ.get("STAGEWISE_TEST_DATA")):
        pytest.skip("STAGEWISE_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def trained(tmp_path_factory, worker_id):
    """By task, a small project after one real `dvc repro`, committed. Tests only read it."""
    base = tmp_path_factory.getbasetemp()
    shared = base if worker_id == "master" else base.parent

    def train(task):
        project, imports = ToyProject(shared / task / "project"), shared / task / "imports"
        if task == "guide":
            follow_guide(project.root)
        else:
            settings = SMALL.get(task, ())
            stagewise("init", project.root, "--task", task, *(f"--set={it}" for it in settings))
        imports.mkdir()
        (imports / "sitecustomize.py").write_text(SELDOM_COLLECT + RECORD_IMPORTS)
        project.imports = imports
        project.first_run = project.dvc("repro", env={"PYTHONPATH": str(imports)})
        project.commit()
        return project

    @functools.cache
    def own_copy(task):
        with (shared / f"{task}.pickle").open("a+b") as record:  # the first worker trains for all
            fcntl.flock(record, fcntl.LOCK_EX)
            record.seek(0)
            if not (saved := record.read()):
                record.write(saved := pickle.dumps(train(task)))
        return pickle.loads(saved).copy(tmp_path_factory.mktemp(task) / "project")

    return own_copy


@pytest.fixture(scope="session")
def tiny(trained):
    return trained("xpoint")


@pytest.fixture(scope="session")
def marking(tiny, tmp_path_factory):
    """The tiny project with a heatmap model."""
    project = tiny.copy(tmp_path_factory.mktemp("heatmap") / "project")
    for key, value in (HEATMAP | {"train.max_epochs": 8, "runtime.workers": 0}).items():
        project.set(key, value)
    project.run_here("train")
    return project


@pytest.fixture
def project(tiny, tmp_path):
    """A copy of the tiny project, to change."""
    return tiny.copy(tmp_path / "project")


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Runs a stage, such as `xpoint.label`, in this process, in `tmp_path`, with this section."""
    monkeypatch.chdir(tmp_path)

    def stage(name, **section):
        values = {"format_version": 2, name.split(".")[-1]: section}
        (tmp_path / "params.yaml").write_text(json.dumps(values))
        script(name).main()

    return stage


@pytest.fixture(scope="session")
def lab_template(tmp_path_factory):
    return Lab.create(tmp_path_factory.mktemp("lab") / "world")


@pytest.fixture
def lab(lab_template, tmp_path):
    return lab_template.copy(tmp_path / "world")


@pytest.fixture(scope="session")
def _quiz_template(tmp_path_factory):
    return Quiz.create(tmp_path_factory.mktemp("quiz") / "project")


@pytest.fixture
def quiz(_quiz_template, tmp_path):
    return Quiz(shutil.copytree(_quiz_template.root, tmp_path / "project"))
