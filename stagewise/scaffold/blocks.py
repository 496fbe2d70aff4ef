"""The marked lines that stagewise owns in a file that it shares with the user.

requirements.txt, .gitignore and .dvcignore each have one such block.
"""

import re

BEGIN = "# >>> stagewise: an upgrade rewrites this block, so put your own lines outside it"
END = "# <<< stagewise"
BLOCK = re.compile(
    r"^# >>> stagewise\b.*?\n(?P<lines>.*?)^# <<< stagewise\b.*?(\n|\Z)", re.M | re.S
)


def block_of(text: str) -> str | None:
    """Return the lines between the marks, or None if the text has no block."""
    found = BLOCK.search(text)
    return found["lines"].replace("\r\n", "\n") if found else None


def without_block(text: str) -> str:
    """Return the user's own lines."""
    return BLOCK.sub("", text, count=1)


def with_block(text: str, lines: str) -> str:
    """Put these lines into the text's block, or into a new one at its end."""
    block = f"{BEGIN}\n{lines}{END}\n"
    if found := BLOCK.search(text):
        return text[: found.start()] + with_endings_of(text, block) + text[found.end() :]
    return appended(text, block)


def appended(text: str, lines: str) -> str:
    """Add lines after an empty one."""
    if not text or not lines:
        return text or lines
    gap = "\n" if text.endswith("\n") else "\n\n"
    return text + with_endings_of(text, gap + lines)


def with_endings_of(text: str, lines: str) -> str:
    """Give new lines the line endings of the text that they will join."""
    return lines.replace("\n", "\r\n") if "\r\n" in text else lines
