"""Conversion of the link-layer frames of Bluetooth LE sniffers to packets."""

import struct
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from dronewatch.messages import RadioSignal
from dronewatch.protocols import ble
from dronewatch.results import Packet

_ACCESS_ADDRESS = ble.ADVERTISING_ACCESS_ADDRESS.to_bytes(4, "little")
_PDU_HEADER_SIZE = 2
_EMPTY_FRAME_SIZE = len(_ACCESS_ADDRESS) + _PDU_HEADER_SIZE + ble.CRC_SIZE
_UNCODED_PHY_NAMES = {0: "1M", 1: "2M"}
_CODED_PHY = 2
_CODED_PHY_NAMES = {0: "Coded S=8", 1: "Coded S=2"}  # by the coding indicator

_RF_HEADER = struct.Struct("<Bb6xH")  # the RF channel, the signal in dBm and the flags
_SIGNAL_VALID_FLAG = 0x0002
_CRC_CHECKED_FLAG = 0x0400
_CRC_VALID_FLAG = 0x0800
_PHY_SHIFT = 14
_CHANNEL_INDICES = {round((hz - 2402e6) / 2e6): index for index, hz in enumerate(ble.CHANNEL_CENTERS_HZ)}

_NORDIC_HEADER = struct.Struct("<8xBBB6x")  # the flags, the channel index and the negated signal in dBm
_NORDIC_CRC_VALID_FLAG = 0x01
_NORDIC_PHY_SHIFT = 4
_NORDIC_PHY_MASK = 0x07


class SnifferConverter:
    """It counts `frames`, `frames_with_bad_checksum` and `invalid_frames`. Only advertisements become packets.

    A sniffer's CRC flag is final, because some sniffers do not store the CRC itself.
    """

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts

    def convert_bare_frame(self, data: bytes, offset_s: float, unix_time_s: float | None = None) -> Sequence[Packet]:
        """Return the packet, if any, in an access address, a PDU and a CRC."""
        self._counts["frames"] += 1
        # No header states the PHY. Only the position of the length field shows a coding indicator.
        payload_size = len(data) - _EMPTY_FRAME_SIZE
        is_coded = payload_size > 0 and data[5] != payload_size and data[6] == payload_size - 1
        pdu = self._extract_pdu(data, 0, is_coded=is_coded, is_crc_valid=None)
        return (Packet(ble.LINK_TYPE, pdu, offset_s, _create_signal(None, None), None, "", unix_time_s),) if pdu else ()

    def convert_rf_frame(self, data: bytes, offset_s: float, unix_time_s: float | None = None) -> Sequence[Packet]:
        """Return the packet, if any, in a frame that follows the pseudo-header of pcap's link type 256."""
        self._counts["frames"] += 1
        if len(data) < _RF_HEADER.size:
            self._counts["invalid_frames"] += 1
            return ()
        rf_channel, rssi_dbm, flags = _RF_HEADER.unpack_from(data)
        phy_code = flags >> _PHY_SHIFT
        is_crc_valid = bool(flags & _CRC_VALID_FLAG) if flags & _CRC_CHECKED_FLAG else None
        pdu = self._extract_pdu(data, _RF_HEADER.size, is_coded=phy_code == _CODED_PHY, is_crc_valid=is_crc_valid)
        if not pdu:
            return ()
        signal = _create_signal(_CHANNEL_INDICES.get(rf_channel), rssi_dbm if flags & _SIGNAL_VALID_FLAG else None)
        phy = _get_phy_name(data, _RF_HEADER.size, phy_code)
        return (Packet(ble.LINK_TYPE, pdu, offset_s, signal, None, phy, unix_time_s),)

    def convert_nordic_frame(self, data: bytes, offset_s: float, unix_time_s: float | None = None) -> Sequence[Packet]:
        """Return the packet, if any, in a frame of the nRF Sniffer."""
        self._counts["frames"] += 1
        if len(data) < _NORDIC_HEADER.size:
            self._counts["invalid_frames"] += 1
            return ()
        flags, channel_index, loss_db = _NORDIC_HEADER.unpack_from(data)
        phy_code = flags >> _NORDIC_PHY_SHIFT & _NORDIC_PHY_MASK
        is_crc_valid = bool(flags & _NORDIC_CRC_VALID_FLAG)
        pdu = self._extract_pdu(data, _NORDIC_HEADER.size, is_coded=phy_code == _CODED_PHY, is_crc_valid=is_crc_valid)
        if not pdu:
            return ()
        signal = _create_signal(channel_index if channel_index < len(ble.CHANNEL_CENTERS_HZ) else None, -loss_db)
        phy = _get_phy_name(data, _NORDIC_HEADER.size, phy_code)
        return (Packet(ble.LINK_TYPE, pdu, offset_s, signal, None, phy, unix_time_s),)

    def _extract_pdu(self, data: bytes, offset: int, *, is_coded: bool, is_crc_valid: bool | None) -> bytes:
        """Return the PDU after the access address at `offset`, or nothing. The CRC is computed if there is no flag."""
        if is_crc_valid is False:
            self._counts["frames_with_bad_checksum"] += 1
            return b""
        if not data.startswith(_ACCESS_ADDRESS, offset):
            return b""
        pdu = data[offset + len(_ACCESS_ADDRESS) + is_coded : -ble.CRC_SIZE]
        if len(pdu) < _PDU_HEADER_SIZE or len(pdu) < _PDU_HEADER_SIZE + pdu[1]:
            self._counts["invalid_frames"] += 1
            return b""
        if is_crc_valid is None and ble.compute_crc(pdu) != data[-ble.CRC_SIZE :]:
            self._counts["frames_with_bad_checksum"] += 1
            return b""
        return pdu


def _get_phy_name(data: bytes, access_address_offset: int, phy_code: int) -> str:
    if phy_code == _CODED_PHY:
        return _CODED_PHY_NAMES.get(data[access_address_offset + len(_ACCESS_ADDRESS)] & 0x03, "Coded")
    return _UNCODED_PHY_NAMES.get(phy_code, "")


@lru_cache(maxsize=4096)
def _create_signal(channel_index: int | None, rssi_dbm: int | None) -> RadioSignal:
    return ble.create_signal(channel_index, rssi_dbm=rssi_dbm)
