"""The manufacturer and model that a CTA-2063-A serial number implies.

A serial number has a manufacturer's code of four characters, a hexadecimal digit, and that many more characters.
"""

import re
import tomllib
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from dronewatch.decoders.reports import CACHE_SIZE

TABLE_PATH = Path(__file__).with_name("serial_prefixes.toml")
CODE_SIZE = 4

_DJI_CODE = "1581"
_SHORT_DJI_SERIAL_LENGTH = 14
_SERIAL_PATTERN = re.compile("[0-9A-Z]{4}([1-9A-F])([0-9A-Z]+)")


class Product(NamedTuple):
    manufacturer: str
    model: str | None = None
    is_module: bool = False  # an add-on transmitter, which says nothing about the aircraft that carries it


def is_valid_serial(serial: str) -> bool:
    match = _SERIAL_PATTERN.fullmatch(serial)
    return match is not None and int(match[1], 16) == len(match[2])


@lru_cache(CACHE_SIZE)
def find_product(serial: str) -> Product | None:
    """Return the product with the longest listed prefix of `serial`, or None if its manufacturer is not listed."""
    entry = _load_table().get(serial[:CODE_SIZE])
    if entry is None or not is_valid_serial(serial):
        return None
    for end in range(len(serial), CODE_SIZE, -1):
        for group in ("aircraft", "modules"):
            if model := entry.get(group, {}).get(serial[CODE_SIZE:end]):
                return Product(entry["name"], model, is_module=group == "modules")
    return Product(entry["name"])


def expand_serial(serial: str) -> str:
    """Return the form of `serial` that Remote ID has. Other serial numbers are returned unchanged.

    DroneID's field holds 16 characters, so DJI omits its code there. An older model's serial number has only 14,
    which Remote ID puts between a length digit and a zero. Both rules are inferred from published serial numbers.
    """
    expanded_serial = _DJI_CODE + (f"F{serial}0" if len(serial) == _SHORT_DJI_SERIAL_LENGTH else serial)
    product = find_product(expanded_serial)
    return expanded_serial if product and product.model else serial


@cache
def _load_table() -> dict[str, Any]:
    return tomllib.loads(TABLE_PATH.read_text(encoding="utf-8"))
