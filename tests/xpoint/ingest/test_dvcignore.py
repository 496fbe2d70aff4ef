"""A run's folder on a scratch disk, as real DVC sees it."""

import re
import shutil

import h5py
import numpy as np
import openpmd_api
import pytest

from stagewise.tasks.xpoint.field.frame import Grid
from tests import writers
from tests.fields import save_islands
from tests.projects import REPO, Project, call, refusal, stages_run, stagewise
from tests.writers import Saved, Waves

HUGE = 2**40  # a sparse file that would take DVC hours to hash


def huge(path):
    with path.open("wb") as stream:
        stream.truncate(HUGE)


@pytest.fixture
def scratch(tmp_path):
    folder = tmp_path / "scratch" / "run 1"
    for number in (1, 2):
        save_islands(folder / f"fields/frame_{number}.npz")
        with h5py.File(folder / f"particles_{number}.h5", "w") as file:
            file["weight"] = [1.0, 2.0]
    huge(folder / "gem-elc_1.gkyl")
    huge(folder / "fields/core")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def linked(scratch, tmp_path):
    stagewise("init", tmp_path / "project", "--data", scratch)
    return Project(tmp_path / "project")


@pytest.mark.slow
def test_only_a_change_to_the_fields_reruns_anything(linked, scratch):
    assert "DVC" not in linked.dvc("repro", "convert").stderr
    (scratch / "slurm-7.out").write_text("step 100")
    (scratch / "fields/run.log").write_text("step 100")
    shutil.copy(scratch / "particles_1.h5", scratch / "particles_10.h5")
    assert stages_run(linked.dvc("repro", "convert")) == []
    save_islands(scratch / "fields/frame_3.npz")
    done = linked.dvc("repro", "convert")
    assert stages_run(done) == ["convert"]
    assert "3 frames of 1 run" in done.stderr


@pytest.mark.parametrize(
    "write",
    [
        writers.adios,
        writers.hdf5,
        *(
            pytest.param(write, marks=pytest.mark.acceptance)
            for write in (writers.vtk, writers.npy)
        ),
    ],
)
def test_dvc_sees_frames_of_any_kind_and_no_dump_of_particles(tmp_path, write):
    def dump(number):
        (run / "ions").mkdir(exist_ok=True)
        for name in (f"ions/run_{number}.bp", f"electrons_{number}.h5"):
            series = openpmd_api.Series(str(run / name), openpmd_api.Access.create)
            series.iterations[number].time = 1.0
            series.close()
        np.save(run / f"ions/weights{number}.npy", np.ones(9))
        (run / f"ions/e.{number}.vtk").write_text("# vtk DataFile\n\nASCII\nDATASET POLYDATA\n")

    (run := tmp_path / "run").mkdir()
    write(run, Saved(Waves(0, Grid((40, 32)))))
    dump(1)
    stagewise("init", tmp_path / "project", "--data", run)
    project = Project(tmp_path / "project")
    assert "DVC" not in project.dvc("repro", "convert").stderr
    dump(20)
    huge(run / "particles_final.nc")
    assert "convert" not in project.stale()
    write(run, Saved(Waves(1, Grid((40, 32)))))
    assert "convert" in project.stale()


def test_init_refuses_a_folder_whose_plane_is_in_doubt(tmp_path):
    save_islands(tmp_path / "run/f_1.npz", y=0.0, z=np.arange(40))
    assert "--plane" in refusal("init", tmp_path / "project", "--data", tmp_path / "run")


@pytest.mark.parametrize(
    ("arrays", "answer"),
    [
        ({"psi": np.tri(8)}, "convert.order: yx"),
        (dict.fromkeys(["bx", "by", "bz"], np.ones((5, 8, 6))), "convert.names: bx=bx,by=by"),
    ],
)
def test_init_asks_what_convert_would_and_still_writes_the_project(tmp_path, arrays, answer):
    (tmp_path / "run").mkdir()
    np.savez(tmp_path / "run/f_1.npz", **arrays)
    assert answer in stagewise("init", tmp_path / "project", "--data", tmp_path / "run").stderr
    project = Project(tmp_path / "project")
    assert answer in project.run_here("xpoint.convert", status=2).stderr
    project.set(*answer.split(": "))
    assert "of 1 run" in project.run_here("xpoint.convert").stderr


