"""From a preamble to SIGNAL, and on to the start of the MAC header or to the whole frame."""

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, Record, Records, jit_kernel, jit_without_refcounts
from dronewatch.dsp.viterbi import create_trellis, decode_convolutional
from dronewatch.rf.detectors.wifi.mac_header import is_management_frame, is_relevant_header, is_relevant_size
from dronewatch.rf.detectors.wifi.ofdm import frame
from dronewatch.rf.detectors.wifi.ofdm.equaliser import (
    DATA_BITS_PER_SYMBOL,
    SUPPORTED_RATE_COUNT,
    create_tracking_state,
    demodulate_symbols,
)
from dronewatch.rf.detectors.wifi.ofdm.filter_bank import FilterBank
from dronewatch.rf.detectors.wifi.ofdm.synchronisation import (
    LEAD_LENGTH,
    NO_CHANNEL,
    WINDOW_ADVANCE,
    synchronise_frame,
)

PREFIX_SIZE = 16  # the MAC header up to the end of the transmitter's address
# `size` includes the FCS, and is 0 unless SIGNAL is valid and has a supported rate. `start` is the preamble's first
# sample in the snippet. `prefix` is set only if `is_relevant`.
HEADER_DTYPE = np.dtype(
    [(name, np.int64) for name in ("size", "rate_index", "channel_index")]
    + [(name, np.float64) for name in ("start", "snr")]
    + [("prefix", np.uint8, PREFIX_SIZE), ("is_relevant", np.bool_)],
    align=True,
)

