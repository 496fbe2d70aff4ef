"""`stagewise report`."""

import os
import sys
from pathlib import Path

from stagewise.core.console import say
from stagewise.core.files import write_text
from stagewise.core.fold_paths import TEST, in_fold
from stagewise.core.metric_files import SAMPLES
from stagewise.report.comparison import Comparison
from stagewise.report.groups import side_named
from stagewise.report.markdown import render, summary, verdict
from stagewise.report.revision import require_project
from stagewise.report.samples import changed_samples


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
    # A CI job's output is likely to be posted, and the samples are the user's data.
    publish(comparison, html, "" if os.environ.get("CI") else _samples(comparison))
    if check:
        enforce(comparison)


def _samples(comparison: Comparison) -> str:
    """List the samples that changed, unless a side is the mean of several runs."""
    base, head = comparison.base, comparison.head
    if any(side.results and side.results.replicates for side in (base, head)):
        return ""
    paths = [SAMPLES]
    if comparison.by_folds:
        folds = dict.fromkeys([*base.params.get("folds", []), *head.params["folds"]])
        paths = [in_fold(Path(TEST), fold) / SAMPLES.name for fold in folds]
    text = changed_samples(base, head, paths)
    return text and f"#### Which samples changed\n\n{text}"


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