@pytest.mark.slow
def test_an_adios_container_may_be_the_source_itself(tmp_path):
    writers.openpmd(tmp_path, Saved(Waves(0, Grid((40, 32)))), "run.bp", steps=(7, 14))
    stagewise("init", tmp_path / "project", "--data", tmp_path / "run.bp")
    project = Project(tmp_path / "project")
    assert "openpmd-api==" in (project.root / "requirements.txt").read_text()
    assert "2 frames of 1 run" in project.dvc("repro", "convert").stderr
    writers.openpmd(tmp_path, Saved(Waves(1, Grid((40, 32)))), "run.bp", steps=(7, 14))
    assert "convert" in project.stale()


@pytest.mark.acceptance
def test_a_project_on_openpmd_files_runs_to_its_end(tmp_path):
    for seed in range(3):
        saved = Saved(Waves(seed, Grid((64, 48))), "xz", swapped=True, staggered=True)
        writers.openpmd(tmp_path / f"runs/{seed}", saved, steps=(7, 14))
    small = "--set=patchify.size=24", "--set=patchify.max_patches=64", "--set=convert.sample=rho"
    stagewise("init", tmp_path / "project", "--data", tmp_path / "runs", *small)
    project = Project(tmp_path / "project")
    project.dvc("repro")
    assert project.json("metrics/eval.json")["f1"] == 1


@pytest.mark.slow
def test_an_experiment_in_a_copy_follows_the_link_and_shares_a_cache_on_scratch(linked, tmp_path):
    linked.dvc("cache", "dir", "--local", tmp_path / "scratch/cache")
    linked.dvc("config", "--local", "cache.type", "symlink")
    in_the_copy = stages_run(linked.dvc("exp", "run", "--temp", "label"))
    assert in_the_copy == ["fingerprint", "convert", "label"]
    assert set(stages_run(linked.dvc("repro", "label"))) <= {"fingerprint"}
    frames = linked.root / "data/frames.h5"
    cached, contents = frames.resolve(), frames.read_bytes()
    assert cached.is_relative_to(tmp_path / "scratch/cache")
    linked.set("convert.frames", "2")
    linked.run_here("xpoint.convert")  # without DVC, which would first remove the link
    assert cached.read_bytes() == contents != frames.read_bytes()
    assert "1 frame of 1 run" in linked.dvc("repro", "convert").stderr


def test_convert_stops_at_what_dvc_cannot_see_and_says_what_it_hashes_in_vain(
    linked, scratch, tmp_path
):
    save_islands(tmp_path / "elsewhere/frame_1.npz")
    (scratch / "second").symlink_to(tmp_path / "elsewhere")
    with (linked.root / ".dvcignore").open("a") as rules:
        rules.write("frame_2.npz\n")
    said = linked.run_here("xpoint.convert", status=2)
    assert "a change to data/source/fields/frame_2.npz, which .dvcignore hides" in said.stderr
    with (linked.root / ".dvcignore").open("a") as rules:
        rules.write(re.search(r"add (\S+) at its end", said.stderr)[1])
    said = linked.run_here("xpoint.convert", status=2)
    assert "a change in data/source/second," in said.stderr
    assert not (linked.root / "data/frames.h5").exists()
    call("sh", "-c", said.stderr.rpartition(":  ")[2], cwd=linked.root)
    assert "3 frames of 2 runs" in linked.dvc("repro", "convert").stderr
    save_islands(tmp_path / "elsewhere/frame_1.npz", a=1)
    assert "convert" in linked.stale()
    linked.set("convert.source", str(scratch))
    assert "DVC also hashes 4 files of 2199.0 GB" in linked.run_here("xpoint.convert").stderr


def test_git_takes_a_link_to_data_and_never_the_data(linked):
    assert "openpmd" not in (linked.root / "requirements.txt").read_text()
    assert "data/source" in linked.git("ls-files").split()
    save_islands(linked.root / "data/source_b/frame_1.npz")
    save_islands(linked.root / "data/source.npz")
    assert call("git", "status", "--porcelain", cwd=linked.root).stdout == ""
    assert (linked.root / ".dvcignore").read_text().startswith((REPO / ".dvcignore").read_text())
