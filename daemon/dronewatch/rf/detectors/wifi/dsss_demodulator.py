"""The demodulation of one DSSS frame: first its headers, and then, if they are relevant, its MAC frame."""

import math
import zlib
from typing import Literal, NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32
from dronewatch.dsp.sample_formats import to_complex
from dronewatch.protocols.ieee80211 import CHANNEL_WIDTH_HZ, FCS_RESIDUE
from dronewatch.protocols.ieee80211_dsss import (
    LONG_PREAMBLE,
    PLCP_HEADER_SIZE,
    SHORT_PREAMBLE,
    SYMBOL_RATE,
    parse_plcp_header,
)
from dronewatch.rf.detectors.wifi.dsss_acquisition import (
    MAX_START_DISTANCE,
    MIN_SYMBOL_COUNT,
    find_frame_start,
    train_combiner,
)
from dronewatch.rf.detectors.wifi.dsss_filters import ChannelFilter
from dronewatch.rf.detectors.wifi.dsss_tracking import LoopState, Timebase, decode_steps, find_delimiter, track_symbols
from dronewatch.rf.detectors.wifi.mac_header import is_relevant_header, is_relevant_size
from dronewatch.rf.detectors.wifi.receiver import remove_fcs
from dronewatch.rf.sample_history import SampleHistory

# Samples are taken with this margin, in symbols, for the length of the combiner and the drift of the chip clock.
MARGIN_SYMBOLS = 4
# The headers are read from the samples up to this many symbols after a Barker peak.
HEADER_SPAN_SYMBOLS = MIN_SYMBOL_COUNT + MARGIN_SYMBOLS

_RATES_MBPS = (1, 2)
_MAC_HEADER_SIZE = 16  # up to the end of the transmitter's address, which is within HEADER_SPAN_SYMBOLS
_PREAMBLES = {preamble.delimiter: preamble for preamble in (LONG_PREAMBLE, SHORT_PREAMBLE)}
# After a wrong FCS, every combination of the second-best decisions for this many symbols is tried. That gains over
# 1 dB, and accepts a corrupt frame with a probability of 2^8 / 2^32.
_UNCERTAIN_SYMBOL_COUNT = 8
# Noise is relative to a despread symbol's power. Above the maximum, 1 symbol in 100 is wrong, and none are corrected.
_MIN_NOISE_POWER = 1e-9
_MAX_NOISE_POWER = 0.4


class Rejection(NamedTuple):
    """A Barker peak that belongs to no relevant frame."""

    reason: Literal["no_header", "irrelevant"]
    stop: float | None = None  # the sample of the segment at which its Barker code ends, if that is known


class _Cursor(NamedTuple):
    """The demodulator's state before a symbol."""

    taps: Float32
    timebase: Timebase
    loop_state: LoopState
    descrambler: int


class AcquiredFrame(NamedTuple):
    """A frame whose headers are relevant. `start` and `stop` are fractional sample indices in the capture segment."""

    start: float
    stop: float
    rate_mbps: int
    size: int  # in bytes, with the FCS
    mac_header: bytes  # its first bytes, which no checksum has verified
    power: float  # of a despread symbol
    cursor: _Cursor  # at the start of the MAC frame, relative to `first_sample`
    first_sample: int


class _Decisions(NamedTuple):
    data: Array  # uint8
    steps: Array
    residuals: Complex64
    next_cursor: _Cursor


def acquire_frame(
    history: SampleHistory, channel: ChannelFilter, position: float, power: float
) -> AcquiredFrame | Rejection:
    """Read the headers of the frame that has a symbol of `power` at `position`, and stop as early as they allow."""
    symbol_samples = channel.symbol_samples
    origin = max(math.floor(position - (MAX_START_DISTANCE + MARGIN_SYMBOLS) * symbol_samples), history.start)
    stop = math.floor(position + HEADER_SPAN_SYMBOLS * symbol_samples)
    values = to_complex(history.get_samples(origin, stop)).view(np.float32)
    has_start, start, has_min_length = find_frame_start(values, channel.taps, symbol_samples, position - origin, power)
    if not has_start:
        return Rejection("no_header")
    if not has_min_length:
        return Rejection("irrelevant", position)

    taps, start, carrier, power = train_combiner(values, *channel, start)
    timebase = (symbol_samples, carrier)
    delimiter, loop_state, descrambler = find_delimiter(values, taps, timebase, (start, 0.0, 0.0))
    preamble = _PREAMBLES.get(delimiter)
    if preamble is None:
        return Rejection("no_header")
    cursor = _Cursor(taps, timebase, loop_state, descrambler)
    header_data, _, _, cursor = _read_bytes(values, cursor, PLCP_HEADER_SIZE, preamble.header_rate_mbps)
    header = parse_plcp_header(header_data.tobytes())
    if header is None:
        return Rejection("no_header")
    mac_position, phase, frequency = cursor.loop_state
    if header.rate_mbps not in _RATES_MBPS:
        return Rejection("irrelevant", origin + mac_position)
    rate_mbps = int(header.rate_mbps)
    size = header.duration_us * rate_mbps // 8
    frame_stop = origin + mac_position + header.duration_us * symbol_samples
    if not is_relevant_size(size):
        return Rejection("irrelevant", frame_stop)
    mac_header = _read_bytes(values, cursor, _MAC_HEADER_SIZE, rate_mbps).data
    if not is_relevant_header(mac_header):
        return Rejection("irrelevant", frame_stop)

    shift = math.floor(mac_position - symbol_samples)
    cursor = cursor._replace(loop_state=(mac_position - shift, phase + carrier * shift, frequency))
    frame_start = origin + mac_position - preamble.symbol_count * symbol_samples
    return AcquiredFrame(frame_start, frame_stop, rate_mbps, size, mac_header.tobytes(), power, cursor, origin + shift)


