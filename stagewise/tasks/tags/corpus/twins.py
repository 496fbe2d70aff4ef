"""When two documents are twins."""

from stagewise.core.splits import id_hash


def text_hash(text: str) -> int:
    """Hash a text to 64 bits, whatever its case and spacing."""
    return id_hash("".join(text.casefold().split()))
