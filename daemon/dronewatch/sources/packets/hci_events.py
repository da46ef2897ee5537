"""Conversion of a Bluetooth controller's advertising reports to packets, each with the PDU that a report describes."""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from dronewatch.messages import RadioSignal
from dronewatch.protocols import ble
from dronewatch.protocols.ble import EXTENDED_PDU_TYPE
from dronewatch.results import Packet

_EVENT_INDICATOR = b"\x04"  # the packet type byte of the UART transport
_LE_META_EVENT = 0x3E
_LEGACY_REPORT_SUBEVENT = 0x02
_EXTENDED_REPORT_SUBEVENT = 0x0D
_REPORTS_OFFSET = 4  # after the event code, the length, the subevent and the report count
# Event type, address type, address and data length. The data and the RSSI follow.
_LEGACY_REPORT = struct.Struct("<BB6sB")
# Event type, address type, address, primary PHY, secondary PHY, set id, RSSI and data length. The data follows.
_EXTENDED_REPORT = struct.Struct("<HB6sBBBxb9xB")
_UNKNOWN_RSSI = 127
_PHY_NAMES = {1: "1M", 2: "2M", 3: "Coded", 4: "Coded S=2"}

_ADV_IND = 0
_ADV_NONCONN_IND = 2
_ADV_SCAN_IND = 6
_RANDOM_ADDRESS_BIT = 0x40
# By a legacy report's event type. A directed advertisement has no data, and a scan response is not a broadcast.
_LEGACY_PDU_TYPES = {0: _ADV_IND, 2: _ADV_SCAN_IND, 3: _ADV_NONCONN_IND}
# The bits of an extended report's event type.
_CONNECTABLE_BIT = 0x01
_SCANNABLE_BIT = 0x02
_SCAN_RESPONSE_BIT = 0x08
_LEGACY_BIT = 0x10
_DATA_STATUS_MASK = 0x60
_MORE_DATA_STATUS = 0x20

_EXTENDED_HEADER = bytes([7, 0x01])  # its length, and the flags that declare only the advertiser's address
_MAX_LEGACY_DATA_SIZE = 31
_MAX_LENGTH_FIELD = 255
_MAX_JOINED_DATA_SIZE = 1650  # the specification's limit for one advertisement
# Fragments of one advertisement arrive milliseconds apart. An older one has lost its continuation.
_FRAGMENT_TIMEOUT_S = 0.5
_MAX_PENDING_ADVERTISEMENTS = 64


class _Fragments(NamedTuple):
    data: bytes
    offset_s: float  # of the latest fragment


