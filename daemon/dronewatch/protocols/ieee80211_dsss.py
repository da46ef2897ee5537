"""The DSSS physical layer of IEEE 802.11b: its spreading code, preambles and PLCP header.

A frame is a sync field, a delimiter, the header and the MAC frame, all scrambled. Each field's lowest bit is first.
"""

import binascii
import struct
from typing import NamedTuple

SYMBOL_RATE = 1e6
BARKER_CODE = (1, -1, 1, 1, -1, 1, 1, 1, -1, -1, -1)
CHIP_RATE = SYMBOL_RATE * len(BARKER_CODE)
# The scrambler adds its own outputs of this many bits earlier to each bit.
SCRAMBLER_DELAYS = (4, 7)
# At 2 Mb/s, the phase step in quarter cycles of each pair of bits, indexed by twice the first plus the second.
# The mapping is its own inverse. At 1 Mb/s, a 1 is a step of two quarter cycles.
DQPSK_STEPS = (0, 1, 3, 2)

DELIMITER_BIT_COUNT = 16
PLCP_HEADER_SIZE = 6
_PLCP_FIELDS = struct.Struct("<BBH")  # rate, service, duration
_RATE_UNITS_PER_MBPS = 10
_REVERSED_BYTES = bytes(int(f"{value:08b}"[::-1], 2) for value in range(256))


class Preamble(NamedTuple):
    """The sync field and the delimiter, which are sent at 1 Mb/s."""

    sync_bit: int
    sync_bit_count: int
    delimiter: int
    header_rate_mbps: int

    @property
    def symbol_count(self) -> int:
        """The number of symbols before the MAC frame, including those of the PLCP header."""
        return self.sync_bit_count + DELIMITER_BIT_COUNT + 8 * PLCP_HEADER_SIZE // self.header_rate_mbps


LONG_PREAMBLE = Preamble(sync_bit=1, sync_bit_count=128, delimiter=0xF3A0, header_rate_mbps=1)
SHORT_PREAMBLE = Preamble(sync_bit=0, sync_bit_count=56, delimiter=0x05CF, header_rate_mbps=2)


class PlcpHeader(NamedTuple):
    rate_mbps: float
    duration_us: int  # of the MAC frame


def encode_plcp_header(header: PlcpHeader, *, service: int = 0) -> bytes:
    fields = _PLCP_FIELDS.pack(round(_RATE_UNITS_PER_MBPS * header.rate_mbps), service, header.duration_us)
    return fields + _compute_plcp_crc(fields)


def parse_plcp_header(data: bytes) -> PlcpHeader | None:
    """Return the header in `data`, which has PLCP_HEADER_SIZE bytes, or None if its CRC is wrong."""
    fields = data[: _PLCP_FIELDS.size]
    if _compute_plcp_crc(fields) != data[_PLCP_FIELDS.size :]:
        return None
    rate, _, duration_us = _PLCP_FIELDS.unpack(fields)
    return PlcpHeader(rate / _RATE_UNITS_PER_MBPS, duration_us)


def _compute_plcp_crc(fields: bytes) -> bytes:
    """Return the inverted CCITT CRC-16 of the bits in their order on air. Its highest bit is sent first."""
    crc = binascii.crc_hqx(fields.translate(_REVERSED_BYTES), 0xFFFF) ^ 0xFFFF
    return crc.to_bytes(2, "big").translate(_REVERSED_BYTES)
