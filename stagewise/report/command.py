"""`stagewise report`."""

import sys
from pathlib import Path

from stagewise.core.console import say
from stagewise.core.files import write_text
from stagewise.report.comparison import Comparison
from stagewise.report.markdown import render, verdict
from stagewise.report.results import read_side
from stagewise.report.revision import committed, require_project, working_tree


def report(
    base: str,
    head: str | None,
    html: Path | None,
    check: bool,
    accept: bool = False,
    accept_loss: bool = False,
) -> None:
    require_project()
    revisions = committed(base), working_tree() if head is None else committed(head)
    comparison = Comparison(
        read_side(revisions[0]), read_side(revisions[1], with_data=True), (), accept
    )
    publish(comparison, html)
    if check:
        enforce(comparison)


def publish(comparison: Comparison, html: Path | None) -> None:
    if html:
        from stagewise.report.page import page  # matplotlib takes a second to import

        write_text(html, page(comparison))
        say(f"report: page → {html}")
    sys.stdout.buffer.write(render(comparison).encode())
    sys.stdout.flush()


def enforce(comparison: Comparison) -> None:
    if not comparison.passes:
        say(f"report: the check failed. {verdict(comparison)}")
        sys.exit(1)
