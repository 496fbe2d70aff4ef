"""Sorting names as people do."""

from natsort import natsort_keygen, ns

_natural = natsort_keygen(alg=ns.FLOAT)


def natural_key(name: str) -> tuple[object, str]:
    """Sort `frame_2` before `frame_10`, and `t0.25` before `t0.5`."""
    return _natural(name), name
