import warnings

from PIL import Image

from stagewise.io import figures as pictures


def drawn(path, label):
    with warnings.catch_warnings(action="error"), pictures.chart(path, (2, 2), "") as axes:
        axes.set_xticks([0.5], [label])
    with Image.open(path) as picture:
        return picture.tobytes()


def test_letters_that_the_usual_font_lacks_come_from_another(tmp_path, capsys):
    # Of matplotlib's own fonts, only STIX has these two. Without it, both would be the same box.
    assert drawn(tmp_path / "a.png", "\u24b6") != drawn(tmp_path / "a.png", "\u24b7")
    assert not capsys.readouterr().err


def test_letters_that_no_font_has_get_one_note_and_no_raw_warning(tmp_path, capsys):
    pictures._note_boxes.cache_clear()
    for label in ("北京\U00030ede", "上海\U00030edd"):
        drawn(tmp_path / "a.png", label)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("note: pictures show boxes")
