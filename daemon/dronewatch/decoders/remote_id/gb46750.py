"""China's GB 46750-2025 packet: a marker, a version, the size of the items, flags for those present, and the items."""

import struct
from typing import Any

from dronewatch.decoders.fields import IdentityFields, Position, convert_position, decode_terminated_text
from dronewatch.decoders.remote_id.quantities import (
    HORIZONTAL_ACCURACIES_M,
    OPERATION_CATEGORIES,
    convert_altitude,
    create_station_fields,
    create_status_fields,
    create_velocity_fields,
)
from dronewatch.errors import MalformedPacketError
from dronewatch.protocols.remote_id import UNITS_PER_DEGREE

PROTOCOL = "gb46750"
MARKER = b"\xff"  # F3411 would read this as a pack of version 15

_MAJOR_VERSION = 1
_FLAGS_OFFSET = 3
_HAS_NEXT_FLAG_BYTE = 1
_ITEMS_PER_FLAG_BYTE = 7
_ITEM_FORMATS = {
    "serial": "20s", "registration": "8s", "category": "B", "size_class": "B", "station_type": "B",
    "station_position": "8s", "station_altitude": "H", "position": "8s", "track": "H", "speed": "H", "height": "H",
    "vertical_speed": "B", "altitude": "H", "pressure_altitude": "H", "status": "B", "coordinate_system": "B",
    "horizontal_accuracy": "B", "vertical_accuracy": "B", "speed_accuracy": "B", "unix_time_ms": "6s",
    "time_accuracy": "B",
}  # fmt: skip
_POSITION_STRUCT = struct.Struct("<2i")
_UNKNOWN_COORDINATE = -1
_UNKNOWN_WORD = 0xFFFF
_UNKNOWN_BYTE = 0xFF
_IS_DESCENDING = 0x80
_HEIGHT_ZERO_M = -9000
_TAKEOFF_POINT = 0
_EMERGENCY = 3
_FAILURE_IN_EMERGENCY = 5
_SIZE_CLASSES = dict(enumerate(("micro", "light", "small", "medium", "large")))
_MS_PER_HOUR = 3_600_000


def parse_packet(content: bytes) -> IdentityFields:
    """Return the fields of the items that are present. WGS 84 and CGCS2000 differ by centimetres, so both are read."""
    items = _unpack_items(content)
    fields: IdentityFields = {"protocol": PROTOCOL}
    if serial := decode_terminated_text(items.get("serial", b"")):
        fields["serial"] = serial
    if "registration" in items:
        registration = decode_terminated_text(items["registration"])
        fields["registration"] = registration if registration and registration.strip("0") else None
    if "category" in items or "size_class" in items:
        names = (OPERATION_CATEGORIES.get(items.get("category", -1)), _SIZE_CLASSES.get(items.get("size_class", -1)))
        fields["category"] = f"China {', '.join(filter(None, names))}" if any(names) else None
    if "station_position" in items:
        fields |= create_station_fields(
            _parse_position(items["station_position"]),
            convert_altitude(items.get("station_altitude", 0)),
            is_takeoff_point=items.get("station_type") == _TAKEOFF_POINT,
        )
    return fields | _convert_flight_items(items)


def _convert_flight_items(items: dict[str, Any]) -> IdentityFields:
    fields: IdentityFields = {}
    if "position" in items:
        fields["latitude"], fields["longitude"] = _parse_position(items["position"])
    if "speed" in items or "track" in items:
        speed = items.get("speed", _UNKNOWN_WORD)
        track = items.get("track", _UNKNOWN_WORD)
        fields |= create_velocity_fields(None if speed == _UNKNOWN_WORD else speed / 10, track / 10)
    if "height" in items:
        fields["height_m"] = convert_altitude(items["height"], _HEIGHT_ZERO_M)
        fields["height_reference"] = "takeoff" if items["height"] else None
    if (vertical_speed := items.get("vertical_speed")) is not None:
        signed_speed = _IS_DESCENDING - vertical_speed if vertical_speed & _IS_DESCENDING else vertical_speed
        fields["speed_up_m_s"] = None if vertical_speed == _UNKNOWN_BYTE else signed_speed / 2
    for name in ("altitude", "pressure_altitude"):
        if name in items:
            fields[f"{name}_m"] = convert_altitude(items[name])
    if "status" in items:
        fields |= create_status_fields(_EMERGENCY if items["status"] == _FAILURE_IN_EMERGENCY else items["status"])
    if "horizontal_accuracy" in items:
        fields["position_accuracy_m"] = HORIZONTAL_ACCURACIES_M.get(items["horizontal_accuracy"])
    if "unix_time_ms" in items:
        unix_time_ms = int.from_bytes(items["unix_time_ms"], "little")
        fields["position_time_s"] = unix_time_ms % _MS_PER_HOUR / 1000 if unix_time_ms else None
    return fields


def _unpack_items(content: bytes) -> dict[str, Any]:
    """Return the raw value of each known item that is present. A later version's further items are ignored."""
    if len(content) <= _FLAGS_OFFSET or content[1] >> 5 != _MAJOR_VERSION:
        raise MalformedPacketError(f"a GB 46750 packet has the header {content[:_FLAGS_OFFSET].hex()}")
    flags: list[int] = []
    for flag_byte in content[_FLAGS_OFFSET:]:
        flags += [flag_byte << index & 0x80 for index in range(_ITEMS_PER_FLAG_BYTE)]
        if not flag_byte & _HAS_NEXT_FLAG_BYTE:
            break
    names = [name for name, flag in zip(_ITEM_FORMATS, flags, strict=False) if flag]
    layout = "<" + "".join(_ITEM_FORMATS[name] for name in names)
    offset = _FLAGS_OFFSET + len(flags) // _ITEMS_PER_FLAG_BYTE
    declared_size, available_size = content[2], len(content) - offset
    if not 0 < struct.calcsize(layout) <= declared_size <= available_size:
        raise MalformedPacketError(f"{len(names)} GB 46750 items declare {declared_size} bytes of {available_size}")
    return dict(zip(names, struct.unpack_from(layout, content, offset), strict=True))


def _parse_position(item: bytes) -> Position:
    raw_longitude, raw_latitude = _POSITION_STRUCT.unpack(item)
    if _UNKNOWN_COORDINATE in (raw_longitude, raw_latitude):
        return None, None
    return convert_position(raw_latitude, raw_longitude, UNITS_PER_DEGREE)
