"""Text as it comes in from a file or a stream, and as it goes out to a terminal."""

import io


def decode_text(data: bytes) -> str:
    """Decode UTF-8, less any byte-order mark, with one kind of line end. Anything else raises `UnicodeError`."""
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    if "\0" in text:
        raise UnicodeError("it holds null bytes, as UTF-16 and binary files do")
    return text


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise break a table's rows or command a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
