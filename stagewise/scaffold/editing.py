"""Changing a user's text files, and leaving every other character as the user typed it."""

import difflib
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from stagewise.pipeline.programs import GitError, git_bytes
from stagewise.scaffold.params_file import inline

BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"
BLANK = re.compile(r"@([A-Z]+)@")


def decoded(data: bytes) -> str:
    """Turn bytes into text with plain line ends, which `encoded` can turn back."""
    return data.decode(errors="surrogateescape").removeprefix(BOM).replace("\r\n", "\n")


def encoded(text: str, like: bytes = b"") -> bytes:
    """Turn text into bytes with the line ends and byte order mark of `like`."""
    mark = BOM if like.startswith(BOM.encode()) else ""
    line_end = "\r\n" if b"\r\n" in like else "\n"
    return (mark + text.replace("\n", line_end)).encode(errors="surrogateescape")


def read_text(path: str | Path) -> str:
    """Read a file as `decoded` does. One that is absent is empty."""
    return decoded(Path(path).read_bytes()) if Path(path).is_file() else ""


def blanks_in(template: str, text: str) -> dict[str, str]:
    """Find the values that a file has where its template has blanks, such as `@TASK@`."""
    values: dict[str, str] = {}
    for line in template.splitlines():
        if names := BLANK.findall(line):
            found = re.search(f"^{BLANK.sub('(.*?)', re.escape(line))}$", text, re.MULTILINE)
            values |= zip(names, found.groups(), strict=True) if found else {}
    return values


def filled(template: str, values: Mapping[str, str]) -> str:
    return BLANK.sub(lambda blank: values.get(blank[1], blank[0]), template)


def merged(base: str, edited: str, new: str) -> str | None:
    """Carry the edits of `base` over to `new`. Return None if both change the same lines."""
    if base in (edited, new):
        return new if base == edited else edited
    with TemporaryDirectory() as folder:
        for name, text in {"edited": edited, "base": base, "new": new}.items():
            Path(folder, name).write_bytes(encoded(text))
        try:
            return decoded(
                git_bytes(Path(folder), "merge-file", "--stdout", "edited", "base", "new")
            )
        except GitError:
            return None


def diff(before: str, after: str) -> str:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), n=1, lineterm="")
    return textwrap.indent("\n".join(list(lines)[2:]), "    ")


def with_value(text: str, path: Sequence[str], value: Any) -> str:
    """Set the value at a path of keys, such as `["train", "lr"]`, and add keys that are absent."""
    *above, key = path
    if node := _node(text, path):
        start, end = node.start_mark.index, _end(node)
        if anchor := re.match(r"&\S+\s+", text[start:end]):
            start += anchor.end()
        if start == end:  # nothing follows the key, and the parser gives no place for that
            start = end = text.index(":", _entries(_node(text, above))[key][0].end_mark.index) + 1
            return f"{text[:start]} {inline(value)}{text[end:]}"
        return text[:start] + inline(value) + text[end:]
    if not isinstance(_node(text, above), MappingNode):
        return with_value(text, above, {key: value})
    return with_entry(text, above, f"{key}: {inline(value)}")


def with_entry(text: str, path: Sequence[str], entry: str, first: bool = False) -> str:
    """Add `key: value`, which may have several lines, to the mapping at `path`."""
    node = _node(text, path)
    if node.flow_style:
        start = text.index("{", node.start_mark.index) + 1
        one_line = inline(YAML(typ="safe", pure=True).load(entry))[1:-1]
        return text[:start] + one_line + (", " if node.value else "") + text[start:]
    lines = text.removesuffix("\n").split("\n")
    first_key = node.value[0][0].start_mark
    if first:
        place = first_key.line
        while place and lines[place - 1].lstrip().startswith("#"):  # which belongs to that key
            place -= 1
    else:
        place = text[: _end(node)].rstrip().count("\n") + 1
    lines.insert(place, textwrap.indent(entry, " " * first_key.column))
    return "\n".join(lines) + "\n"


def with_items(text: str, path: Sequence[str], items: Sequence[Any]) -> str:
    """Set the list at `path`. If each item has a line, the lines of those that stay are kept."""
    node = _node(text, path)
    if not isinstance(node, SequenceNode) or node.flow_style or not items:
        return with_value(text, path, list(items))
    lines = text.split("\n")
    indent = re.sub(r"-.*", "", lines[node.value[0].start_mark.line])
    present = YAML(typ="safe", pure=True).constructor.construct_document(node)
    place = text[: _end(node)].count("\n") + 1
    lines[place:place] = [f"{indent}- {inline(item)}" for item in items if item not in present]
    for item, value in reversed(list(zip(node.value, present, strict=True))):
        if value not in items:
            comment = lines[item.end_mark.line][item.end_mark.column :].strip()
            kept = [indent + comment] if comment else []
            lines[item.start_mark.line : item.end_mark.line + 1] = kept
    return "\n".join(lines)


def _node(text: str, path: Sequence[str]) -> Any:
    node = YAML(typ="safe", pure=True).compose(text)
    for key in path:
        _, node = _entries(node).get(key, (None, None))
    return node


def _entries(node: Any) -> dict[str, Any]:
    pairs = node.value if isinstance(node, MappingNode) else ()
    return {key.value: (key, value) for key, value in pairs}


def _end(node: Any) -> int:
    """Find where a value's own text ends. The parser counts the comments after a block to it."""
    if isinstance(node, ScalarNode) or node.flow_style:
        return int(node.end_mark.index)
    if isinstance(node, SequenceNode):
        return max(map(_end, node.value))
    # An alias has the place of its anchor, and an empty value that of whatever comes next.
    return max(
        max(key.end_mark.index, _end(value) if value.value else 0) for key, value in node.value
    )