_TRELLIS = create_trellis(frame.CODE_TAPS)
# 802.11n and later signal 6 Mb/s, and repeat a short training field within this length of their start.
_SECOND_TRAINING_LENGTH = 720
_SIGNAL_CODES = np.array([rate.signal_code for rate in frame.RATES])
# The decoder runs this far past the prefix, so that its last bits are as reliable as the others.
_LOOKAHEAD_BITS = 24
_TYPE_BITS = frame.SERVICE_BITS + 8 + _LOOKAHEAD_BITS
_PREFIX_BITS = frame.SERVICE_BITS + 8 * PREFIX_SIZE + _LOOKAHEAD_BITS
PREFIX_SYMBOL_COUNT = -(-_PREFIX_BITS // frame.RATES[0].data_bits_per_symbol)


def get_snippet_length(symbol_count: int, sample_rate: float) -> int:
    """Return the number of samples for `symbol_count` data symbols, with a margin for the error in the start."""
    length = LEAD_LENGTH + frame.HEADER_LENGTH + (symbol_count + 1) * frame.SYMBOL_LENGTH
    return round(length * sample_rate / frame.SAMPLE_RATE)


@jit_kernel
def read_frames(snippets: Complex64, preambles: Records, bank: FilterBank, max_size: int) -> tuple[Records, Array]:
    """Return the headers, HEADER_DTYPE, and the bytes, shape (n, max_size), of the frames in `snippets`.

    Each snippet starts LEAD_LENGTH before its preamble. If `max_size` is 0, only the prefixes of the frames that have a
    relevant size are decoded. No FCS is verified.
    """
    headers = np.zeros(len(preambles), HEADER_DTYPE)
    frames = np.zeros((len(preambles), max_size), np.uint8)
    trellis = _TRELLIS.copy()  # writable, like that of the decoder's other callers
    skipped_start = skipped_stop = 0.0
    channel_index = len(bank.offsets_hz) // 2
    for index in range(len(preambles)):
        start, header = preambles[index]["start"], headers[index]
        if not skipped_start < start < skipped_stop:
            header["channel_index"] = channel_index  # the likely one: that of the previous frame
            _read_frame(snippets[index], preambles[index], bank, trellis, header, frames[index])
            channel_index = header["channel_index"]
            if header["size"] and header["rate_index"] == 0:
                skipped_start = start + frame.HEADER_LENGTH * bank.sample_rate / frame.SAMPLE_RATE
                skipped_stop = start + _SECOND_TRAINING_LENGTH * bank.sample_rate / frame.SAMPLE_RATE
    return headers, frames


@jit_kernel
def _read_frame(
    iq: Complex64, preamble: Record, bank: FilterBank, trellis: Float32, header: Record, out: Array
) -> None:
    sync = synchronise_frame(iq, preamble, bank, header["channel_index"])
    if sync.channel_index == NO_CHANNEL:
        return
    state = create_tracking_state(bank, sync)
    soft_bits = np.empty(2 * DATA_BITS_PER_SYMBOL[0], np.float32)
    # The arguments are not literals, for each of which numba would compile the callee again.
    demodulate_symbols(iq, state, int(np.int64(0)), int(np.int64(0)), soft_bits)
    rate_index, size = _parse_signal(decode_convolutional(soft_bits, trellis, bool(np.bool_(True))))
    if rate_index >= SUPPORTED_RATE_COUNT:
        return
    header["size"] = size
    header["rate_index"] = rate_index
    header["channel_index"] = sync.channel_index
    header["start"] = sync.position + (WINDOW_ADVANCE - frame.LONG_SYMBOL_START) * bank.sample_rate / frame.SAMPLE_RATE
    header["snr"] = sync.snr

    is_whole = len(out) > 0
    if not (size <= len(out) if is_whole else is_relevant_size(size)):
        return
    frame_bits = frame.SERVICE_BITS + 8 * size + frame.TAIL_BITS
    symbol_bits = DATA_BITS_PER_SYMBOL[rate_index]
    soft_bits = np.empty(2 * ((frame_bits if is_whole else _PREFIX_BITS) + symbol_bits), np.float32)
    target = out[:size] if is_whole else header["prefix"][:1]
    symbol_count = 0
    # A prefix is read in two stages, because its first byte excludes most frames.
    for bit_count in (frame_bits if is_whole else _TYPE_BITS, np.int64(_PREFIX_BITS)):
        start = 2 * symbol_bits * symbol_count
        first_symbol, symbol_count = 1 + symbol_count, -(-bit_count // symbol_bits)
        demodulate_symbols(iq, state, rate_index, first_symbol, soft_bits[start : 2 * symbol_bits * symbol_count])
        # An 802.11n or later frame gives random bits, and so no valid SERVICE field.
        has_service = _descramble_bytes(decode_convolutional(soft_bits[: 2 * bit_count], trellis, is_whole), target)
        if is_whole or not (has_service and is_management_frame(target)):
            return
        target = header["prefix"][:]
    header["is_relevant"] = is_relevant_header(target)


@jit_without_refcounts
def _parse_signal(bits: Array) -> tuple[int, int]:
    """Return SIGNAL's rate index and frame size. The index is past the last rate if SIGNAL is not valid."""
    word = parity = 0
    for i in range(frame.SIGNAL_SIZE_START + frame.SIGNAL_SIZE_BITS + 1):
        word |= int(np.int64(bits[i])) << i
        parity ^= int(np.int64(bits[i]))
    rate_index = 0
    # The comparison includes the reserved bit, which is zero.
    while rate_index < len(_SIGNAL_CODES) and _SIGNAL_CODES[rate_index] != word % (1 << frame.SIGNAL_SIZE_START):
        rate_index += 1
    size = (word >> frame.SIGNAL_SIZE_START) % (1 << frame.SIGNAL_SIZE_BITS)
    return len(_SIGNAL_CODES) if parity else rate_index, size


@jit_without_refcounts
def _descramble_bytes(bits: Array, out: Array) -> bool:
    """Fill `out` with the bytes after the SERVICE field of `bits`, and return whether that field is all zeros."""
    register = 0  # the scrambler's next SCRAMBLER_BITS outputs, the earliest in the least significant bit
    for i in range(frame.SCRAMBLER_BITS):
        register |= int(np.int64(bits[i])) << i
    service = byte = 0
    for i in range(frame.SERVICE_BITS + 8 * len(out)):
        byte = (byte >> 1) | ((int(np.int64(bits[i])) ^ register) & 1) << 7
        feedback = (register ^ (register >> (frame.SCRAMBLER_BITS - frame.SCRAMBLER_TAP))) & 1
        register = (register >> 1) | feedback << (frame.SCRAMBLER_BITS - 1)
        if i < frame.SERVICE_BITS:
            service |= byte
        else:
            out[(i - frame.SERVICE_BITS) >> 3] = byte
    return service == 0
