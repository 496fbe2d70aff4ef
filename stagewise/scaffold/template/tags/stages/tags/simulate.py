"""Write a synthetic corpus in allMeSH's layout: made-up words, of which each tag has a few."""

from stagewise import run, say
from stagewise.core import params
from stagewise.core.console import counted
from stagewise.tasks.tags.corpus import SIMULATED
from stagewise.tasks.tags.simulate import Simulate, write_corpus


def main() -> None:
    settings = params.load("simulate", Simulate)
    write_corpus(SIMULATED, settings)
    say(f"simulate: {counted(settings.documents, 'synthetic document')} → {SIMULATED}")


if __name__ == "__main__":
    run(main)
