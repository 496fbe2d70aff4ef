import pytest

from stages.formats.files.atomic import atomic_folder, write_text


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
