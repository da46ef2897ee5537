"""ASTM F3411 messages and packs. EN 4709-002 and GB 42590 have the same layout, whatever the version nibble says."""

import struct
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from uuid import UUID

from dronewatch.decoders.fields import IdentityFields, convert_position, decode_terminated_text
from dronewatch.decoders.remote_id.quantities import (
    HORIZONTAL_ACCURACIES_M,
    OPERATION_CATEGORIES,
    convert_altitude,
    create_station_fields,
    create_status_fields,
    create_velocity_fields,
)
from dronewatch.decoders.reports import CACHE_SIZE
from dronewatch.errors import MalformedPacketError
from dronewatch.protocols import remote_id
from dronewatch.protocols.remote_id import MESSAGE_SIZE, UNITS_PER_DEGREE

PROTOCOL = "astm_f3411"

_PACK_HEADER_SIZE = 3
_PACK_STRUCTS = [struct.Struct(f"{MESSAGE_SIZE}s" * count) for count in range(remote_id.MAX_PACK_MESSAGE_COUNT + 1)]
_ID_FIELD = slice(2, 22)
_UUID_SIZE = 16
# The ID types of a Basic ID. Some modules send their serial number with no type.
_UNTYPED_ID = 0
_SERIAL_NUMBER = 1
_REGISTRATION = 2
_UTM_UUID = 3
_AIRCRAFT_TYPES = (
    None, "aeroplane", "helicopter or multirotor", "gyroplane", "hybrid lift", "ornithopter", "glider", "kite",
    "free balloon", "captive balloon", "airship", "parachute", "rocket", "tethered aircraft", "ground obstacle",
    "other",
)  # fmt: skip

_LOCATION_STRUCT = struct.Struct("<x3Bb2i3HBxH")
# The flags of a Location.
_HAS_COARSE_SPEED = 1 << 0
_IS_WESTWARD = 1 << 1
_IS_HEIGHT_ABOVE_GROUND = 1 << 2
_UNKNOWN_SPEED_M_S = 255
_MAX_VERTICAL_SPEED_M_S = 62  # 63 means unknown
_TENTHS_PER_HOUR = 36_000

_SYSTEM_STRUCT = struct.Struct("<xB2i7xBHI")
_TAKEOFF_POINT = 0
_EU_CLASSIFICATION = 1
_EU_CLASSES = {code: f"class C{code - 1}" for code in range(1, 8)}


def parse_messages(content: bytes) -> IdentityFields:
    """Return the fields of one message or of a pack, which padding may follow."""
    fields: IdentityFields = {"protocol": PROTOCOL}
    for message in _split_messages(content):
        if message[0] >> 4 == remote_id.BASIC_ID and message[1] >> 4 not in (_SERIAL_NUMBER, _REGISTRATION):
            fields = _parse_message(message) | fields  # the other ID types never replace those two
        else:
            fields |= _parse_message(message)
    return fields


