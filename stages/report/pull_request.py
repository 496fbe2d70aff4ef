"""Report on a pull request, and exit 1 if its check fails. The workflow runs this; so can you."""

from stagewise import run
from stagewise.report.pull_request import main

if __name__ == "__main__":
    run(main)
