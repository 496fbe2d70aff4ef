"""`stagewise --help` against importing torch."""

import sys

from benchmarks.measuring import ROUNDS, STAGEWISE, measure, middle, scratch


def main() -> None:
    commands = [*STAGEWISE, "--help"], [sys.executable, "-c", "import torch"]
    with scratch() as folder:
        rounds = [[measure(it, folder).seconds for it in commands] for _ in range(1 + ROUNDS)]
    ratios = [ours / theirs for ours, theirs in rounds[1:]]  # the first fills the disk's cache
    print(f"--help takes {rounds[-1][0]:.2f} s: {middle(ratios)} of the time to import torch")


if __name__ == "__main__":
    main()
