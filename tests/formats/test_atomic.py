import os
import sys

import pytest

from stagewise.core.files import HOST, atomic_folder, transaction, write_text
from tests.projects import call


def test_a_folder_is_replaced_whole_or_left_as_it_was(tmp_path):
    def fill(name, fails):
        with atomic_folder(tmp_path / "out") as draft:
            (draft / name).touch()
            if fails:
                raise KeyboardInterrupt

    fill("first", fails=False)
    fill("second", fails=False)
    with pytest.raises(KeyboardInterrupt):
        fill("third", fails=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["out", "second"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_text() == "new"


def killed(folder, code):
    """Run code that ends as by kill -9 where it calls `die`."""
    start = (
        "import os, pathlib, shutil\nfrom stagewise.core.files import *\n"
        "out, die = pathlib.Path('out'), lambda *_, **__: os.kill(os.getpid(), 9)\n"
    )
    call(sys.executable, "-c", start + code, cwd=folder, status=-9)


@pytest.mark.parametrize("kind", ["atomic_file", "atomic_folder", "scratch_folder"])
def test_the_next_writer_in_a_folder_clears_away_a_killed_ones_draft(tmp_path, kind):
    killed(tmp_path, f"with {kind}(out): die()")
    assert len(list(tmp_path.glob(".out.*.partial"))) == 1
    write_text(tmp_path / "other", "")
    assert os.listdir(tmp_path) == ["other"]


def test_drafts_that_may_be_in_use_stay(tmp_path):
    gone = 2**22 + 1  # above any process id
    kept = [f".out.{HOST}-{os.getppid()}.partial", f".other.0000beef-{gone}.partial", ".a.partial"]
    for name in (*kept, f".out.{gone}.partial", f".out.0000beef-{gone}.partial"):
        (tmp_path / name).touch()
    write_text(tmp_path / "out", "")
    assert set(os.listdir(tmp_path)) == {"out", *kept}


def test_a_kill_while_the_old_folder_is_deleted_leaves_the_new_one_whole(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").touch()
    code = "with atomic_folder(out) as draft: (draft / 'new').touch(); shutil.rmtree = die"
    killed(tmp_path, code)
    assert os.listdir(tmp_path / "out") == ["new"]
    write_text(tmp_path / "other", "")
    assert set(os.listdir(tmp_path)) == {"out", "other"}


def test_files_that_are_written_together_appear_at_the_end(tmp_path):
    with transaction():
        write_text(tmp_path / "a", "new")
        assert not (tmp_path / "a").exists()
    assert (tmp_path / "a").read_text() == "new"
