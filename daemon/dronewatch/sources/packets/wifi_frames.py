"""Conversion of captured 802.11 frames, with or without a radiotap header, to packets."""

import struct
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from dronewatch.messages import RadioSignal
from dronewatch.protocols import ieee80211
from dronewatch.protocols.ieee80211 import FCS_RESIDUE, MAX_LEGACY_FRAME_SIZE
from dronewatch.results import Packet

_DECODED_FRAME_TYPES = frozenset((ieee80211.BEACON, ieee80211.PROBE_RESPONSE, ieee80211.ACTION))

_MIN_RADIOTAP_SIZE = 8
_MAX_PREFIX_SIZE = 132  # 32 presence words; drivers write one for each antenna and each namespace
# The alignment and size of each radiotap field, by its bit in the first presence word, up to the last one in use.
_FIELD_FORMATS = (
    *((8, 8), (1, 1), (1, 1), (2, 4), (2, 2), (1, 1), (1, 1), (2, 2), (2, 2), (2, 2)),
    *((1, 1), (1, 1), (1, 1), (1, 1), (2, 2), (2, 2), (1, 1), (1, 1), (4, 8)),
)
_FLAGS_BIT = 1
_RATE_BIT = 2
_CHANNEL_BIT = 3
_SIGNAL_BIT = 5
_EXTENDED_CHANNEL_BIT = 18  # macOS and the BSDs write this in place of the channel field
_USED_BITS = (_FLAGS_BIT, _RATE_BIT, _CHANNEL_BIT, _SIGNAL_BIT, _EXTENDED_CHANNEL_BIT)
_HAS_FCS_FLAG = 0x10
_BAD_FCS_FLAG = 0x40
# By the radiotap rate, whose unit is 500 kb/s.
_PHY_NAMES = {rate: f"DSSS {rate / 2:g} Mb/s" for rate in (2, 4, 11, 22)} | {
    rate: f"OFDM {rate / 2:g} Mb/s" for rate in (12, 18, 24, 36, 48, 72, 96, 108)
}
_MAX_CACHED_LAYOUTS = 64
_MAX_CACHED_FIELDS = 4096


class _RadiotapLayout(NamedTuple):
    """What follows from a header's prefix: its version, its length and its presence words."""

    prefix: bytes
    header_size: int
    used_bytes: slice  # from the first to the last field in use


class _RadiotapFields(NamedTuple):
    flags: int
    signal: RadioSignal | None
    phy: str


class WifiConverter:
    """Converts the frames of one interface. It counts `frames`, `frames_with_bad_checksum` and `invalid_frames`."""

    def __init__(self, counts: Counter[str]) -> None:
        self.center_hz: float | None = None  # the tuning to assume for a frame whose header states none
        self._counts = counts
        self._has_seen_fcs = False
        self._layout: _RadiotapLayout | None = None  # of the previous frame

    def convert_radiotap_frame(
        self, data: bytes, offset_s: float, unix_time_s: float | None = None
    ) -> Sequence[Packet]:
        """Return the packet, if any, in a radiotap header followed by a frame."""
        counts = self._counts
        counts["frames"] += 1
        layout = self._layout
        if layout is None or not data.startswith(layout.prefix):
            layout = self._layout = _parse_layout(data)
        if layout is None or len(data) < layout.header_size:
            counts["invalid_frames"] += 1
            return ()
        prefix, header_size, used_bytes = layout
        frame = data[header_size:]
        if not frame or frame[0] not in _DECODED_FRAME_TYPES:
            return ()
        if len(frame) > MAX_LEGACY_FRAME_SIZE:
            counts["invalid_frames"] += 1
            return ()
        flags, signal, phy = _parse_fields(prefix, data[used_bytes], self.center_hz)
        has_good_fcs = zlib.crc32(frame) == FCS_RESIDUE  # some drivers append the FCS without setting its flag
        if flags & _BAD_FCS_FLAG or (flags & _HAS_FCS_FLAG and not has_good_fcs):
            counts["frames_with_bad_checksum"] += 1
            return ()
        payload = frame[: -ieee80211.FCS_SIZE] if has_good_fcs else frame
        return (Packet(ieee80211.LINK_TYPE, payload, offset_s, signal, None, phy, unix_time_s),)

    def convert_bare_frame(self, data: bytes, offset_s: float, unix_time_s: float | None = None) -> Sequence[Packet]:
        """Return the packet, if any, in a frame. Once a frame has had an FCS, every later one must have it too."""
        self._counts["frames"] += 1
        if not data or data[0] not in _DECODED_FRAME_TYPES:
            return ()
        if len(data) > MAX_LEGACY_FRAME_SIZE:
            self._counts["invalid_frames"] += 1
            return ()
        if zlib.crc32(data) == FCS_RESIDUE:
            self._has_seen_fcs = True
            data = data[: -ieee80211.FCS_SIZE]
        elif self._has_seen_fcs:
            self._counts["frames_with_bad_checksum"] += 1
            return ()
        signal = ieee80211.create_signal(self.center_hz) if self.center_hz else None
        return (Packet(ieee80211.LINK_TYPE, data, offset_s, signal, None, "", unix_time_s),)


def _parse_layout(data: bytes) -> _RadiotapLayout | None:
    """Return None unless `data` starts with a consistent radiotap header."""
    header_size = int.from_bytes(data[2:4], "little")
    if not _MIN_RADIOTAP_SIZE <= header_size <= len(data) or data[0]:
        return None
    for prefix_size in range(_MIN_RADIOTAP_SIZE, min(header_size, _MAX_PREFIX_SIZE) + 1, 4):
        if not data[prefix_size - 1] & 0x80:  # no further presence word follows
            prefix = data[:prefix_size]
            used_bytes, _ = _locate_fields(prefix)
            return _RadiotapLayout(prefix, header_size, used_bytes) if used_bytes.stop <= header_size else None
    return None


@lru_cache(maxsize=_MAX_CACHED_LAYOUTS)
def _locate_fields(prefix: bytes) -> tuple[slice, dict[int, int]]:
    """Return the part of a header that has the fields in use, and their offsets in that part, by presence bit."""
    presence_bits = int.from_bytes(prefix[4:8], "little")
    offsets = {}
    offset = end = len(prefix)
    for bit, (alignment, size) in enumerate(_FIELD_FORMATS):
        if presence_bits >> bit & 1:
            offset += -offset % alignment + size
            if bit in _USED_BITS:
                offsets[bit] = offset - size
                end = offset
    start = min(offsets.values(), default=end)
    return slice(start, end), {bit: field_offset - start for bit, field_offset in offsets.items()}


@lru_cache(maxsize=_MAX_CACHED_FIELDS)
def _parse_fields(prefix: bytes, used_bytes: bytes, default_center_hz: float | None) -> _RadiotapFields:
    _, offsets = _locate_fields(prefix)

    def read_field(bit: int, field_format: str) -> int:
        """Return 0 for an absent field. Drivers also write 0 for a value that they do not know."""
        return int(struct.unpack_from(field_format, used_bytes, offsets[bit])[0]) if bit in offsets else 0

    frequency_mhz = read_field(_CHANNEL_BIT, "<H") or read_field(_EXTENDED_CHANNEL_BIT, "<4xH")
    center_hz = frequency_mhz * 1e6 or default_center_hz
    signal = ieee80211.create_signal(center_hz, rssi_dbm=read_field(_SIGNAL_BIT, "b") or None) if center_hz else None
    return _RadiotapFields(read_field(_FLAGS_BIT, "B"), signal, _PHY_NAMES.get(read_field(_RATE_BIT, "B"), ""))
