"""Text formatting that does not depend on the model."""


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural: "1 node", "1,200 nodes"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
