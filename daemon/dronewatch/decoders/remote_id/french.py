"""France's electronic identification beacon: a sequence of type, length and big-endian value."""

from dronewatch.decoders.fields import IdentityFields, convert_position, decode_terminated_text
from dronewatch.decoders.remote_id.quantities import create_velocity_fields
from dronewatch.errors import MalformedPacketError

PROTOCOL = "french_beacon"

_UNITS_PER_DEGREE = 1e5
# The item types.
_FRENCH_ID = 2
_CTA_SERIAL = 3
_LATITUDE = 4
_LONGITUDE = 5
_ALTITUDE = 6  # above sea level
_HEIGHT = 7
_HOME_LATITUDE = 8
_HOME_LONGITUDE = 9
_SPEED = 10
_COURSE = 11
_SIGNED_SIZES = {_LATITUDE: 4, _LONGITUDE: 4, _ALTITUDE: 2, _HEIGHT: 2, _HOME_LATITUDE: 4, _HOME_LONGITUDE: 4}
_NUMBER_SIZES = _SIGNED_SIZES | {_SPEED: 1, _COURSE: 2}
_MAX_ID_SIZE = 40  # a French ID has 30 characters, and a serial number at most 20


def parse_items(content: bytes) -> IdentityFields:
    """Return the fields of a beacon. A French ID contains a serial number, and is reported as one if it is alone."""
    items = _split_items(content)
    numbers = {
        item_type: int.from_bytes(value, "big", signed=item_type in _SIGNED_SIZES)
        for item_type, value in items.items()
        if item_type in _NUMBER_SIZES
    }
    ids = (decode_terminated_text(items.get(item_type, b"")[:_MAX_ID_SIZE]) for item_type in (_CTA_SERIAL, _FRENCH_ID))
    fields: IdentityFields = dict(zip(("serial", "registration"), filter(None, ids), strict=False))
    for prefix, latitude, longitude in (("", _LATITUDE, _LONGITUDE), ("home_", _HOME_LATITUDE, _HOME_LONGITUDE)):
        if latitude in numbers and longitude in numbers:
            position = convert_position(numbers[latitude], numbers[longitude], _UNITS_PER_DEGREE)
            fields[f"{prefix}latitude"], fields[f"{prefix}longitude"] = position
    if not fields:
        raise MalformedPacketError("a French beacon has neither an ID nor a position")
    if _ALTITUDE in numbers:
        fields["altitude_m"] = numbers[_ALTITUDE]
    if _HEIGHT in numbers:
        fields |= {"height_m": numbers[_HEIGHT], "height_reference": "takeoff"}
    if _SPEED in numbers or _COURSE in numbers:
        fields |= create_velocity_fields(numbers.get(_SPEED), numbers.get(_COURSE))
    return fields | {"protocol": PROTOCOL}


def _split_items(content: bytes) -> dict[int, bytes]:
    items = {}
    while any(content):  # zeros after the last item are padding
        item_type, size = content[:2].ljust(2, b"\0")
        if len(content) < 2 + size or size != _NUMBER_SIZES.get(item_type, size):
            raise MalformedPacketError(f"French item {item_type} declares {size} bytes, and {len(content)} remain")
        items[item_type] = content[2 : 2 + size]
        content = content[2 + size :]
    return items
