"""Packets as pcap 2.4 files: radiotap for Wi-Fi, and the link layer with a pseudo-header for Bluetooth LE."""

import re
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from dronewatch.protocols import ble, ieee80211
from dronewatch.results import Packet

_SNAPSHOT_LENGTH = 65_535
_MAX_UNIX_TIME_S = 2**32 - 1
_RADIOTAP_LINK_TYPE = 127
_BLE_LINK_TYPE = 256

_RADIOTAP_HEADER = struct.Struct("<2xHIBB")  # the length, the presence bits, the flags and the rate
_RADIOTAP_FLAGS_PRESENT = 1 << 1
_RADIOTAP_RATE_PRESENT = 1 << 2
_RADIOTAP_CHANNEL_PRESENT = 1 << 3
_RADIOTAP_SIGNAL_PRESENT = 1 << 5
_RADIOTAP_MODULATION_FLAGS = {"DSSS": 0x0020, "OFDM": 0x0040}
_RADIOTAP_2_GHZ_FLAG = 0x0080
_RADIOTAP_5_GHZ_FLAG = 0x0100
_MIN_5_GHZ_MHZ = 4900
_WIFI_PHY_PATTERN = re.compile(r"(DSSS|OFDM) ([\d.]+) Mb/s")

# The RF channel, the signal in dBm, the flags, and then the packet's access address.
_BLE_HEADER = struct.Struct("<Bb6xHI")
_BLE_FLAGS = 0x0001 | 0x0400 | 0x0800  # dewhitened, with a CRC that was checked and is valid
_BLE_SIGNAL_VALID_FLAG = 0x0002
_BLE_AUXILIARY_FLAG = 0x0080  # without it, Wireshark takes a packet on a data channel for a connection's
_BLE_PHY_FLAGS = {"2M": 0x4000, "Coded": 0x8000}
_BLE_EXTENDED_PDU_TYPE = 7
_BLE_FIRST_PRIMARY_INDEX = 37
_BLE_RF_CHANNELS = {center_hz: number for number, center_hz in enumerate(sorted(ble.CHANNEL_CENTERS_HZ))}
_BLE_PRIMARY_CENTERS_HZ = ble.CHANNEL_CENTERS_HZ[_BLE_FIRST_PRIMARY_INDEX:]
_BLE_UNKNOWN_RF_CHANNEL = 255  # an adapter reports no channel, and the format has no flag for that


class PcapFormat(NamedTuple):
    file_name: str
    pcap_link_type: int
    encode_packet: Callable[[Packet], bytes]


def write_pcap(path: Path, pcap_link_type: int, frames: Iterable[tuple[float, bytes]]) -> None:
    """Write `frames`, each a Unix time and the result of the format's `encode_packet`."""
    from dpkt import pcap  # it loads every protocol parser, which a node without such alerts does not need

    with path.open("wb") as file:
        # The time is rounded here, because dpkt can round its fraction up to a million microseconds.
        pcap.Writer(file, _SNAPSHOT_LENGTH, pcap_link_type).writepkts(
            (min(round(time_s, 6), _MAX_UNIX_TIME_S), data) for time_s, data in frames
        )


def _encode_wifi_packet(packet: Packet) -> bytes:
    """The frame has no FCS, and the header omits what the receiver did not report."""
    phy = _WIFI_PHY_PATTERN.fullmatch(packet.phy)
    presence_bits = _RADIOTAP_FLAGS_PRESENT | (_RADIOTAP_RATE_PRESENT if phy else 0)
    fields = b""
    signal = packet.signal
    if signal and signal.center_hz >= min(ieee80211.CHANNEL_CENTERS_HZ.values()):  # else the tuning is unknown
        center_mhz = min(round(signal.center_hz / 1e6), 0xFFFF)
        flags = _RADIOTAP_5_GHZ_FLAG if center_mhz >= _MIN_5_GHZ_MHZ else _RADIOTAP_2_GHZ_FLAG
        presence_bits |= _RADIOTAP_CHANNEL_PRESENT
        fields += struct.pack("<HH", center_mhz, flags | (_RADIOTAP_MODULATION_FLAGS[phy[1]] if phy else 0))
    if (rssi_dbm := _get_rssi_dbm(packet)) is not None:
        presence_bits |= _RADIOTAP_SIGNAL_PRESENT
        fields += struct.pack("b", rssi_dbm)
    rate = round(2 * float(phy[2])) if phy else 0  # in 500 kb/s; if it is absent, this byte aligns the channel
    header = _RADIOTAP_HEADER.pack(_RADIOTAP_HEADER.size + len(fields), presence_bits, 0, rate)
    return header + fields + packet.payload


def _encode_ble_packet(packet: Packet) -> bytes:
    """A Coded packet whose coding is not reported is written as S=8, which Remote ID uses."""
    center_hz = packet.signal.center_hz if packet.signal else 0.0
    phy_name = packet.phy.partition(" ")[0]
    rssi_dbm = _get_rssi_dbm(packet)
    flags = _BLE_FLAGS | _BLE_PHY_FLAGS.get(phy_name, 0) | (0 if rssi_dbm is None else _BLE_SIGNAL_VALID_FLAG)
    if packet.payload[0] & 0xF == _BLE_EXTENDED_PDU_TYPE and center_hz not in _BLE_PRIMARY_CENTERS_HZ:
        flags |= _BLE_AUXILIARY_FLAG
    rf_channel = _BLE_RF_CHANNELS.get(center_hz, _BLE_UNKNOWN_RF_CHANNEL)
    header = _BLE_HEADER.pack(rf_channel, rssi_dbm or 0, flags, ble.ADVERTISING_ACCESS_ADDRESS)
    coding_indicator = bytes([packet.phy == "Coded S=2"]) if phy_name == "Coded" else b""
    return header + coding_indicator + packet.payload + ble.compute_crc(packet.payload)


def _get_rssi_dbm(packet: Packet) -> int | None:
    """Return the level in the range of a signed byte."""
    rssi_dbm = packet.signal.rssi_dbm if packet.signal else None
    return None if rssi_dbm is None else min(max(round(rssi_dbm), -128), 127)


# By the link type of a packet.
PCAP_FORMATS = {
    ieee80211.LINK_TYPE: PcapFormat("wifi.pcap", _RADIOTAP_LINK_TYPE, _encode_wifi_packet),
    ble.LINK_TYPE: PcapFormat("bluetooth.pcap", _BLE_LINK_TYPE, _encode_ble_packet),
}
