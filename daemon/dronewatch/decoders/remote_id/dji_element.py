"""The DroneID record that DJI's Wi-Fi aircraft put in their beacons: a type, then its fields."""

import struct

from dronewatch.decoders import dji_droneid
from dronewatch.decoders.fields import IdentityFields, decode_terminated_text, decode_text
from dronewatch.decoders.remote_id.quantities import AIRBORNE_STATUS, GROUND_STATUS, create_status_fields
from dronewatch.errors import MalformedPacketError

PROTOCOL = "dji_wifi"

_VERSION_1_HEADER = b"\x10\x01"
_VERSION_2_HEADER = dji_droneid.FLIGHT_HEADER[1:]
_PURPOSE_HEADER = b"\x11"
_VERSION_1_STRUCT = struct.Struct("<6x16s2i")  # the meaning of the fields after the position is disputed
_MIN_VERSION_2_SIZE = 68  # all but the user id, whose padding varies
_PURPOSE_STRUCT = struct.Struct("<x16sB10sB")


def parse_record(record: bytes) -> IdentityFields:
    """Return the fields of a record. One of an unknown version has only the protocol and the manufacturer."""
    fields: IdentityFields = {}
    if record.startswith(_VERSION_2_HEADER):
        _require_size(record, _MIN_VERSION_2_SIZE)
        body = record[len(_VERSION_2_HEADER) :].ljust(dji_droneid.FLIGHT_STRUCT.size, b"\0")
        fields = dji_droneid.parse_flight_fields(body)
        fields |= create_status_fields(AIRBORNE_STATUS if fields["airborne"] else GROUND_STATUS)
    elif record.startswith(_PURPOSE_HEADER):
        _require_size(record, _PURPOSE_STRUCT.size)
        serial, id_size, flight_id, purpose_size = _PURPOSE_STRUCT.unpack_from(record)
        fields["serial"] = decode_text(serial)
        fields["registration"] = decode_terminated_text(flight_id[:id_size])
        fields["description"] = decode_terminated_text(record[_PURPOSE_STRUCT.size :][:purpose_size])
    else:
        _require_size(record, _VERSION_1_STRUCT.size)
        if record.startswith(_VERSION_1_HEADER):
            serial, raw_longitude, raw_latitude = _VERSION_1_STRUCT.unpack_from(record)
            fields["serial"] = decode_text(serial)
            fields["latitude"], fields["longitude"] = dji_droneid.convert_coordinates(raw_latitude, raw_longitude)
    return fields | {"protocol": PROTOCOL, "manufacturer": dji_droneid.MANUFACTURER}


def _require_size(record: bytes, min_size: int) -> None:
    if len(record) < min_size:
        raise MalformedPacketError(f"a DJI record has {len(record)} bytes, and its type needs {min_size}")
