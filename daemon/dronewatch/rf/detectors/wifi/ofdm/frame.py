"""The format of a legacy 802.11 OFDM frame: short training, long training, the SIGNAL symbol, and the data symbols.

Lengths are in samples at SAMPLE_RATE. Arrays over carriers are in ascending frequency.
"""

from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array

SAMPLE_RATE = 20e6
FFT_SIZE = 64
PREFIX_LENGTH = 16
SYMBOL_LENGTH = FFT_SIZE + PREFIX_LENGTH
CARRIER_SPACING_HZ = SAMPLE_RATE / FFT_SIZE
SHORT_TRAINING_PERIOD = 16
TRAINING_FIELD_LENGTH = 160  # of each of the two
# The long training field ends with two whole symbols, the first of which starts here.
LONG_SYMBOL_START = 2 * TRAINING_FIELD_LENGTH - 2 * FFT_SIZE
HEADER_LENGTH = 2 * TRAINING_FIELD_LENGTH + SYMBOL_LENGTH  # up to the first data symbol

MAX_CARRIER = 26
CARRIERS = np.arange(-MAX_CARRIER, MAX_CARRIER + 1)
PILOT_INDICES = MAX_CARRIER + np.array([-21, -7, 7, 21])
PILOT_VALUES = np.array([1, 1, 1, -1], np.float32)
DATA_INDICES = np.setdiff1d(np.flatnonzero(CARRIERS), PILOT_INDICES)
LONG_TRAINING = np.array(
    [{"+": 1, "-": -1, "0": 0}[sign] for sign in "++--++-+-++++++--++-+-++++0+--++-+-+-----++--+-+-++++"], np.float32
)

CODE_TAPS = ((0, 2, 3, 5, 6), (0, 1, 2, 3, 6))
SERVICE_BITS = 16  # zeros before the MAC frame, from whose first SCRAMBLER_BITS a receiver learns the scrambler's state
TAIL_BITS = 6
SCRAMBLER_BITS = 7
SCRAMBLER_TAP = 4  # s(n) = s(n - SCRAMBLER_TAP) + s(n - SCRAMBLER_BITS)
SCRAMBLER_PERIOD = 127
# SIGNAL has the rate, a reserved zero, the frame's size in bytes, an even parity bit and the tail.
SIGNAL_RATE_BITS = 4
SIGNAL_SIZE_START = 5
SIGNAL_SIZE_BITS = 12
_INTERLEAVER_COLUMNS = 16


class Rate(NamedTuple):
    mbps: int
    signal_code: int  # SIGNAL's first four bits, the least significant of which is sent first
    bits_per_carrier: int
    puncturing_mask: tuple[int, ...]  # the coded bits that are sent

    @property
    def data_bits_per_symbol(self) -> int:
        return round(self.mbps * 1e6 * SYMBOL_LENGTH / SAMPLE_RATE)

    def count_data_symbols(self, frame_size: int) -> int:
        """Return the number of symbols for a MAC frame of `frame_size` bytes, with its FCS."""
        return -(-(SERVICE_BITS + 8 * frame_size + TAIL_BITS) // self.data_bits_per_symbol)

    def compute_duration_s(self, frame_size: int) -> float:
        return (HEADER_LENGTH + SYMBOL_LENGTH * self.count_data_symbols(frame_size)) / SAMPLE_RATE

    def compute_bit_order(self) -> Array:
        """Return, for each bit on a symbol's data carriers, its index in the encoder's output for that symbol."""
        sent_indices = np.flatnonzero(np.resize(self.puncturing_mask, 2 * self.data_bits_per_symbol))
        bit_count = len(sent_indices)
        rows, columns = np.divmod(np.arange(bit_count), _INTERLEAVER_COLUMNS)
        transposed = bit_count // _INTERLEAVER_COLUMNS * columns + rows
        bits_per_axis = max(self.bits_per_carrier // 2, 1)
        bit_order = np.empty(bit_count, np.int64)
        bit_order[transposed - transposed % bits_per_axis + (transposed - columns) % bits_per_axis] = sent_indices
        return bit_order


_ONE_HALF = (1, 1)
_TWO_THIRDS = (1, 1, 1, 0)
_THREE_QUARTERS = (1, 1, 1, 0, 0, 1)
# SIGNAL itself is sent at the first rate.
RATES = (
    Rate(6, 0b1011, 1, _ONE_HALF),
    Rate(9, 0b1111, 1, _THREE_QUARTERS),
    Rate(12, 0b1010, 2, _ONE_HALF),
    Rate(18, 0b1110, 2, _THREE_QUARTERS),
    Rate(24, 0b1001, 4, _ONE_HALF),
    Rate(36, 0b1101, 4, _THREE_QUARTERS),
    Rate(48, 0b1000, 6, _TWO_THIRDS),
    Rate(54, 0b1100, 6, _THREE_QUARTERS),
)


def _create_scrambling_sequence() -> Array:
    bits = [1] * SCRAMBLER_BITS
    for _ in range(SCRAMBLER_PERIOD):
        bits.append(bits[-SCRAMBLER_TAP] ^ bits[-SCRAMBLER_BITS])
    return np.array(bits[SCRAMBLER_BITS:], np.uint8)


# One period. A transmitter scrambles each frame from an arbitrary position in it.
SCRAMBLING_SEQUENCE = _create_scrambling_sequence()
# The factor on each symbol's PILOT_VALUES, starting with SIGNAL.
PILOT_POLARITIES = 1 - 2 * SCRAMBLING_SEQUENCE.astype(np.float32)
