"""The bit streams of the Bluetooth LE 1M and Coded physical layers: preambles, whitening and coding.

Bits and symbols are arrays of 0 and 1 in the order of transmission. A symbol of 1 is the higher frequency.
"""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dronewatch.protocols.ble import ADVERTISING_ACCESS_ADDRESS, CRC_SIZE

Bits = NDArray[np.uint8]
Phy = Literal["1M", "Coded S=8", "Coded S=2"]

SYMBOL_RATE = 1e6
BANDWIDTH_TIME_PRODUCT = 0.5
NOMINAL_MODULATION_INDEX = 0.5
SYMBOLS_PER_BIT: dict[Phy, int] = {"1M": 1, "Coded S=8": 8, "Coded S=2": 2}
PDU_HEADER_SIZE = 2
MAX_PDU_SIZE = PDU_HEADER_SIZE + 255
CODED_PREAMBLE_SYMBOLS = 80
CODED_TAIL_BITS = 3  # the zeros that reset the encoder at the end of each block

_1M_PREAMBLE = b"\xaa"
_CODED_PREAMBLE_PATTERN = (0, 0, 1, 1, 1, 1, 0, 0)
_CODING_INDICATORS = {"Coded S=8": (0, 0), "Coded S=2": (1, 0)}
_CODE_TAPS = ((1, 1, 1, 1), (1, 0, 1, 1))  # of each output, at delays 0 to 3
_S8_PATTERNS = np.array([(0, 0, 1, 1), (1, 1, 0, 0)], np.uint8)  # for a coded 0 and a coded 1


def unpack_bits(data: bytes) -> Bits:
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")


@cache
def get_whitening_bits(channel_index: int) -> Bits:
    """Return the sequence that is added to the PDU and the CRC on a channel, long enough for the largest PDU."""
    register = 0x40 | channel_index  # the polynomial is x^7 + x^4 + 1
    bits = np.empty(8 * (MAX_PDU_SIZE + CRC_SIZE), np.uint8)
    for index in range(len(bits)):
        bits[index] = register & 1
        register = (register >> 1) ^ (0x44 if register & 1 else 0)
    return bits


def encode_bits(bits: Bits, phy: Phy) -> Bits:
    """Return the symbols of `bits`, from an encoder that starts at zero. No tail is appended."""
    if phy == "1M":
        return bits
    outputs = [np.convolve(bits, taps)[: len(bits)] % 2 for taps in _CODE_TAPS]
    coded_bits = np.column_stack(outputs).astype(np.uint8).ravel()
    return coded_bits if phy == "Coded S=2" else _S8_PATTERNS[coded_bits].ravel()


def encode_sync_word(phy: Phy, access_address: int = ADVERTISING_ACCESS_ADDRESS) -> Bits:
    """Return the symbols before the PDU: the preamble and the access address, or the whole first Coded block."""
    address = access_address.to_bytes(4, "little")
    if phy == "1M":
        # The preamble's alternation continues into the first bit of the address.
        return np.concatenate((unpack_bits(_1M_PREAMBLE) ^ np.uint8(access_address & 1), unpack_bits(address)))
    preamble = np.resize(np.array(_CODED_PREAMBLE_PATTERN, np.uint8), CODED_PREAMBLE_SYMBOLS)
    block = np.append(unpack_bits(address), np.array(_CODING_INDICATORS[phy] + (0,) * CODED_TAIL_BITS, np.uint8))
    return np.concatenate((preamble, encode_bits(block, "Coded S=8")))