def _split_messages(content: bytes) -> tuple[bytes, ...]:
    if len(content) < _PACK_HEADER_SIZE:
        raise MalformedPacketError(f"{len(content)} bytes are neither a message nor a pack")
    if content[0] >> 4 != remote_id.PACK:
        if len(content) < MESSAGE_SIZE or content[0] >> 4 > remote_id.OPERATOR_ID:
            raise MalformedPacketError(f"a message has {len(content)} bytes and type {content[0] >> 4}")
        return (content[:MESSAGE_SIZE],)
    message_size, message_count = content[1:_PACK_HEADER_SIZE]
    if message_size != MESSAGE_SIZE or message_count > remote_id.MAX_PACK_MESSAGE_COUNT:
        raise MalformedPacketError(f"a pack declares {message_count} messages of {message_size} bytes")
    # Some transmitters send fewer bytes than the count implies, in a frame whose other lengths are consistent.
    complete_count = min(message_count, (len(content) - _PACK_HEADER_SIZE) // MESSAGE_SIZE)
    if message_count and not complete_count:
        raise MalformedPacketError(f"a pack of {message_count} messages has {len(content)} bytes")
    return _PACK_STRUCTS[complete_count].unpack_from(content, _PACK_HEADER_SIZE)


@lru_cache(CACHE_SIZE)
def _parse_message(message: bytes) -> IdentityFields:
    """Return the fields of `message`, which the caller must not modify. Authentication pages yield none."""
    message_type = message[0] >> 4
    if message_type == remote_id.PACK:
        raise MalformedPacketError("a pack contains a pack")
    parser = _MESSAGE_PARSERS.get(message_type)
    return parser(message) if parser else {}


def _parse_basic_id(message: bytes) -> IdentityFields:
    """Omit the empty fields: an aircraft may send two Basic IDs, and a pack's unused entries read as empty ones."""
    id_type, aircraft_type = divmod(message[1], 16)
    name = "serial" if id_type in (_UNTYPED_ID, _SERIAL_NUMBER) else "registration"
    fields = {name: _decode_id(message[_ID_FIELD], id_type), "aircraft_type": _AIRCRAFT_TYPES[aircraft_type]}
    return {name: value for name, value in fields.items() if value}


def _decode_id(field: bytes, id_type: int) -> str | None:
    """Return an ID as text, or in hexadecimal if its type may be binary and it is not printable."""
    value = field.rstrip(b"\0")
    if id_type <= _REGISTRATION or (value.isascii() and value.decode().isprintable()):
        return decode_terminated_text(field)
    return str(UUID(bytes=field[:_UUID_SIZE])) if id_type == _UTM_UUID else value.hex()


def _parse_location(message: bytes) -> IdentityFields:
    (
        flags, direction, speed, vertical_speed, raw_latitude, raw_longitude, pressure_altitude, altitude, height,
        accuracies, time_tenths,
    ) = _LOCATION_STRUCT.unpack_from(message)  # fmt: skip
    latitude, longitude = convert_position(raw_latitude, raw_longitude, UNITS_PER_DEGREE)
    speed_m_s = 0.75 * speed + 63.75 if flags & _HAS_COARSE_SPEED else speed / 4
    speed_up_m_s = vertical_speed / 2
    height_reference = "ground" if flags & _IS_HEIGHT_ABOVE_GROUND else "takeoff"
    return {
        "latitude": latitude,
        "longitude": longitude,
        "altitude_m": convert_altitude(altitude),
        "pressure_altitude_m": convert_altitude(pressure_altitude),
        "height_m": convert_altitude(height),
        "height_reference": height_reference if height else None,
        "speed_up_m_s": speed_up_m_s if abs(speed_up_m_s) <= _MAX_VERTICAL_SPEED_M_S else None,
        "position_accuracy_m": HORIZONTAL_ACCURACIES_M.get(accuracies & 0xF),
        "position_time_s": time_tenths / 10 if time_tenths <= _TENTHS_PER_HOUR else None,
        **create_status_fields(flags >> 4),
        **create_velocity_fields(
            None if speed_m_s == _UNKNOWN_SPEED_M_S else speed_m_s,
            direction + 180 if flags & _IS_WESTWARD else direction,
        ),
    }


def _parse_system(message: bytes) -> IdentityFields:
    flags, raw_latitude, raw_longitude, classification, altitude, date_s = _SYSTEM_STRUCT.unpack_from(message)
    position = convert_position(raw_latitude, raw_longitude, UNITS_PER_DEGREE)
    fields = create_station_fields(position, convert_altitude(altitude), is_takeoff_point=flags & 3 == _TAKEOFF_POINT)
    fields["category"] = _format_eu_category(classification) if flags >> 2 & 7 == _EU_CLASSIFICATION else None
    fields["phone_time"] = datetime.fromtimestamp(remote_id.DATE_EPOCH_UNIX_S + date_s, UTC) if date_s else None
    return fields


def _format_eu_category(classification: int) -> str | None:
    names = (OPERATION_CATEGORIES.get(classification >> 4), _EU_CLASSES.get(classification & 0xF))
    return f"EU {', '.join(filter(None, names))}" if any(names) else None


def _parse_self_id(message: bytes) -> IdentityFields:
    return {"description": decode_terminated_text(message[2:])}


def _parse_operator_id(message: bytes) -> IdentityFields:
    return {"operator_id": decode_terminated_text(message[_ID_FIELD])}


_MESSAGE_PARSERS: dict[int, Callable[[bytes], IdentityFields]] = {
    remote_id.BASIC_ID: _parse_basic_id,
    remote_id.LOCATION: _parse_location,
    remote_id.SELF_ID: _parse_self_id,
    remote_id.SYSTEM: _parse_system,
    remote_id.OPERATOR_ID: _parse_operator_id,
}
