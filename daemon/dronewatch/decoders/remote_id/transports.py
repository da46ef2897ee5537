"""Extraction of Remote ID contents from BLE advertisements, Wi-Fi beacons and NAN frames.

Each function first searches the whole packet for an identifier, which rejects other traffic quickly. It then follows
the length fields, so that an identifier inside a name or another vendor's data is not taken for Remote ID.
"""

import re
from collections.abc import Callable
from functools import lru_cache

from dronewatch.decoders.fields import IdentityFields
from dronewatch.decoders.remote_id import dji_element, f3411, french, gb46750
from dronewatch.decoders.reports import CACHE_SIZE
from dronewatch.decoders.wifi_frames import (
    BEACON_FRAME_TYPES,
    BEACON_TRANSPORT,
    ELEMENTS_OFFSET,
    TRANSMITTER_FIELD,
    find_ssid,
)
from dronewatch.errors import MalformedPacketError
from dronewatch.protocols.ble import ADDRESS_SIZE, EXTENDED_PDU_TYPE, LEGACY_PDU_TYPES
from dronewatch.protocols.ieee80211 import MAX_LEGACY_FRAME_SIZE, VENDOR_ELEMENT
from dronewatch.protocols.remote_id import (
    BLE_SERVICE_DATA_PREFIX,
    NAN_ACTION_PREFIX,
    NAN_HAS_SERVICE_INFO,
    NAN_SERVICE_DESCRIPTOR_ATTRIBUTE,
    NAN_SERVICE_ID,
    VENDOR_ELEMENT_PREFIX,
)

Parser = Callable[[bytes], IdentityFields]
# A parser and its input. The input excludes the message counter, so that a repeated message has equal contents.
Content = tuple[Parser, bytes]
# The transport, the transmitter's address, the SSID and the contents. The address and the SSID may be empty.
Broadcast = tuple[str, bytes, bytes, tuple[Content, ...]]

_COUNTER_SIZE = 1

_HAS_ADVERTISER_ADDRESS = 1

_ACTION_FRAME_TYPE = b"\xd0"
_ACTION_OFFSET = 24
_ATTRIBUTE_HEADER_SIZE = 3
_SERVICE_CONTROL_OFFSET = 8
# The bits of a service descriptor's control byte.
_IS_SUBSCRIPTION = 0x01
_FILTER_FLAGS = (0x04, 0x08)  # a matching filter and a response filter, each a size and a value
_HAS_BINDING_BITMAP = 0x40


def _parse_standard_content(content: bytes) -> IdentityFields:
    """Parse the contents of the framing that F3411 and GB 46750 share."""
    return gb46750.parse_packet(content) if content.startswith(gb46750.MARKER) else f3411.parse_messages(content)


# For each kind of vendor element: the pattern of the start of its value, its parser, and the offset of its contents.
_ELEMENT_FORMATS: tuple[tuple[bytes, Parser, int], ...] = (
    (re.escape(VENDOR_ELEMENT_PREFIX), _parse_standard_content, len(VENDOR_ELEMENT_PREFIX) + _COUNTER_SIZE),
    # A draft of F3411 used Parrot's OUI. Parrot has other uses for it, so a pack's header must follow.
    (rb"\x90\x3a\xe6..[\xf0-\xf2]\x19", f3411.parse_messages, 5),
    (rb"\x6a\x5c\x35\x01", french.parse_items, 4),
    (rb"\x26\x37\x12(?!...[^\x10\x11])", dji_element.parse_record, 6),  # other record types are not an aircraft's
)
_ELEMENT_PATTERN = re.compile(
    b"%c.(?:%b)" % (VENDOR_ELEMENT, b"|".join(b"(%b)" % pattern for pattern, _, _ in _ELEMENT_FORMATS)), re.DOTALL
)


def extract_ble_broadcast(pdu: bytes) -> Broadcast | None:
    """Return the Remote ID in an advertising PDU, or None if it has none."""
    if BLE_SERVICE_DATA_PREFIX not in pdu:
        return None
    pdu_type = pdu[0] & 0xF
    if pdu_type in LEGACY_PDU_TYPES:
        transport, offset = "ble_legacy", 2 + ADDRESS_SIZE
        address = pdu[2:offset]
    elif pdu_type == EXTENDED_PDU_TYPE:
        header_size = pdu[2] & 0x3F
        transport, offset = "ble_extended", 3 + header_size
        has_address = header_size > ADDRESS_SIZE and pdu[3] & _HAS_ADVERTISER_ADDRESS
        address = pdu[4 : 4 + ADDRESS_SIZE] if has_address else b""
    else:
        return None
    contents = []
    while offset < len(pdu) and pdu[offset]:
        end = offset + 1 + pdu[offset]
        if end > len(pdu):
            break
        if pdu.startswith(BLE_SERVICE_DATA_PREFIX, offset + 1):
            start = offset + 1 + len(BLE_SERVICE_DATA_PREFIX) + _COUNTER_SIZE
            contents.append((_parse_standard_content, pdu[start:end]))
        offset = end
    if contents:
        return transport, address[::-1], b"", tuple(contents)
    if BLE_SERVICE_DATA_PREFIX in pdu[offset:]:
        raise MalformedPacketError(f"the structure at offset {offset} does not fit a PDU of {len(pdu)} bytes")
    return None


