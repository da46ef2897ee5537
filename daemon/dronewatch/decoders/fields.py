"""Conversions of the text and coordinate fields that several protocols have."""

from typing import Any

# The values of those `Identity` fields that a frame carries, by name. None means that it declares the value unknown.
IdentityFields = dict[str, Any]
Position = tuple[float, float] | tuple[None, None]


def decode_text(field: bytes) -> str | None:
    """Return a zero-padded `field` as printable ASCII, with every other byte escaped, or None if it is empty."""
    return field.rstrip(b"\0").decode("latin-1").encode("unicode_escape").decode().strip() or None


def decode_terminated_text(field: bytes) -> str | None:
    """Return `field` up to its first zero byte, as `decode_text` does. The bytes after that may be uninitialised."""
    return decode_text(field.partition(b"\0")[0])


def convert_position(raw_latitude: int, raw_longitude: int, units_per_degree: float) -> Position:
    """Return a latitude and a longitude in degrees, unless both are zero or either is out of range."""
    latitude = raw_latitude / units_per_degree
    longitude = raw_longitude / units_per_degree
    is_valid = (raw_latitude or raw_longitude) and abs(latitude) <= 90 and abs(longitude) <= 180
    return (latitude, longitude) if is_valid else (None, None)
