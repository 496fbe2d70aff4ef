"""Small files that stand for huge ones, read under `ulimit -v`."""

import resource
import subprocess
import sys
import zipfile
from functools import partial

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy.io import savemat

from stagewise.core import memory
from tests.fields import save_islands
from tests.projects import in_this_process, refusal, script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
CAP = 4 * 10**9


def capped(folder, *arguments, status):
    """Run stagewise, which must stay under 500 MB, and give what it says."""
    # Not this process, whose peak a child would inherit.
    code = (
        "import resource as r, subprocess, sys; code = subprocess.call(sys.argv[1:]); "
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, sys.executable, "-m", *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        preexec_fn=partial(resource.setrlimit, resource.RLIMIT_AS, (CAP, CAP)),
    )
    assert done.returncode == status, done.stderr
    assert int(done.stdout.split()[-1]) < 500_000
    return done.stderr


def zeros_npz(path, size):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("psi.npy", "w") as member,
    ):
        header = {"descr": "|i1", "fortran_order": False, "shape": (size, size)}
        np.lib.format.write_array_header_1_0(member, header)
        member.writelines([bytes(size)] * size)


def virtual(path, shape, name="psi"):
    with h5py.File(path, "w") as file:
        file["small"] = np.ones((4,) * len(shape))
        layout = h5py.VirtualLayout(shape, "f8")
        layout[(slice(4),) * len(shape)] = h5py.VirtualSource(file["small"])
        file.create_virtual_dataset(name, layout)
        file["particle_type"] = 0


@pytest.mark.parametrize(
    ("name", "write", "size"),
    [
        ("a.npz", partial(zeros_npz, size=12_000), "12000×12000"),
        (
            "a.mat",
            lambda it: savemat(it, {"psi": np.zeros((12_000, 12_000), "f4")}, do_compression=True),
            "12000×12000",
        ),
        ("a.h5", partial(virtual, shape=(12_000, 12_000)), "12000×12000"),
        ("a.h5", partial(virtual, shape=(60_000, 60_000)), "60000×60000"),
        ("a.h5", partial(virtual, shape=(9_000, 10**6, 4), name="position"), "9000×1000000×4"),
    ],
)
def test_an_array_that_cannot_fit_is_refused_before_it_is_read(tmp_path, name, write, size):
    write(tmp_path / name)
    (line,) = capped(tmp_path, "stagewise", "convert", name, "out.h5", status=2).splitlines()
    assert line.startswith(f"error: {name}: ")
    assert size in line
    assert "GB of memory" in line


def test_the_limit_follows_the_memory_of_the_process(tmp_path, monkeypatch):
    virtual(tmp_path / "a.h5", (2000, 2000))
    capped(tmp_path, "stagewise", "convert", "a.h5", "out.h5", status=0)
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # of a container
        (tmp_path / name).write_text(str(10**8))
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    monkeypatch.setattr("psutil.swap_memory", lambda: type("Swap", (), {"total": 0}))
    assert "a frame of 2000×2000 needs at least 0.2 GB" in refusal("find", tmp_path / "a.h5")


def test_running_out_later_is_one_line_with_the_file(tmp_path, monkeypatch):
    save_islands(tmp_path / "a.npz")
    monkeypatch.setattr("stagewise.tasks.xpoint.labels.finder.nulls_of", lambda _: np.ones(2**57))
    (line,) = refusal("find", tmp_path / "a.npz").splitlines()
    assert line.startswith(f"error: {tmp_path / 'a.npz'}: ran out of memory")


def test_torchs_own_way_to_run_out_is_one_line_too():
    import torch

    said = in_this_process(lambda: torch.ones(2**57), status=2).stderr
    assert said.startswith("error: ran out of memory")


@pytest.mark.parametrize("stray", ["other sheet", "same sheet", "header", "merged", "diagonal"])
def test_a_workbook_costs_what_its_filled_cells_do(tmp_path, stray):
    rows = pd.DataFrame({"x": np.arange(60) / 7, "target": ["a", "b"] * 30})
    rows.to_excel(tmp_path / "a.xlsx", index=False)
    book = openpyxl.load_workbook(tmp_path / "a.xlsx")
    sheet = book.create_sheet("notes", 0) if stray == "other sheet" else book.active
    if stray == "merged":
        sheet["C2"] = "far"
        sheet.merged_cells.add("C2:XFD1048576")
    elif stray == "diagonal":
        for place in range(100, 16_000):
            sheet.cell(place, place, 1)
    else:
        sheet["XFD1" if stray == "header" else "XFD1048576"] = "far"
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "params.yaml").write_text(
        "format_version: 2\ntask: table\nconvert: {source: a.xlsx}"
    )
    said = capped(tmp_path, script("table.convert").__name__, status=2 * (stray == "diagonal"))
    assert ("are strewn over" if stray == "diagonal" else "42 train, 10 valid, 8 test") in said
