"""A comparison as one HTML page that needs no network and runs no script."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from html import escape

from markdown_it import MarkdownIt

from stages.engine.metric_files import PLOTS
from stages.report.comparison import Comparison
from stages.report.curves import curve_pictures
from stages.report.markdown import render
from stages.report.revision import Revision

SHOWN = (".png", ".gif")
HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  body { max-width: 90rem; margin: 0 auto; padding: 1rem; font: 1rem/1.5 system-ui, sans-serif;
         color: #1f2328; background: white; overflow-wrap: anywhere }
  h3 { font-size: 1.5rem; margin: .5rem 0 }
  h4 { font-size: 1.1rem; margin: 2rem 0 .25rem; border-bottom: 1px solid #d1d9e0 }
  ul { max-width: 60rem; padding-left: 1.2rem }
  code { font-size: .9em; background: #f0f2f4; padding: .1em .3em; border-radius: .25em }
  table { display: block; overflow-x: auto; border-collapse: collapse; white-space: nowrap;
          font-variant-numeric: tabular-nums }
  th, td { padding: .2rem .7rem; border-bottom: 1px solid #d1d9e0; text-align: left }
  .pair { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem }
  figure { margin: 0; min-width: 0 }
  figcaption, .absent { color: #59636e }
  img { max-width: 100% }
  @media (max-width: 50rem) {  /* a metric takes two lines, so that its verdict is in sight */
    .pair { grid-template-columns: 1fr }
    table, thead, tbody { display: block; font-size: .8rem; white-space: normal }
    tr { display: grid; grid-template-columns: 3fr 3fr 4fr 8fr; border-bottom: 1px solid #d1d9e0 }
    th, td { padding: .1rem 0; border: 0; white-space: nowrap }
    tr > :nth-child(1) { grid-area: 1 / 1 / 2 / 4 }
    tr > :nth-child(6) { grid-area: 1 / 4; text-align: right }
    tr > :not(:nth-child(1), :nth-child(6)) { grid-row: 2; overflow: hidden }
  }
</style>
"""


def page(comparison: Comparison) -> str:
    sides = comparison.base.revision, comparison.head.revision
    names = [escape(side.name) for side in sides]
    converter = MarkdownIt("commonmark", {"html": False}).enable("table")
    curves = _sections(curve_pictures(*sides), names)
    return "\n".join(
        [
            f"{HEAD}<title>{' → '.join(names)}</title>",
            converter.render(render(comparison)),
            _sections(_saved_pictures(sides), names),
            curves and f"<p class=absent>In the curves, grey is the other side.</p>\n{curves}",
            "</html>\n",
        ]
    )


def _saved_pictures(sides: Sequence[Revision]) -> dict[str, list[bytes | None]]:
    paths = sorted({path for side in sides for path in side.below(PLOTS) if path.suffix in SHOWN})
    return {
        path.relative_to(PLOTS).as_posix(): [
            side.read(path) if path in side.files else None for side in sides
        ]
        for path in paths
    }


def _sections(pictures: Mapping[str, Sequence[bytes | None]], names: Sequence[str]) -> str:
    sections = []
    for title, pair in pictures.items():
        figures = "".join(
            f"<figure><figcaption>{name}</figcaption>{_image(picture, escape(title))}</figure>"
            for name, picture in zip(names, pair, strict=True)
        )
        sections.append(f"<h4>{escape(title)}</h4>\n<div class=pair>{figures}</div>")
    return "\n".join(sections)


def _image(picture: bytes | None, title: str) -> str:
    if picture is None:
        return "<p class=absent>This side has none.</p>"
    kind = "gif" if picture.startswith(b"GIF") else "png"
    return f'<img alt="{title}" src="data:image/{kind};base64,{b64encode(picture).decode()}">'
