"""The fields of a DJI DroneID packet. None of them is authenticated.

The payload is a whole decoded block: the packet's length less one, its type, its fields, then CRCs and padding.
"""

import math
import struct
from datetime import UTC, datetime
from typing import NamedTuple

from dronewatch.decoders.base import PacketDecoder
from dronewatch.decoders.fields import IdentityFields, Position, convert_position, decode_text
from dronewatch.messages import Identity
from dronewatch.results import DecodedFrame, Detection, Packet

LINK_TYPE = "dji_droneid"
LABEL = "dji_droneid"
PROTOCOL = "dji_droneid"
MANUFACTURER = "DJI"
FLIGHT_HEADER = bytes((88, 0x10, 2))
FLIGHT_STRUCT = struct.Struct("<HH16s2i6hQ4iBB20s")  # the _FlightFields that follow FLIGHT_HEADER
UNITS_PER_DEGREE = 1e7 * math.pi / 180

_CONFIDENCE = 0.999
_SERIAL_PACKET_TYPE = 0x11
_SERIAL_FIELD = slice(2, 18)
_ENCRYPTION_MARKER_FIELD = slice(2, 6)
_ENCRYPTION_MARKERS = (b"CRYP", b"INFP")
# The bits of `state`.
_MOTORS_ON = 1 << 4
_AIRBORNE = 1 << 5
_HAS_FIX = 1 << 6
_HAS_ALTITUDE = 1 << 7
_HAS_HEIGHT = 1 << 8
_HAS_HORIZONTAL_SPEED = 1 << 9
_HAS_VERTICAL_SPEED = 1 << 10
_HAS_YAW = 1 << 11
_PLAUSIBLE_TIMES_MS = (1.2e12, 4.1e12)  # 2008 to 2099
_MODEL_NAMES = {
    1: "Inspire 1", 2: "Phantom 3", 3: "Phantom 3", 4: "Phantom 3 Standard", 5: "M100", 6: "Ace One", 7: "WKM",
    8: "Naza", 9: "A2", 10: "A3", 11: "Phantom 4", 12: "MG1", 14: "M600", 15: "Phantom 3 4K", 16: "Mavic Pro",
    17: "Inspire 2", 18: "Phantom 4 Pro", 20: "N2", 21: "Spark", 23: "M600 Pro", 24: "Mavic Air", 25: "M200",
    26: "Phantom 4", 27: "Phantom 4 Advanced", 28: "M210", 30: "M210 RTK", 31: "A3-AG", 32: "MG2", 34: "MG1A",
    35: "Phantom 4 RTK", 36: "Phantom 4 Pro V2.0", 38: "MG1P", 40: "MG1P RTK", 41: "Mavic 2", 44: "M200 V2",
    51: "Mavic 2 Enterprise", 53: "Mavic Mini", 58: "Mavic Air 2", 59: "P4M", 60: "M300 RTK", 61: "DJI FPV",
    63: "Mini 2", 64: "Agras T10", 65: "Agras T30", 66: "Air 2S", 67: "M30", 68: "Mavic 3",
    69: "Mavic 2 Enterprise Advanced", 70: "Mini SE",
}  # fmt: skip


class _FlightFields(NamedTuple):
    """The raw values of a flight packet, in wire order. Coordinates are in 1 / UNITS_PER_DEGREE degrees."""

    sequence: int
    state: int
    serial: bytes
    longitude: int
    latitude: int
    altitude_m: int
    height_dm: int
    speed_north_cm_s: int
    speed_east_cm_s: int
    speed_up_cm_s: int
    yaw_centidegrees: int
    phone_time_ms: int
    operator_latitude: int
    operator_longitude: int
    home_longitude: int
    home_latitude: int
    device_type: int
    user_id_length: int
    user_id: bytes


def decode_packet(packet: Packet) -> Detection:
    """Return the detection for `packet`. Every DroneID packet is from an aircraft, even if its type is unknown."""
    frame = parse_payload(packet.payload)
    return Detection(
        label=LABEL,
        kind="aircraft",
        sensors=("rf",),
        confidence=_CONFIDENCE,
        reason=_format_reason(frame),
        offset_s=packet.offset_s,
        signal=packet.signal,
        frame=frame,
        spans=(packet.span,) if packet.span else (),
        transmitter_id=_get_transmitter_id(frame),
    )


