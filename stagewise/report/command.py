"""`stagewise report`."""

import sys
from pathlib import Path

from stagewise.core.console import say
from stagewise.core.files import write_text
from stagewise.report.comparison import Comparison
from stagewise.report.groups import side_named
from stagewise.report.markdown import render, summary, verdict
from stagewise.report.revision import require_project


def report(
    base: str,
    head: str | None,
    html: Path | None,
    check: bool,
    accepts_new_test_data: bool = False,
    accepts_loss: bool = False,
) -> None:
    require_project()
    sides = side_named(base, with_data=False), side_named(head, with_data=True)
    comparison = Comparison(*sides, (), accepts_new_test_data, accepts_loss)
    publish(comparison, html)
    if check:
        enforce(comparison)


def publish(comparison: Comparison, html: Path | None, samples: str = "") -> None:
    if html:
        from stagewise.report.page import page  # matplotlib takes a second to import

        write_text(html, page(comparison))
        say(f"report: page → {html}")
    text = render(comparison, samples)
    if sys.stdout.isatty():  # which cannot fold the rest away
        rest = "`stagewise report | less`, or `--html FILE`, has all metrics and the method.\n"
        text = "\n\n".join(filter(None, [summary(comparison), samples, rest]))
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


def enforce(comparison: Comparison) -> None:
    if not comparison.passes:
        say(f"report: the check failed. {verdict(comparison)}")
        sys.exit(1)
