"""Remote ID encoders: from an aircraft's state to F3411 messages, and from those to BLE PDUs and 802.11 frames.

PDUs have no access address or CRC, and frames have no FCS, so each is the payload of a `Packet`.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from dronewatch.protocols import remote_id
from dronewatch.protocols.ieee80211 import ACTION, BEACON, PROBE_RESPONSE, SSID_ELEMENT, VENDOR_ELEMENT
from dronewatch.protocols.remote_id import NAN_HAS_SERVICE_INFO, NAN_SERVICE_DESCRIPTOR_ATTRIBUTE

DJI_ADDRESS = "60:60:1f:00:00:01"
RANDOM_BLE_ADDRESS = "c0:00:00:00:00:01"

_PROTOCOL_VERSION = 2
_STATUS_CODES = {None: 0, "ground": 1, "airborne": 2, "emergency": 3, "failure": 4}
_SERIAL_NUMBER_OF_MULTIROTOR = 0x12  # the ID type and the aircraft type
_LIVE_OPERATOR_POSITION = 1
_UNKNOWN_DIRECTION_DEG = 361
_MAX_FINE_SPEED_M_S = 63.75
_POSITION_ACCURACY_CODES = 0x4B  # 10 m vertically and 3 m horizontally
_SPEED_ACCURACY_CODE = 3  # 1 m/s
_TIME_ACCURACY_CODE = 1  # 0.1 s

_ADV_NONCONN_IND = 2
_ADV_EXT_IND = 7  # also the type of an AUX_ADV_IND
_RANDOM_ADDRESS_FLAG = 0x40
_HAS_ADVERTISER_ADDRESS = 0x01
_HAS_DATA_INFO = 0x08
_HAS_AUX_POINTER = 0x10
_AUX_OFFSET_UNIT_S = 30e-6
_CODED_PHY = 2

_BROADCAST_ADDRESS = "ff:ff:ff:ff:ff:ff"
_NAN_DESTINATION_ADDRESS = "51:6f:9a:01:00:00"
_NAN_CLUSTER_ID = "50:6f:9a:01:00:ff"
_RATES_ELEMENT = 1
_CHANNEL_ELEMENT = 3
_SUPPORTED_RATES = bytes.fromhex("82848b960c121824")
_CAPABILITIES = 0x0421  # an access point, with short preambles and slots
_DJI_BEACON_INTERVAL_TU = 160


@dataclass(frozen=True)
class AircraftState:
    """What a multirotor broadcasts at one time. None is sent as "unknown". The default is a DJI Air 3."""

    serial: str = "1581F6N8A00000000001"
    status: str | None = "airborne"  # or "ground", "emergency" or "failure"
    latitude: float | None = 51.4779
    longitude: float | None = 0.0015
    altitude_m: float | None = 105.0  # geodetic
    pressure_altitude_m: float | None = None
    height_m: float | None = 60.0  # above the take-off point
    speed_m_s: float = 12.0  # horizontal
    direction_deg: float | None = 90.0
    speed_up_m_s: float = 0.0
    unix_time_s: float = 1_800_000_000.0
    operator_latitude: float | None = 51.4769
    operator_longitude: float | None = 0.0005
    operator_altitude_m: float | None = 45.0
    operator_id: str | None = None
    description: str | None = None


def encode_basic_id(state: AircraftState) -> bytes:
    return _encode_message(remote_id.BASIC_ID, "B20s", _SERIAL_NUMBER_OF_MULTIROTOR, state.serial.encode())


def encode_location(state: AircraftState) -> bytes:
    direction_deg = _UNKNOWN_DIRECTION_DEG if state.direction_deg is None else round(state.direction_deg) % 360
    is_westward = direction_deg >= 180
    is_fast = state.speed_m_s > _MAX_FINE_SPEED_M_S
    return _encode_message(
        remote_id.LOCATION,
        "3Bb2i3H2BHB",
        _STATUS_CODES[state.status] << 4 | is_westward << 1 | is_fast,
        direction_deg - 180 * is_westward,
        round((state.speed_m_s - _MAX_FINE_SPEED_M_S) / 0.75 if is_fast else 4 * state.speed_m_s),
        round(2 * state.speed_up_m_s),
        *map(_encode_degrees, (state.latitude, state.longitude)),
        *map(_encode_altitude, (state.pressure_altitude_m, state.altitude_m, state.height_m)),
        _POSITION_ACCURACY_CODES,
        _SPEED_ACCURACY_CODE,
        round(10 * state.unix_time_s) % 36_000,
        _TIME_ACCURACY_CODE,
    )


def encode_system(state: AircraftState) -> bytes:
    """Return a System message with the operator's live position, for a single aircraft."""
    return _encode_message(
        remote_id.SYSTEM,
        "B2iH6xHI",
        _LIVE_OPERATOR_POSITION,
        *map(_encode_degrees, (state.operator_latitude, state.operator_longitude)),
        1,
        _encode_altitude(state.operator_altitude_m),
        max(0, int(state.unix_time_s) - remote_id.DATE_EPOCH_UNIX_S),
    )


def encode_messages(state: AircraftState) -> list[bytes]:
    """Return Basic ID, Location and System, then Self ID and Operator ID if `state` has their text."""
    messages = [encode_basic_id(state), encode_location(state), encode_system(state)]
    if state.description is not None:
        messages.append(_encode_message(remote_id.SELF_ID, "x23s", state.description.encode()))
    if state.operator_id is not None:
        messages.append(_encode_message(remote_id.OPERATOR_ID, "x20s", state.operator_id.encode()))
    return messages


def encode_pack(messages: Sequence[bytes]) -> bytes:
    return bytes((remote_id.PACK << 4 | _PROTOCOL_VERSION, remote_id.MESSAGE_SIZE, len(messages))) + b"".join(messages)


