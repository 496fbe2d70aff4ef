"""Ranges of frame numbers, as users write them."""

import re


def frame_range(text: str) -> range:
    """Parse `5`, `2-10`, `2-` or `-10`, both ends included."""
    match = re.fullmatch(r"(\d*)\s*(-?)\s*(\d*)", text.strip())
    if not match or not (match[1] or match[3]) or (match[3] and not match[2]):
        raise ValueError("a range of frames looks like 2-10, 2-, -10 or 5")
    last = match[3] if match[2] else match[1]
    numbers = range(int(match[1] or 0), int(last) + 1 if last else 2**62)
    if not numbers:
        raise ValueError("the range ends before it starts")
    return numbers
