"""Write a synthetic table of made-up customers, some of whom leave."""

from stagewise import run, say
from stagewise.core import params
from stagewise.core.console import counted
from stagewise.core.files import atomic_file
from stagewise.tasks.table.rows import SIMULATED
from stagewise.tasks.table.simulate import Simulate, customers


def main() -> None:
    settings = params.load("simulate", Simulate)
    with atomic_file(SIMULATED) as draft:
        customers(settings).to_csv(draft, index=False, lineterminator="\n")
    say(f"simulate: {counted(settings.rows, 'synthetic row')} → {SIMULATED}")


if __name__ == "__main__":
    run(main)
