import warnings

import pytest
from PIL import Image, ImageSequence

from stagewise.core.console import UserError
from stagewise.io import figures


def drawn(path, label):
    with warnings.catch_warnings(action="error"), figures.chart(path, (2, 2), "") as axes:
        axes.set_xticks([0.5], [label])
    with Image.open(path) as picture:
        return picture.tobytes()


def test_letters_that_the_usual_font_lacks_come_from_another(tmp_path, capsys):
    # Of matplotlib's own fonts, only STIX has these two. Without it, both would be the same box.
    assert drawn(tmp_path / "a.png", "\u24b6") != drawn(tmp_path / "a.png", "\u24b7")
    assert not capsys.readouterr().err


def test_letters_that_no_font_has_get_one_note_and_no_raw_warning(tmp_path, capsys):
    figures._note_boxes.cache_clear()
    for label in ("北京\U00030ede", "上海\U00030edd"):
        drawn(tmp_path / "a.png", label)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("note: pictures show boxes")


def test_a_gif_has_each_picture_in_its_own_colours_and_at_the_size_of_the_first(tmp_path):
    colours = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
    with figures.filming(tmp_path / "a.gif", 3) as movie:
        for colour, size in zip(colours, [(20, 10), (20, 10), (10, 10)], strict=True):
            Image.new("RGB", size, colour).save(movie.next_picture())
    with Image.open(tmp_path / "a.gif") as gif:
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(gif)]
    assert [frame.getpixel((10, 5)) for frame in frames] == colours
    assert (frames[2].size, frames[2].getpixel((0, 5))) == ((20, 10), (255, 255, 255))
    assert list(tmp_path.iterdir()) == [tmp_path / "a.gif"]


def test_a_gif_too_long_for_memory_is_refused_after_its_first_picture(tmp_path):
    def film():
        with figures.filming(tmp_path / "a.gif", 10**9) as movie:
            Image.new("RGB", (1000, 1000)).save(movie.next_picture())
            movie.next_picture()

    with pytest.raises(UserError, match=r"a\.gif: .* 1,000,000\.0 GB .*; write an \.mp4"):
        film()
    assert not list(tmp_path.iterdir())
