"""Decodes the list fields that the schema leaves as raw JSON."""

from functools import lru_cache
from typing import Any

import msgspec


def decode_list[T](item_type: type[T], data: bytes | msgspec.Raw) -> list[T]:
    """Decode the JSON list `data` as items of `item_type`. These fields are optional, so a malformed list is empty."""
    try:
        return _get_decoder(item_type).decode(data) or []  # type: ignore[arg-type]
    except msgspec.ValidationError:
        return []


@lru_cache
def _get_decoder(item_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(list[item_type] | None)
