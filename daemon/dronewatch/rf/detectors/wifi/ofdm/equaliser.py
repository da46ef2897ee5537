"""From a synchronised frame's symbols to soft bits, with tracking of the carrier, the clock and interference."""

import math
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, Float64, jit_kernel, jit_without_refcounts
from dronewatch.rf.detectors.wifi.ofdm import frame
from dronewatch.rf.detectors.wifi.ofdm.filter_bank import (
    CENTER_INDEX,
    FIRST_CARRIER_INDEX,
    OUTPUT_COUNT,
    FilterBank,
    Tuner,
    compute_phasor,
    create_tuner,
    extract_carriers,
)
from dronewatch.rf.detectors.wifi.ofdm.synchronisation import Synchronisation, compute_power

# The rates up to 24 Mb/s. Beacons are sent at one of the mandatory rates: 6, 12 or 24 Mb/s.
SUPPORTED_RATE_COUNT = 5
DATA_BITS_PER_SYMBOL = np.array([rate.data_bits_per_symbol for rate in frame.RATES])
_BITS_PER_CARRIER = np.array([rate.bits_per_carrier for rate in frame.RATES])

# The Kalman filter's process noise for each symbol: an oscillator's phase noise, and its drift after it is keyed.
_PHASE_VARIANCE = 0.02**2
_FREQUENCY_VARIANCE = 0.002**2
# Wrong decisions raise a phase measurement's variance over that of known symbols by about this ratio.
_DECISION_VARIANCE_RATIO = 1.5
# The gain of the loop that follows the clock error is this over the standard deviation of a phase measurement, within
# the limits. At the lower limit, 40 ppm leaves the outer carriers 0.07 rad behind.
_SLOPE_GAIN_RAD = 0.012
_MIN_SLOPE_GAIN = 0.12
_MAX_SLOPE_GAIN = 0.5
# A soft decision is tanh(2 x / noise power), approximated by a clipped line of this slope.
_DECISION_SLOPE = 1.5
# A carrier is attenuated if its recent error exceeds the noise by this ratio, which noise alone rarely does.
_INTERFERENCE_RATIO = 2.0
_ERROR_AVERAGING_WEIGHT = 0.25
# From the middle of the long training symbols to SIGNAL, in symbols.
_FIRST_STEP = (1.5 * frame.FFT_SIZE + frame.PREFIX_LENGTH) / frame.SYMBOL_LENGTH

# The elements of `TrackingState.loop`. Frequency is in radians per symbol.
_FREQUENCY, _PHASE_ERROR, _CROSS_ERROR, _FREQUENCY_ERROR, _MEASUREMENT_ERROR = range(5)
# A symbol has this many rows of soft values: the sign and the magnitude of I, and then those of Q.
_SOFT_ROWS = 4
_DATA_INDICES = FIRST_CARRIER_INDEX + frame.DATA_INDICES
_PILOT_INDICES = FIRST_CARRIER_INDEX + frame.PILOT_INDICES