def parse_payload(payload: bytes) -> DecodedFrame:
    """Return the kind and the identity of a packet. One that is too short for its type is of unknown kind."""
    if payload[_ENCRYPTION_MARKER_FIELD] in _ENCRYPTION_MARKERS:
        return DecodedFrame("encrypted", None, payload)
    if payload.startswith(FLIGHT_HEADER) and len(payload) >= len(FLIGHT_HEADER) + FLIGHT_STRUCT.size:
        return DecodedFrame("flight", _create_identity(parse_flight_fields(payload[len(FLIGHT_HEADER) :])), payload)
    if (
        len(payload) >= _SERIAL_FIELD.stop
        and payload[1] == _SERIAL_PACKET_TYPE
        and payload[0] + 1 >= _SERIAL_FIELD.stop
    ):
        return DecodedFrame("serial", _create_identity({"serial": decode_text(payload[_SERIAL_FIELD])}), payload)
    return DecodedFrame("unknown", None, payload)


def _get_transmitter_id(frame: DecodedFrame) -> str | None:
    """Return None if `frame` could be any aircraft's. Only a serial number means the same under other labels."""
    if frame.identity:
        return f"serial {frame.identity.serial}" if frame.identity.serial else f"{LABEL} no serial"
    return f"{LABEL} encrypted" if frame.kind == "encrypted" else None


def _format_reason(frame: DecodedFrame) -> str:
    if frame.identity is None:
        description = "encrypted" if frame.kind == "encrypted" else "of an unknown kind"
        return f"a DJI aircraft's DroneID frame that is {description}"
    model = frame.identity.model or "aircraft"
    return f"a DroneID frame from a DJI {model}, serial {frame.identity.serial or 'not given'}"


def _create_identity(fields: IdentityFields) -> Identity:
    return Identity(**fields, protocol=PROTOCOL, manufacturer=MANUFACTURER)


def parse_flight_fields(body: bytes) -> IdentityFields:
    """Return the fields of the part of a flight packet that follows FLIGHT_HEADER."""
    fields = _FlightFields._make(FLIGHT_STRUCT.unpack_from(body))
    state = fields.state
    latitude, longitude = convert_coordinates(fields.latitude, fields.longitude) if state & _HAS_FIX else (None, None)
    operator_latitude, operator_longitude = convert_coordinates(fields.operator_latitude, fields.operator_longitude)
    home_latitude, home_longitude = convert_coordinates(fields.home_latitude, fields.home_longitude)
    has_time = _PLAUSIBLE_TIMES_MS[0] < fields.phone_time_ms < _PLAUSIBLE_TIMES_MS[1]
    return {
        "serial": decode_text(fields.serial),
        "model": _MODEL_NAMES.get(fields.device_type, f"type {fields.device_type}"),
        "device_type": fields.device_type,
        "sequence": fields.sequence,
        "latitude": latitude,
        "longitude": longitude,
        "altitude_m": fields.altitude_m if state & _HAS_ALTITUDE else None,
        "height_m": fields.height_dm / 10 if state & _HAS_HEIGHT else None,
        "speed_north_m_s": fields.speed_north_cm_s / 100 if state & _HAS_HORIZONTAL_SPEED else None,
        "speed_east_m_s": fields.speed_east_cm_s / 100 if state & _HAS_HORIZONTAL_SPEED else None,
        "speed_up_m_s": fields.speed_up_cm_s / 100 if state & _HAS_VERTICAL_SPEED else None,
        "yaw_deg": fields.yaw_centidegrees / 100 if state & _HAS_YAW else None,
        "motors_on": bool(state & _MOTORS_ON),
        "airborne": bool(state & _AIRBORNE),
        "operator_latitude": operator_latitude,
        "operator_longitude": operator_longitude,
        "home_latitude": home_latitude,
        "home_longitude": home_longitude,
        "phone_time": datetime.fromtimestamp(fields.phone_time_ms / 1000, UTC) if has_time else None,
        "user_id": decode_text(fields.user_id[: fields.user_id_length]),
    }


def convert_coordinates(raw_latitude: int, raw_longitude: int) -> Position:
    """Return a position in degrees, rounded to the resolution of the raw values."""
    latitude, longitude = convert_position(raw_latitude, raw_longitude, UNITS_PER_DEGREE)
    return (None, None) if latitude is None or longitude is None else (round(latitude, 6), round(longitude, 6))


DECODER = PacketDecoder(link_types=(LINK_TYPE,), labels=(LABEL,), decode_packet=decode_packet)
