"""Decoding text from files and streams, and making text safe to print on a terminal."""

import io


def decode_text(data: bytes) -> str:
    """Decode UTF-8, drop any byte-order mark, and normalise line ends. Other data raises `UnicodeError`."""
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    if "\0" in text:
        raise UnicodeError("it holds null bytes, as UTF-16 and binary files do")
    return text


def printable(text: str) -> str:
    """Escape control characters, which could otherwise break a table's rows or be interpreted by a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
