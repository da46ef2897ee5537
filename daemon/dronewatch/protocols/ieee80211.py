"""The IEEE 802.11 link layer: 20 MHz channels and the frame check sequence."""

import zlib

from dronewatch.messages import RadioSignal

# The payload of a packet with this link type is a MAC frame, without its FCS.
LINK_TYPE = "ieee80211"
FCS_SIZE = 4
FCS_RESIDUE = 0x2144DF1C  # the CRC-32 of any frame together with its correct FCS
MAX_LEGACY_FRAME_SIZE = 4095  # the most that a legacy physical layer's header can signal
# The first byte of the frames that can be a drone's.
BEACON = 0x80
PROBE_RESPONSE = 0x50
ACTION = 0xD0
SSID_ELEMENT = 0
VENDOR_ELEMENT = 221
CHANNEL_WIDTH_HZ = 20e6
CHANNEL_CENTERS_HZ = {
    **{number: (2407 + 5 * number) * 1e6 for number in range(1, 14)},
    14: 2484e6,
    **{number: (5000 + 5 * number) * 1e6 for number in (*range(36, 65, 4), *range(100, 145, 4), *range(149, 178, 4))},
}
# Remote ID may be sent once a second on these channels. On any other it must be sent five times a second.
REMOTE_ID_CHANNELS = (6, 149)

_CHANNEL_NAMES = {center_hz: f"Wi-Fi {number}" for number, center_hz in CHANNEL_CENTERS_HZ.items()}


def compute_fcs(frame: bytes) -> bytes:
    return zlib.crc32(frame).to_bytes(FCS_SIZE, "little")


def create_signal(center_hz: float, *, snr_db: float | None = None, rssi_dbm: float | None = None) -> RadioSignal:
    """Return the signal of a packet, with the name of the channel at `center_hz` if there is one."""
    channel = _CHANNEL_NAMES.get(center_hz)
    return RadioSignal(
        center_hz=center_hz, bandwidth_hz=CHANNEL_WIDTH_HZ, snr_db=snr_db, rssi_dbm=rssi_dbm, channel=channel
    )