def demodulate_frame(frame: AcquiredFrame, samples: Array) -> tuple[bytes | None, float]:
    """Return the MAC frame without its FCS, or None if that is wrong, and the linear SNR in 20 MHz.

    `samples`, shape (n, 2), start at `frame.first_sample`.
    """
    decisions = _read_bytes(to_complex(samples).view(np.float32), frame.cursor, frame.size, frame.rate_mbps)
    errors = decisions.residuals.imag
    noise_power = max(2 * float(errors @ errors) / len(errors), _MIN_NOISE_POWER)
    payload = remove_fcs(decisions.data.tobytes())
    if payload is None and noise_power < _MAX_NOISE_POWER:
        payload = _correct_errors(decisions, frame.cursor.descrambler)
    return payload, SYMBOL_RATE / CHANNEL_WIDTH_HZ / noise_power


def warm_up_demodulator(channel: ChannelFilter) -> None:
    """Run every kernel, including those that only a valid frame reaches."""
    values = np.zeros(4 * len(channel.pulse), np.float32)
    find_frame_start(values, channel.taps, channel.symbol_samples, 0.0, 1.0)
    train_combiner(values, *channel, 0.0)
    cursor = _Cursor(channel.taps, (channel.symbol_samples, channel.carrier), (0.0, 0.0, 0.0), 0)
    find_delimiter(values, cursor.taps, cursor.timebase, cursor.loop_state)
    is_relevant_size(_MAC_HEADER_SIZE)
    is_relevant_header(_read_bytes(values, cursor, _MAC_HEADER_SIZE, 1).data)


def _read_bytes(values: Float32, cursor: _Cursor, size: int, rate_mbps: int) -> _Decisions:
    taps, timebase, loop_state, descrambler = cursor
    symbol_count = 8 * size // rate_mbps
    data = np.empty(size, np.uint8)
    steps = np.empty(symbol_count, np.int64)
    residuals = np.empty(symbol_count, np.complex64)
    loop_state = track_symbols(values, taps, timebase, loop_state, rate_mbps, steps, residuals)
    descrambler = decode_steps(steps, descrambler, data)
    return _Decisions(data, steps, residuals, _Cursor(taps, timebase, loop_state, descrambler))


def _correct_errors(decisions: _Decisions, descrambler: int) -> bytes | None:
    """Return the frame without its FCS, if other decisions for the least certain symbols make the FCS correct."""
    data, steps, residuals, _ = decisions
    if len(steps) == 8 * len(data):
        margins = residuals.real
        rotations = np.full(len(steps), 2)
    else:
        margins = residuals.real - np.abs(residuals.imag)
        rotations = np.where(residuals.imag > 0, 1, -1)
    symbol_indices = np.argpartition(margins, _UNCERTAIN_SYMBOL_COUNT)[:_UNCERTAIN_SYMBOL_COUNT].tolist()
    changed_data = np.empty_like(data)

    def decode_with_changes(changed_indices: list[int]) -> bytes:
        changed_steps = steps.copy()
        for index in changed_indices:  # a symbol's phase enters its own step and the next
            changed_steps[index] += rotations[index]
            changed_steps[index + 1 : index + 2] -= rotations[index]
        decode_steps(changed_steps & 3, descrambler, changed_data)
        return changed_data.tobytes()

    # The CRC is linear, so the effect of a combination is the sum of the effects of its symbols.
    crc = zlib.crc32(data.tobytes())
    combination_crcs = [crc]
    for index in symbol_indices:
        difference = crc ^ zlib.crc32(decode_with_changes([index]))
        combination_crcs += [other_crc ^ difference for other_crc in combination_crcs]
    if FCS_RESIDUE not in combination_crcs:
        return None
    combination = combination_crcs.index(FCS_RESIDUE)
    return remove_fcs(
        decode_with_changes([index for bit, index in enumerate(symbol_indices) if combination >> bit & 1])
    )
