"""Names from a model, made safe to print."""


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise break a table's rows or command a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