class HciConverter:
    """Converts the events of one controller, and joins the fragments of an extended advertisement.

    It counts `frames`, `invalid_frames` and `incomplete_advertisements`.
    """

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._fragments: dict[tuple[bytes, int], _Fragments] = {}  # by address and set id, the oldest first

    def convert_uart_packet(self, data: bytes, offset_s: float, unix_time_s: float | None = None) -> Sequence[Packet]:
        """Return the packets in an HCI packet of any type that starts with its type byte."""
        return self.convert_event(data[1:], offset_s, unix_time_s) if data[:1] == _EVENT_INDICATOR else ()

    def convert_event(self, event: bytes, offset_s: float, unix_time_s: float | None = None) -> Sequence[Packet]:
        """Return the packets in an event that starts with its event code. Only advertising reports have any."""
        if len(event) < _REPORTS_OFFSET or event[0] != _LE_META_EVENT:
            return ()
        if event[2] == _LEGACY_REPORT_SUBEVENT:
            reports = self._parse_legacy_reports(event)
        elif event[2] == _EXTENDED_REPORT_SUBEVENT:
            reports = self._parse_extended_reports(event, offset_s)
        else:
            return ()
        packets = []
        try:
            for pdu, rssi_dbm, phy in reports:
                packets.append(Packet(ble.LINK_TYPE, pdu, offset_s, _create_signal(rssi_dbm), None, phy, unix_time_s))
        except struct.error:
            self._counts["invalid_frames"] += 1
        return packets

    def _parse_legacy_reports(self, event: bytes) -> Iterator[tuple[bytes, int, str]]:
        """Yield a PDU, an RSSI and a PHY for each broadcast. Raise struct.error if `event` is truncated."""
        offset = _REPORTS_OFFSET
        for _ in range(event[3]):
            self._counts["frames"] += 1
            event_type, address_type, address, data_size = _LEGACY_REPORT.unpack_from(event, offset)
            data, rssi_dbm = struct.unpack_from(f"{data_size}sb", event, offset + _LEGACY_REPORT.size)
            offset += _LEGACY_REPORT.size + data_size + 1
            if data and event_type in _LEGACY_PDU_TYPES:
                yield _create_pdu(_LEGACY_PDU_TYPES[event_type], address_type, address, data), rssi_dbm, "1M"

    def _parse_extended_reports(self, event: bytes, offset_s: float) -> Iterator[tuple[bytes, int, str]]:
        """Yield a PDU, an RSSI and a PHY for each broadcast. Raise struct.error if `event` is truncated."""
        offset = _REPORTS_OFFSET
        for _ in range(event[3]):
            self._counts["frames"] += 1
            event_type, address_type, address, primary_phy, secondary_phy, set_id, rssi_dbm, data_size = (
                _EXTENDED_REPORT.unpack_from(event, offset)
            )
            (data,) = struct.unpack_from(f"{data_size}s", event, offset + _EXTENDED_REPORT.size)
            offset += _EXTENDED_REPORT.size + data_size
            if event_type & _SCAN_RESPONSE_BIT:
                continue
            if event_type & _LEGACY_BIT:
                pdu_type = _get_legacy_pdu_type(event_type)
            else:
                pdu_type = EXTENDED_PDU_TYPE
                has_more = event_type & _DATA_STATUS_MASK == _MORE_DATA_STATUS
                data = self._join_fragments((address, set_id), data, offset_s, has_more=has_more)
            if data:
                phy = _PHY_NAMES.get(secondary_phy or primary_phy, "")
                yield _create_pdu(pdu_type, address_type, address, data), rssi_dbm, phy

    def _join_fragments(self, key: tuple[bytes, int], data: bytes, offset_s: float, *, has_more: bool) -> bytes:
        """Return the data of the whole advertisement, or nothing while more of it is expected."""
        if previous := self._fragments.pop(key, None):
            is_recent = offset_s - previous.offset_s <= _FRAGMENT_TIMEOUT_S
            if is_recent and len(previous.data) + len(data) <= _MAX_JOINED_DATA_SIZE:
                data = previous.data + data
            else:
                self._counts["incomplete_advertisements"] += 1
        if not has_more:
            return data
        if len(self._fragments) >= _MAX_PENDING_ADVERTISEMENTS:
            del self._fragments[next(iter(self._fragments))]
            self._counts["incomplete_advertisements"] += 1
        self._fragments[key] = _Fragments(data, offset_s)
        return b""


def _get_legacy_pdu_type(event_type: int) -> int:
    if event_type & _CONNECTABLE_BIT:
        return _ADV_IND
    return _ADV_SCAN_IND if event_type & _SCANNABLE_BIT else _ADV_NONCONN_IND


def _create_pdu(pdu_type: int, address_type: int, address: bytes, data: bytes) -> bytes:
    """Return a PDU of `pdu_type` if that can hold `data`, or else an extended PDU, whose length field may saturate."""
    payload = address + data
    if pdu_type == EXTENDED_PDU_TYPE or len(data) > _MAX_LEGACY_DATA_SIZE:
        pdu_type = EXTENDED_PDU_TYPE
        payload = _EXTENDED_HEADER + payload
    address_bit = _RANDOM_ADDRESS_BIT if address_type & 1 else 0
    return bytes((pdu_type | address_bit, min(len(payload), _MAX_LENGTH_FIELD))) + payload


@lru_cache(maxsize=256)
def _create_signal(rssi_dbm: int) -> RadioSignal:
    return ble.create_signal(None, rssi_dbm=None if rssi_dbm == _UNKNOWN_RSSI else rssi_dbm)