def extract_wifi_broadcast(frame: bytes) -> Broadcast | None:
    """Return the Remote ID in an 802.11 frame, or None if it has none."""
    if frame.startswith(BEACON_FRAME_TYPES):
        if not _ELEMENT_PATTERN.search(frame, ELEMENTS_OFFSET):
            return None
        return _extract_beacon_broadcast(frame[TRANSMITTER_FIELD], frame[ELEMENTS_OFFSET:])
    if frame.startswith(_ACTION_FRAME_TYPE) and frame.startswith(NAN_ACTION_PREFIX, _ACTION_OFFSET):
        return _extract_nan_broadcast(frame) if NAN_SERVICE_ID in frame else None
    return None


def _validate_frame_size(frame_size: int) -> None:
    if frame_size > MAX_LEGACY_FRAME_SIZE:
        raise MalformedPacketError(f"a management frame has {frame_size} bytes; the limit is {MAX_LEGACY_FRAME_SIZE}")


@lru_cache(CACHE_SIZE)  # most beacons differ from an earlier one only in the fields before their elements
def _extract_beacon_broadcast(address: bytes, elements: bytes) -> Broadcast | None:
    total_size = len(elements)
    _validate_frame_size(ELEMENTS_OFFSET + total_size)
    contents = []
    offset = 0
    while offset + 2 <= total_size:
        end = offset + 2 + elements[offset + 1]
        if end > total_size:  # a truncated element, or stray bytes such as an FCS
            break
        if elements[offset] == VENDOR_ELEMENT and (match := _ELEMENT_PATTERN.match(elements, offset, end)):
            _, parser, content_offset = _ELEMENT_FORMATS[(match.lastindex or 0) - 1]
            contents.append((parser, elements[offset + 2 + content_offset : end]))
        offset = end
    if contents:
        return BEACON_TRANSPORT, address, find_ssid(elements), tuple(contents)
    if _ELEMENT_PATTERN.search(elements, offset):
        raise MalformedPacketError(f"the element at offset {offset} does not fit the {total_size} bytes of elements")
    return None


def _extract_nan_broadcast(frame: bytes) -> Broadcast | None:
    _validate_frame_size(len(frame))
    contents = []
    offset = _ACTION_OFFSET + len(NAN_ACTION_PREFIX)
    while offset < len(frame):
        start = offset + _ATTRIBUTE_HEADER_SIZE
        end = start + int.from_bytes(frame[offset + 1 : start], "little")
        if end > len(frame):
            break
        is_remote_id = frame[offset] == NAN_SERVICE_DESCRIPTOR_ATTRIBUTE and frame.startswith(NAN_SERVICE_ID, start)
        if is_remote_id and (service_info := _find_service_info(frame[start:end])) is not None:
            contents.append((_parse_standard_content, service_info[_COUNTER_SIZE:]))
        offset = end
    if contents:
        return "wifi_nan", frame[TRANSMITTER_FIELD], b"", tuple(contents)
    if NAN_SERVICE_ID in frame[offset:]:
        raise MalformedPacketError(f"the attribute at offset {offset} does not fit a frame of {len(frame)} bytes")
    return None


def _find_service_info(descriptor: bytes) -> bytes | None:
    """Return None if there is no service info, or for a subscription, which a phone sends to look for aircraft."""
    try:
        control = descriptor[_SERVICE_CONTROL_OFFSET]
        if control & _IS_SUBSCRIPTION or not control & NAN_HAS_SERVICE_INFO:
            return None
        offset = _SERVICE_CONTROL_OFFSET + (3 if control & _HAS_BINDING_BITMAP else 1)
        for flag in _FILTER_FLAGS:
            if control & flag:
                offset += 1 + descriptor[offset]
        end = offset + 1 + descriptor[offset]
    except IndexError:
        raise MalformedPacketError(f"a service descriptor of {len(descriptor)} bytes has no service info") from None
    if end > len(descriptor):
        raise MalformedPacketError(f"the service info ends at offset {end} of {len(descriptor)} bytes")
    return descriptor[offset + 1 : end]