def create_legacy_pdu(message: bytes, *, address: str = RANDOM_BLE_ADDRESS, counter: int = 0) -> bytes:
    """Return the 39-byte ADV_NONCONN_IND that carries one message."""
    return _create_pdu(_ADV_NONCONN_IND, _parse_address(address)[::-1] + _create_service_data(message, counter))


def create_adv_ext_ind(aux_channel_index: int, *, aux_offset_s: float = 3e-3, counter: int = 0) -> bytes:
    """Return the 9-byte PDU that points to a Coded AUX_ADV_IND, which starts `aux_offset_s` after this one starts."""
    pointer = aux_channel_index | round(aux_offset_s / _AUX_OFFSET_UNIT_S) << 8 | _CODED_PHY << 21
    header = bytes((_HAS_DATA_INFO | _HAS_AUX_POINTER,)) + _encode_data_info(counter) + pointer.to_bytes(3, "little")
    return _create_pdu(_ADV_EXT_IND, bytes((len(header),)) + header)


def create_aux_adv_ind(pack: bytes, *, address: str = RANDOM_BLE_ADDRESS, counter: int = 0) -> bytes:
    """Return the PDU that carries `pack`. It is 18 bytes longer than `pack`, so 246 bytes for nine messages."""
    flags = _HAS_ADVERTISER_ADDRESS | _HAS_DATA_INFO
    header = bytes((flags,)) + _parse_address(address)[::-1] + _encode_data_info(counter)
    return _create_pdu(_ADV_EXT_IND, bytes((len(header),)) + header + _create_service_data(pack, counter))


def create_dji_beacon(state: AircraftState, *, address: str = DJI_ADDRESS, counter: int = 0) -> bytes:
    """Return a beacon with Basic ID, Location and System. With a 20-character serial and the FCS it has 151 bytes."""
    pack = encode_pack([encode_basic_id(state), encode_location(state), encode_system(state)])
    return (
        _create_beacon_header(BEACON, address, _DJI_BEACON_INTERVAL_TU)
        + create_element(SSID_ELEMENT, f"RID-{state.serial}".encode())
        + create_remote_id_element(pack, counter=counter)
    )


def create_nan_frame(pack: bytes, *, address: str = DJI_ADDRESS, counter: int = 0) -> bytes:
    """Return the service discovery frame that carries `pack`."""
    service_info = bytes((counter % 256,)) + pack
    instance_id, requestor_id = 1, 0
    descriptor = remote_id.NAN_SERVICE_ID + bytes((instance_id, requestor_id, NAN_HAS_SERVICE_INFO, len(service_info)))
    return (
        _create_mac_header(ACTION, _NAN_DESTINATION_ADDRESS, address, _NAN_CLUSTER_ID)
        + remote_id.NAN_ACTION_PREFIX
        + struct.pack("<BH", NAN_SERVICE_DESCRIPTOR_ATTRIBUTE, len(descriptor) + len(service_info))
        + descriptor
        + service_info
    )


def create_beacon(
    ssid: str | bytes, address: str, *, elements: bytes = b"", channel: int = 6, is_probe_response: bool = False
) -> bytes:
    """Return an access point's beacon, which ends with `elements`."""
    return (
        _create_beacon_header(PROBE_RESPONSE if is_probe_response else BEACON, address, interval_tu=100)
        + create_element(SSID_ELEMENT, ssid.encode() if isinstance(ssid, str) else ssid)
        + create_element(_RATES_ELEMENT, _SUPPORTED_RATES)
        + create_element(_CHANNEL_ELEMENT, bytes((channel,)))
        + elements
    )


def create_remote_id_element(pack: bytes, *, counter: int = 0) -> bytes:
    return create_element(VENDOR_ELEMENT, remote_id.VENDOR_ELEMENT_PREFIX + bytes((counter % 256,)) + pack)


def create_element(element_id: int, value: bytes) -> bytes:
    return bytes((element_id, len(value))) + value


def _encode_message(message_type: int, layout: str, *values: int | bytes) -> bytes:
    message = struct.pack(f"<B{layout}", message_type << 4 | _PROTOCOL_VERSION, *values)
    return message.ljust(remote_id.MESSAGE_SIZE, b"\0")


def _encode_degrees(degrees: float | None) -> int:
    return 0 if degrees is None else round(degrees * remote_id.UNITS_PER_DEGREE)


def _encode_altitude(altitude_m: float | None) -> int:
    return 0 if altitude_m is None else round(2 * (altitude_m + 1000))


def _encode_data_info(counter: int) -> bytes:
    """Return the ADI field: a 12-bit data id, which changes with the data, in advertising set 0."""
    return (counter % 4096).to_bytes(2, "little")


def _parse_address(address: str) -> bytes:
    return bytes.fromhex(address.replace(":", ""))


def _create_service_data(content: bytes, counter: int) -> bytes:
    structure = remote_id.BLE_SERVICE_DATA_PREFIX + bytes((counter % 256,)) + content
    return bytes((len(structure),)) + structure


def _create_pdu(pdu_type: int, payload: bytes) -> bytes:
    return bytes((pdu_type | _RANDOM_ADDRESS_FLAG, len(payload))) + payload


def _create_mac_header(frame_type: int, destination: str, transmitter: str, bssid: str) -> bytes:
    return struct.pack("<B3x6s6s6s2x", frame_type, *map(_parse_address, (destination, transmitter, bssid)))


def _create_beacon_header(frame_type: int, address: str, interval_tu: int) -> bytes:
    fixed_fields = struct.pack("<8x2H", interval_tu, _CAPABILITIES)
    return _create_mac_header(frame_type, _BROADCAST_ADDRESS, address, address) + fixed_fields