def _create_soft_bit_sources() -> Array:
    """Return, for each rate and each coded bit of a symbol, its index in the symbol's soft values."""
    # A punctured bit reads the centre carrier, which is zero.
    sources = np.full((SUPPORTED_RATE_COUNT, 2 * DATA_BITS_PER_SYMBOL[SUPPORTED_RATE_COUNT - 1]), CENTER_INDEX)
    for rate_sources, rate in zip(sources, frame.RATES, strict=False):
        rows = np.arange(0, _SOFT_ROWS, _SOFT_ROWS // rate.bits_per_carrier)
        rate_sources[rate.compute_bit_order()] = (_DATA_INDICES[:, None] + OUTPUT_COUNT * rows).reshape(-1)
    return sources.astype(np.uint8)


_SOFT_BIT_SOURCES = _create_soft_bit_sources()


class TrackingState(NamedTuple):
    """What is carried from each symbol to the next. The arrays over carriers have shape (OUTPUT_COUNT,)."""

    tuner: Tuner
    signal_position: float  # of SIGNAL's window, in samples of the snippet
    symbol_samples: float
    noise_power: float
    response: Complex64
    error_powers: Float32  # each carrier's recent distance from its decisions
    loop: Float64  # the Kalman filter's frequency and covariances
    # Scratch buffers.
    carriers: Complex64
    decisions: Complex64
    soft_values: Float32


@jit_kernel
def create_tracking_state(bank: FilterBank, sync: Synchronisation) -> TrackingState:
    """Return the state before SIGNAL. It takes over `sync.response`."""
    response = sync.response
    signal_energy = np.float32(0)
    error_powers = np.empty(OUTPUT_COUNT, np.float32)
    for i in range(OUTPUT_COUNT):
        signal_energy += compute_power(response[i])
        error_powers[i] = sync.noise_power
    variance = sync.noise_power / (2 * signal_energy)  # of the phase of one known symbol
    loop = np.zeros(_MEASUREMENT_ERROR + 1)
    loop[_PHASE_ERROR] = variance / 2
    loop[_FREQUENCY_ERROR] = 2 * _DECISION_VARIANCE_RATIO * variance * (frame.SYMBOL_LENGTH / frame.FFT_SIZE) ** 2
    loop[_MEASUREMENT_ERROR] = _DECISION_VARIANCE_RATIO * variance
    rate_ratio = bank.sample_rate / frame.SAMPLE_RATE
    return TrackingState(
        create_tuner(bank, sync.channel_index, sync.frequency_error_hz),
        sync.position + (2 * frame.FFT_SIZE + frame.PREFIX_LENGTH) * rate_ratio,
        frame.SYMBOL_LENGTH * rate_ratio,
        sync.noise_power,
        response,
        error_powers,
        loop,
        np.empty(OUTPUT_COUNT, np.complex64),
        np.empty(OUTPUT_COUNT, np.complex64),
        np.empty(_SOFT_ROWS * OUTPUT_COUNT, np.float32),
    )


@jit_without_refcounts
def demodulate_symbols(iq: Complex64, state: TrackingState, rate_index: int, first_symbol: int, out: Float32) -> None:
    """Fill `out` with the encoder's output as soft bits, for whole symbols, and advance `state`. SIGNAL is symbol 0."""
    bit_count = 2 * DATA_BITS_PER_SYMBOL[rate_index]
    sources = _SOFT_BIT_SOURCES[rate_index]
    carriers, decisions, soft_values = state.carriers, state.decisions, state.soft_values
    for symbol in range(first_symbol, first_symbol + len(out) // bit_count):
        extract_carriers(iq, state.signal_position + symbol * state.symbol_samples, state.tuner, carriers)
        _rotate_response(state.response, _predict_phase(state.loop, 1.0 if symbol else _FIRST_STEP), 0.0)
        _compute_soft_values(carriers, state, soft_values)
        _decide_symbol(soft_values, _BITS_PER_CARRIER[rate_index], symbol, decisions)
        _track_symbol(carriers, soft_values, decisions, state)
        _compute_soft_values(carriers, state, soft_values)
        symbol_bits = out[(symbol - first_symbol) * bit_count :]
        for i in range(bit_count):
            symbol_bits[i] = soft_values[sources[i]]


@jit_without_refcounts
def _predict_phase(loop: Float64, step: float) -> float:
    """Advance the Kalman filter by `step` symbols, and return the expected change of phase."""
    loop[_PHASE_ERROR] += 2 * step * loop[_CROSS_ERROR] + step**2 * loop[_FREQUENCY_ERROR] + _PHASE_VARIANCE
    loop[_CROSS_ERROR] += step * loop[_FREQUENCY_ERROR]
    loop[_FREQUENCY_ERROR] += _FREQUENCY_VARIANCE
    return float(step * loop[_FREQUENCY])


@jit_without_refcounts
def _correct_phase(loop: Float64, measured_error: float) -> float:
    """Update the Kalman filter with a symbol's phase error, and return the correction."""
    total_variance = loop[_PHASE_ERROR] + loop[_MEASUREMENT_ERROR]
    phase_gain = loop[_PHASE_ERROR] / total_variance
    frequency_gain = loop[_CROSS_ERROR] / total_variance
    loop[_FREQUENCY] += frequency_gain * measured_error
    loop[_FREQUENCY_ERROR] -= frequency_gain * loop[_CROSS_ERROR]
    loop[_CROSS_ERROR] *= 1 - phase_gain
    loop[_PHASE_ERROR] *= 1 - phase_gain
    return float(phase_gain * measured_error)


@jit_without_refcounts
def _rotate_response(response: Complex64, phase: float, slope: float) -> None:
    """Advance carrier k by `phase + k slope`. The second term must be small."""
    phasor = compute_phasor(phase)
    for i in range(OUTPUT_COUNT):
        angle = np.float32(slope) * np.float32(np.int32(i - CENTER_INDEX))
        response[i] *= phasor * np.complex64(complex(np.float32(1) - np.float32(0.5) * angle * angle, angle))


@jit_without_refcounts
def _compute_soft_values(carriers: Complex64, state: TrackingState, out: Float32) -> None:
    """Fill `out`, flattened from shape (_SOFT_ROWS, OUTPUT_COUNT). The magnitude rows are those of 16-QAM."""
    response, error_powers = state.response, state.error_powers
    for i in range(OUTPUT_COUNT):
        weight = np.float32(1) / max(np.float32(state.noise_power), error_powers[i] / np.float32(_INTERFERENCE_RATIO))
        matched = carriers[i] * response[i].conjugate()
        boundary = np.float32(2 / math.sqrt(10)) * compute_power(response[i])
        out[i] = weight * matched.real
        out[OUTPUT_COUNT + i] = weight * (boundary - abs(matched.real))
        out[2 * OUTPUT_COUNT + i] = weight * matched.imag
        out[3 * OUTPUT_COUNT + i] = weight * (boundary - abs(matched.imag))


@jit_without_refcounts
def _decide_symbol(soft_values: Float32, bits_per_carrier: int, symbol: int, out: Complex64) -> None:
    """Fill `out` with the expected value of each carrier."""
    inner_level = np.float32(1 / math.sqrt(10 if bits_per_carrier == 4 else bits_per_carrier))
    outer_level = np.float32(3) * inner_level if bits_per_carrier == 4 else inner_level
    imag_scale = np.float32(bits_per_carrier > 1)
    slope = np.float32(_DECISION_SLOPE) * inner_level
    one = np.float32(1)
    for i in range(OUTPUT_COUNT):
        real = min(max(slope * soft_values[i], -one), one)
        imag = min(max(slope * soft_values[2 * OUTPUT_COUNT + i], -one), one) * imag_scale
        real *= inner_level if soft_values[OUTPUT_COUNT + i] > 0 else outer_level
        imag *= inner_level if soft_values[3 * OUTPUT_COUNT + i] > 0 else outer_level
        out[i] = complex(real, imag)
    polarity = frame.PILOT_POLARITIES[symbol % frame.SCRAMBLER_PERIOD]
    for pilot in range(len(_PILOT_INDICES)):
        out[_PILOT_INDICES[pilot]] = polarity * frame.PILOT_VALUES[pilot]


@jit_without_refcounts
def _track_symbol(carriers: Complex64, soft_values: Float32, decisions: Complex64, state: TrackingState) -> None:
    """Correct `state` by the differences between `carriers` and `decisions`."""
    real_sum = imag_sum = real_moment = imag_moment = second_moment = np.float32(0)
    for i in range(OUTPUT_COUNT):
        matched_real, matched_imag = soft_values[i], soft_values[2 * OUTPUT_COUNT + i]
        real = matched_real * decisions[i].real + matched_imag * decisions[i].imag
        imag = matched_imag * decisions[i].real - matched_real * decisions[i].imag
        carrier = np.float32(np.int32(i - CENTER_INDEX))
        real_sum += real
        imag_sum += imag
        real_moment += carrier * real
        imag_moment += carrier * imag
        second_moment += carrier * carrier * abs(real)
    if second_moment <= 0:  # silence
        return
    phase_error = math.atan2(imag_sum, real_sum)
    slope_error = (imag_moment * real_sum - real_moment * imag_sum) / (math.hypot(real_sum, imag_sum) * second_moment)
    response, error_powers = state.response, state.error_powers
    slope_gain = min(max(_SLOPE_GAIN_RAD / math.sqrt(state.loop[_MEASUREMENT_ERROR]), _MIN_SLOPE_GAIN), _MAX_SLOPE_GAIN)
    _rotate_response(response, _correct_phase(state.loop, phase_error), float(slope_gain * slope_error))
    for i in range(OUTPUT_COUNT):
        error_power = compute_power(carriers[i] - response[i] * decisions[i])
        error_powers[i] += np.float32(_ERROR_AVERAGING_WEIGHT) * (error_power - error_powers[i])
