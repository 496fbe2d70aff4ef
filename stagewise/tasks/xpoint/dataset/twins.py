"""Frames that hold the same field, such as those of a run that was copied under another name."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from stagewise.core.console import counted, listed, note
from stagewise.core.splits import Split, Twins
from stagewise.tasks.xpoint.dataset.split import Runs, Unit
from stagewise.tasks.xpoint.field.store import FrameStore, Key

Digests = Mapping[Key, bytes]


def field_digests(store: FrameStore, keys: Iterable[Key]) -> Digests:
    def digest(key: Key) -> bytes:
        stored, hashed = store.runs[key[0]], hashlib.sha256()
        for component in stored.field:
            hashed.update(component[list(stored.files).index(key[1])])
        return hashed.digest()

    return {key: digest(key) for key in keys}


def without_twins(runs: Runs, digests: Digests) -> Runs:
    """Keep each field once, in the longest run that has it."""
    owners: dict[bytes, Key] = {}
    for run in sorted(runs, key=lambda it: -len(runs[it])):
        for number in runs[run]:
            owners.setdefault(digests[run, number], (run, number))
    if twins := [key for key, digest in digests.items() if owners[digest] != key]:
        (run, number), where = owners[digests[twins[0]]], listed(dict(twins))
        note(
            f"left out {counted(len(twins), 'frame')} of {where}, whose fields are there already: "
            f"{twins[0][0]}:{twins[0][1]} is {run}:{number} (patchify.drop_twins)"
        )
    kept = {run: [it for it in runs[run] if owners[digests[run, it]] == (run, it)] for run in runs}
    return {run: frames for run, frames in kept.items() if frames}


def with_twins_counted(
    units: Mapping[Split, list[Unit]], digests: Digests
) -> dict[Split, list[Unit]]:
    trained = {digests[unit.run, number] for unit in units["train"] for number in unit.frames}

    def with_count(unit: Unit) -> Unit:
        return replace(unit, twins=sum(digests[unit.run, it] in trained for it in unit.frames))

    return {
        split: own if split == "train" else list(map(with_count, own))
        for split, own in units.items()
    }


def twin_shares(valid: Sequence[Unit], test: Sequence[Unit]) -> Twins:
    def share(units: Sequence[Unit]) -> float:
        return sum(it.twins for it in units) / sum(len(it.frames) for it in units)

    return Twins(share(valid), share(test))
