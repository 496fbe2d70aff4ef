import re
from pathlib import Path

import numpy as np
import pytest

from stagewise.core.console import UserError
from stagewise.tasks.xpoint.augmentation import noisy_field
from stagewise.tasks.xpoint.field.paths import LABELS, RECORDS
from stagewise.tasks.xpoint.field.points import read_labels
from tests.fields import box, islands, mesh, save_cache, save_islands
from tests.projects import stagewise, table


@pytest.fixture
def labelled(stage):
    """Labels two runs of two frames from a table's text."""
    for name in ("a/f1", "a/f2", "b/f1", "b/f3"):
        save_islands(Path(f"in/{name}.npz"))
    stage("xpoint.convert", source="in")

    def labelled(text, encoding="utf-8"):
        Path("own.csv").write_text(text, encoding)
        stage("xpoint.label", points="own.csv")
        return {key: points.tolist() for key, points in read_labels(LABELS).items()}

    return labelled


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("file,kind,i,j\na/f2.npz,X,3.5,7\na/f2.npz,O,1,1\n", "utf-8"),
        ("My points\r\n\r\n File ;I;J\r\nf2;3,5;7\r\n;;\r\n", "utf-8-sig"),
        ('file, i, j, note\n# one, two, three, four, five\n"f2"  , 3.5, 7, "a" \n', "utf-8"),
        ("run\tframe\ti\tj\na\t2\t3.5\t7\n", "utf-16"),
        ("# frame i j\n2.0e0 3.5 7\n2 3.5 7\n", "utf-8"),
        ("file,i,j,note\nC:\\sims\\a\\f2.npz,3.5,7,größer\n", "cp1252"),
        (f"frame,x (m),y (m)\n2,{3.5 * 2 * np.pi / 48},{7 * 2 * np.pi / 40}\n", "utf-8"),
    ],
)
def test_own_points_are_read_as_people_save_them(labelled, capsys, text, encoding):
    assert labelled(text, encoding) == {("a", 2): [[3.5, 7]]}
    assert "left out 3 frames that your points omit" in capsys.readouterr().err


def test_the_output_of_find_gives_the_finders_labels(labelled, stage):
    from_table = labelled(stagewise("find", "in").stdout)
    stage("xpoint.label")
    assert from_table == {key: points.tolist() for key, points in read_labels(LABELS).items()}
    assert [len(points) for points in from_table.values()] == [2] * 4


def test_a_table_in_the_default_folder_replaces_the_finder(labelled, stage):
    Path("data/points").mkdir()
    Path("data/points/mine.csv").write_text("frame,kind,i,j\n3,X,1,2\n2,O,5,5\n9,X,1,1")
    stage("xpoint.label")
    assert {key: len(points) for key, points in read_labels(LABELS).items()} == {
        ("a", 2): 0,
        ("b", 3): 1,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,i,j\nf1.npz,1,1", ", line 2: could be frame 1 of a, frame 1 of b"),
        ("frame,i,j\n2,1,1\n2,one,1", ", line 3: i is 'one', which is not a number"),
        ("frame,i,j\n2,500,1", ", line 2: the point at index [500, 1] is outside the grid"),
        ("frame,kind,i,j\n2,saddle,1,1", ", line 2: kind is 'saddle'"),
        ("frame,i,j,x,y\n2,1,1,3,3", ", line 2: i, j and x, y are different places"),
        ("frame,i,j\n2,1,5,1,5", ", line 2: has 5 cells under 3 columns"),
        ("frame,row,column\n2,1,1", ": found no header line with the columns i and j"),
        ("file,i,j\nother.npz,1,1", ": has no points for the converted frames"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(labelled, text, message):
    with pytest.raises(UserError, match=re.escape(f"own.csv{message}")):
        labelled(text)
    assert not LABELS.exists()


def test_a_caches_points_are_the_middles_of_its_cells(stage):
    save_cache(Path("cache/a"), 5, box(40, 40), [[1, 24], [21, 4]])
    save_cache(Path("cache/b"), 5, box(40, 40), np.empty((0, 2), int))
    stage("xpoint.convert", source="cache")
    stage("xpoint.label", points="cache")
    labels = {key: points.tolist() for key, points in read_labels(LABELS).items()}
    assert labels == {("a", 5): [[1.5, 24.5], [21.5, 4.5]], ("b", 5): []}


def test_data_without_x_points_is_refused(stage):
    np.savez("uniform.npz", bx=np.ones((8, 8)), by=np.ones((8, 8)))
    stage("xpoint.convert", source="uniform.npz")
    with pytest.raises(UserError, match="no X-points in its 1 frame"):
        stage("xpoint.label")
    assert not LABELS.exists()


def test_psi_at_a_point_on_the_seam_allows_for_the_mean_field(stage):
    x, y = mesh(box())
    shift = -0.06 - np.arcsin(0.5)  # puts nulls at x = 2π − 0.06
    np.savez("a.npz", psi=np.cos(x - shift) + 0.5 * x + np.cos(y), x=x, y=y)
    stage("xpoint.convert", source="a.npz")
    stage("xpoint.label")
    rows = table((LABELS / "points.csv").read_text())
    x, y, psi = (np.array([float(row[name]) for row in rows]) for name in ("x", "y", "psi"))
    assert x.max() > box().axis(0)[-1]
    np.testing.assert_allclose(psi, np.cos(x - shift) + 0.5 * x + np.cos(y), atol=0.01)


def test_another_runs_points_for_frames_of_the_same_name_are_left_out(stage):
    save_islands(Path("in/a/f1.npz"))
    stage("xpoint.convert", source="in/a")
    Path("own.csv").write_text("file,i,j\na/f1.npz,1,1\nb/f1.npz,2,2")
    stage("xpoint.label", points="own.csv")
    assert read_labels(LABELS)["a", 1].tolist() == [[1, 1]]
    Path("own.csv").write_text("file,i,j\nb/f1.npz,1,1\nc/f1.npz,2,2")
    with pytest.raises(UserError, match="the points of b, c all fit the frames of a"):
        stage("xpoint.label", points="own.csv")


def test_a_row_without_a_position_labels_its_frame_as_empty(labelled):
    assert labelled("frame,i,j\n2,1,1\n3,,") == {("a", 2): [[1, 1]], ("b", 3): []}


def test_a_file_in_the_default_folder_is_never_ignored(labelled, stage):
    Path("data/points").mkdir()
    Path("data/points/mine.xlsx").touch()
    with pytest.raises(UserError, match="holds no table of points"):
        stage("xpoint.label")


@pytest.mark.parametrize("share", [0, 0.1])
def test_the_summary_says_whether_noise_was_taken_off(stage, capsys, share):
    field = islands(box(192, 192))
    bx, by = noisy_field(field["bx"], field["by"], share, np.random.default_rng(0))
    np.savez("a.npz", bx=bx, by=by)
    stage("xpoint.convert", source="a.npz")
    stage("xpoint.label")
    assert ("took noise off 1 frame" in capsys.readouterr().err) == bool(share)
    assert len(read_labels(LABELS)["a", 0]) == 2


def test_records_are_gathered_and_a_broken_json_file_is_passed_over_whole(stage, capsys):
    save_islands(Path("in/f1.npz"))
    Path("in/a.json").write_text('[{"a": 1}, {"rate": oops}]')
    Path("in/b.json").write_text('[{"b": 1}, {"b": 2}]')
    stage("xpoint.convert", source="in")
    assert RECORDS.read_text() == '{"b": 1}\n{"b": 2}\n'
    assert "passed over in/a.json, line 1: broken JSON" in capsys.readouterr().err
