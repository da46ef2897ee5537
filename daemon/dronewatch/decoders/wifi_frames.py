"""The fields of 802.11 management frames."""

from dataclasses import replace

from dronewatch.protocols.ieee80211 import SSID_ELEMENT
from dronewatch.results import Packet

BEACON_TRANSPORT = "wifi_beacon"  # probe responses too, which have the same body
BEACON_FRAME_TYPES = (b"\x80", b"\x50")  # the first byte of a beacon and of a probe response
TRANSMITTER_FIELD = slice(10, 16)
ELEMENTS_OFFSET = 36
MAX_SSID_SIZE = 32

_DESTINATION_FIELD = slice(4, 10)
_GROUP_ADDRESS_FLAG = 1
_BROADCAST_ADDRESS = b"\xff" * 6


def find_ssid(elements: bytes) -> bytes:
    """Return the SSID among a beacon's `elements`. It is empty if its element is absent, truncated or too long."""
    offset = 0
    total_size = len(elements)
    while offset + 2 <= total_size:  # the SSID should be the first element, but some modules send another before it
        size = elements[offset + 1]
        end = offset + 2 + size
        if elements[offset] == SSID_ELEMENT:
            return elements[offset + 2 : end] if end <= total_size and size <= MAX_SSID_SIZE else b""
        offset = end
    return b""


def remove_destination(packet: Packet) -> Packet:
    """Return `packet` with no individual destination address. A probe response has that of somebody's phone."""
    frame = packet.payload
    if frame[_DESTINATION_FIELD.start] & _GROUP_ADDRESS_FLAG:
        return packet
    header = frame[: _DESTINATION_FIELD.start] + _BROADCAST_ADDRESS
    return replace(packet, payload=header + frame[_DESTINATION_FIELD.stop :])
