"""Coherent detection of DSSS symbols, with decision-directed loops for the carrier and the chip clock."""

import math

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, jit_kernel, jit_without_refcounts
from dronewatch.protocols.ieee80211_dsss import (
    BARKER_CODE,
    DELIMITER_BIT_COUNT,
    DQPSK_STEPS,
    LONG_PREAMBLE,
    SCRAMBLER_DELAYS,
    SHORT_PREAMBLE,
)
from dronewatch.rf.detectors.wifi.dsss_filters import despread_symbols, get_phasor

# The next symbol's position, the carrier's phase error and its frequency error in cycles per symbol. The phase includes
# the steps so far, so that the previous symbol is at +1.
LoopState = tuple[float, float, float]
# The samples in a symbol, and the carrier.
Timebase = tuple[float, float]

# A critically damped loop with a noise bandwidth of 25 kHz. It costs under 0.1 dB at the sensitivity limit.
_PHASE_GAIN = 0.08
_FREQUENCY_GAIN = _PHASE_GAIN**2 / 4
# It is updated once in this many symbols, which the processor can then decide in parallel.
_PHASE_INTERVAL = 4
# The timing is measured once in each block of symbols, from an early and a late correlation. The gain, in symbols,
# gives a time constant of 0.1 ms, so a clock error of 40 ppm leaves an error of 4 ns in a chip of 91 ns.
_BLOCK_SYMBOLS = 16
_TIMING_OFFSET = 0.3 / len(BARKER_CODE)
_TIMING_GAIN = 0.006
_LONG_DELIMITER = LONG_PREAMBLE.delimiter
_SHORT_DELIMITER = SHORT_PREAMBLE.delimiter
# The estimate of a weak frame's start may be early by this many symbols.
_MAX_START_ERROR = 32
_MAX_PREAMBLE_SYMBOLS = _MAX_START_ERROR + LONG_PREAMBLE.sync_bit_count + DELIMITER_BIT_COUNT


@jit_kernel
def find_delimiter(values: Float32, taps: Float32, timebase: Timebase, state: LoopState) -> tuple[int, LoopState, int]:
    """Return the delimiter of either preamble, or 0 if there is none, then the loops' and descrambler's state."""
    steps = np.empty(_BLOCK_SYMBOLS, np.int64)
    residuals = np.empty(_BLOCK_SYMBOLS, np.complex64)
    # `int` keeps numba from compiling the callees again for literal arguments.
    field = descrambler = int(np.int64(0))
    bits_per_symbol = int(np.int64(1))
    for _ in range(_MAX_PREAMBLE_SYMBOLS // _BLOCK_SYMBOLS):
        next_state = track_symbols(values, taps, timebase, state, bits_per_symbol, steps, residuals)
        for i in range(_BLOCK_SYMBOLS):
            bit, descrambler = _descramble_bit(steps[i] >> 1, descrambler)
            field = field >> 1 | bit << (DELIMITER_BIT_COUNT - 1)
            if field in (_LONG_DELIMITER, _SHORT_DELIMITER):
                state = track_symbols(values, taps, timebase, state, bits_per_symbol, steps[: i + 1], residuals)
                return field, state, descrambler
        state = next_state
    return 0, state, descrambler


@jit_without_refcounts
def track_symbols(
    values: Float32,
    taps: Float32,
    timebase: Timebase,
    state: LoopState,
    bits_per_symbol: int,
    steps: Array,
    residuals: Complex64,
) -> LoopState:
    """Fill `steps` with the next symbols' phase steps in quarter cycles, and return the loops' state after them.

    `residuals` receives each symbol divided by its decision, which is 1 in the absence of noise.
    """
    symbol_samples, carrier = timebase
    position, phase, frequency = state
    quadrant = 0  # of the previous symbol
    symbol_phase = phase
    error_sum = 0.0
    for first in range(0, len(steps), _BLOCK_SYMBOLS):
        block = residuals[first : min(first + _BLOCK_SYMBOLS, len(steps))]
        despread_symbols(values, taps, position, symbol_samples, carrier, block)
        for i in range(len(block)):
            symbol = block[i] * get_phasor(-phase)
            is_imaginary = (bits_per_symbol == 2) & (abs(symbol.imag) > abs(symbol.real))
            in_phase = symbol.imag if is_imaginary else symbol.real
            quadrature = (-symbol.real if is_imaginary else symbol.imag) * np.copysign(np.float32(1), in_phase)
            previous_quadrant, quadrant = quadrant, int(is_imaginary) + 2 * int(in_phase < 0)
            steps[first + i] = (quadrant - previous_quadrant) & 3
            block[i] = complex(abs(in_phase), quadrature)
            error_sum += _limit_error(quadrature) / (2 * math.pi)
            symbol_phase = phase
            if i % _PHASE_INTERVAL == _PHASE_INTERVAL - 1:
                frequency += _FREQUENCY_GAIN * error_sum
                phase += _PHASE_GAIN * error_sum
                error_sum = 0.0
            phase += frequency
        position += len(block) * symbol_samples
        if first + _BLOCK_SYMBOLS + 2 <= len(steps):
            # The last symbol is despread again, early and late, into elements that the next block overwrites.
            pair = residuals[first + _BLOCK_SYMBOLS : first + _BLOCK_SYMBOLS + 2]
            offset = _TIMING_OFFSET * symbol_samples
            despread_symbols(values, taps, position - symbol_samples - offset, 2 * offset, carrier, pair)
            timing_error = ((pair[1] - pair[0]) * get_phasor(-symbol_phase - quadrant / 4)).real
            position += _TIMING_GAIN * symbol_samples * _limit_error(timing_error)
    return position, phase + quadrant / 4, frequency


@jit_without_refcounts
def decode_steps(steps: Array, descrambler: int, out: Array) -> int:
    """Fill `out` with the bytes that `steps` encode, 8 or 4 for each, and return the next state of `descrambler`."""
    is_qpsk = len(steps) < 8 * len(out)
    for index in range(len(out)):
        value = 0
        for bit_index in range(8):
            if is_qpsk:
                received_bit = DQPSK_STEPS[steps[4 * index + bit_index // 2]] >> (1 - bit_index % 2) & 1
            else:
                received_bit = steps[8 * index + bit_index] >> 1
            bit, descrambler = _descramble_bit(received_bit, descrambler)
            value |= bit << bit_index
        out[index] = value
    return descrambler


@jit_without_refcounts
def _descramble_bit(received_bit: int, descrambler: int) -> tuple[int, int]:
    """Return the data bit, and `descrambler` with `received_bit` shifted into its bit 0."""
    descrambler = (descrambler << 1 | received_bit) & 0xFF
    return (descrambler ^ descrambler >> SCRAMBLER_DELAYS[0] ^ descrambler >> SCRAMBLER_DELAYS[1]) & 1, descrambler


@jit_without_refcounts
def _limit_error(error: np.float32) -> float:
    """Limit a loop's input to the amplitude of a symbol, so that a pulse of interference cannot unlock it."""
    return min(max(float(error), -1.0), 1.0)
