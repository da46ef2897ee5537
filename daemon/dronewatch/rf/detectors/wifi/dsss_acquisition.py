"""From one symbol of a DSSS frame to the frame's start, its carrier and the filter that is matched to its channel.

None of it depends on the transmitted bits, so it suits both preambles and every initial state of the scrambler.
"""

import math

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, jit_kernel, jit_without_refcounts
from dronewatch.rf.detectors.wifi.dsss_filters import (
    FINGER_COUNT,
    PHASE_COUNT,
    create_taps,
    despread_symbols,
    get_phasor,
    remove_mean,
    split_position,
)

# A frame's start is found from any of its first MAX_START_DISTANCE symbols.
MAX_START_DISTANCE = 448
# The Barker code must last until this symbol. An acknowledgement at 1 Mb/s ends at 304, and the code in a frame at 5.5
# or 11 Mb/s at 192 or earlier. A beacon of 60 bytes at 2 Mb/s, with the short preamble, ends at 336.
MIN_SYMBOL_COUNT = 324
_BLOCK_SYMBOLS = 16  # tested at a time
# A symbol's power relative to the frame's, limited to 1, has a mean above 0.7 in a frame, and below 0.3 in noise and
# in the chips of 5.5 and 11 Mb/s. Ahead, the threshold is lower, because the timing drifts.
_BACKWARD_THRESHOLD = 0.5
_FORWARD_THRESHOLD = 0.35
# The backward search ends when the sum of the differences from its threshold is this far below its maximum.
_MAX_SCORE_DROP = 3.0

# The training symbols follow the transmitter's ramp, and end within the 72 BPSK symbols of the short preamble.
_FIRST_TRAINING_SYMBOL = 4
_TRAINING_SYMBOLS = 64
# Each lag, in symbols, resolves the ambiguity of the next. The first allows a carrier error of 250 kHz.
_FREQUENCY_LAGS = (1, 3, 9, 27)
# The fingers reach from 0.36 us before the strongest path to 0.68 us after it.
_MAIN_FINGER = 8
_MAX_PATH_COUNT = 12
# A path is kept if its power exceeds both this multiple of its estimate's variance and this fraction of the frame's.
_MIN_PATH_SNR = 4
_MIN_PATH_FRACTION = 0.002


@jit_kernel
def find_frame_start(
    values: Float32, taps: Float32, symbol_samples: float, position: float, power: float
) -> tuple[bool, float, bool]:
    """Return whether the frame with a symbol of `power` at `position` has its start within MAX_START_DISTANCE, the
    position of that start, and whether the frame has MIN_SYMBOL_COUNT symbols.
    """
    symbols = np.empty(_BLOCK_SYMBOLS, np.complex64)
    score = max_score = 0.0
    start = position
    distance = 0
    while score > max_score - _MAX_SCORE_DROP and position > -symbol_samples:
        if distance == MAX_START_DISTANCE:
            return False, start, False
        if distance % _BLOCK_SYMBOLS == 0:
            despread_symbols(values, taps, position, -symbol_samples, 0.0, symbols)
        score += _measure_presence(symbols[distance % _BLOCK_SYMBOLS], power) - _BACKWARD_THRESHOLD
        if score > max_score:
            max_score = score
            start = position
        position -= symbol_samples
        distance += 1

    last_block = start + (MIN_SYMBOL_COUNT - _BLOCK_SYMBOLS) * symbol_samples
    despread_symbols(values, taps, last_block, symbol_samples, 0.0, symbols)
    total = 0.0
    for i in range(_BLOCK_SYMBOLS):
        total += _measure_presence(symbols[i], power)
    return True, start, total > _FORWARD_THRESHOLD * _BLOCK_SYMBOLS


@jit_kernel
def train_combiner(
    values: Float32,
    symbol_samples: float,
    carrier: float,
    pulse: Complex64,
    taps: Float32,
    finger_spacing: int,
    finger_correlations: Complex64,
    start: float,
) -> tuple[Float32, float, float, float]:
    """Return the RAKE combiner's taps, its position at the frame's first symbol, the carrier and the symbols' power.

    The frame is at the position `start` of a `ChannelFilter`, whose fields follow `values`. The combiner's output is
    +1 or -1 for the training symbols, at a phase of 0.
    """
    first_position = start + _FIRST_TRAINING_SYMBOL * symbol_samples
    symbols = np.empty(_TRAINING_SYMBOLS, np.complex64)
    despread_symbols(values, taps, first_position, symbol_samples, carrier, symbols)
    carrier += _remove_carrier_error(symbols) / symbol_samples
    # BPSK has nothing but noise in the imaginary part.
    noise_power = 0.0
    for i in range(_TRAINING_SYMBOLS):
        noise_power += 2 * symbols[i].imag ** 2 / _TRAINING_SYMBOLS

    lead_samples = _MAIN_FINGER * finger_spacing / PHASE_COUNT
    combined_pulse = np.zeros(len(pulse) + (FINGER_COUNT - 1) * finger_spacing, np.complex64)
    mean_pulse = _average_pulses(
        values.view(np.complex64), symbols, first_position - lead_samples, symbol_samples, carrier, len(combined_pulse)
    )
    fingers = np.empty(FINGER_COUNT, np.complex128)
    for finger in range(FINGER_COUNT):
        fingers[finger] = _correlate_pulses(mean_pulse[finger * finger_spacing :], pulse)
    gains = _estimate_path_gains(fingers, finger_correlations, noise_power / _TRAINING_SYMBOLS)
    power = 0.0
    for finger in range(FINGER_COUNT):
        power += (fingers[finger] * gains[finger].conjugate()).real
    for finger in range(FINGER_COUNT):
        if power > 0 and gains[finger] != 0:
            weight = np.complex64(gains[finger] / power)
            target = combined_pulse[finger * finger_spacing :]
            for i in range(len(pulse)):
                target[i] += weight * pulse[i]
    return create_taps(combined_pulse, carrier), start - lead_samples, carrier, power


@jit_without_refcounts
def _measure_presence(symbol: np.complex64, power: float) -> float:
    return min(float(symbol.real**2 + symbol.imag**2) / power, 1.0)


@jit_without_refcounts
def _remove_carrier_error(symbols: Complex64) -> float:
    """Rotate BPSK `symbols` on to the real axis, in place, and return their frequency in cycles per symbol."""
    # Squaring removes the modulation, and doubles the frequency and the phase.
    frequency = 0.0
    for lag in _FREQUENCY_LAGS:
        total = 0j
        for i in range(len(symbols) - lag):
            product = np.complex128(symbols[i + lag] * symbols[i].conjugate())  # its square may not fit 32 bits
            total += product * product
        frequency += _get_phase(total * get_phasor(-2 * frequency * lag)) / (2 * lag)
    total = 0j
    for i in range(len(symbols)):
        total += symbols[i] * symbols[i] * get_phasor(-2 * frequency * i)
    phase = _get_phase(total) / 2
    for i in range(len(symbols)):
        symbols[i] *= get_phasor(-frequency * i - phase)
    return frequency


@jit_without_refcounts
def _get_phase(value: complex | np.complexfloating) -> float:
    return math.atan2(value.imag, value.real) / (2 * math.pi)


@jit_kernel
def _average_pulses(
    iq: Complex64, symbols: Complex64, position: float, symbol_samples: float, carrier: float, pulse_length: int
) -> Complex64:
    """Return the mean baseband pulse of the BPSK `symbols` from `position`. Each adds to one of its phases only."""
    length = (pulse_length + PHASE_COUNT - 1) // PHASE_COUNT
    sums = np.zeros((PHASE_COUNT, length), np.complex64)
    for index in range(len(symbols)):
        first_sample, phase_index = split_position(position + index * symbol_samples, len(iq) - length)
        weight = get_phasor(-carrier * first_sample) * np.float32(math.copysign(1 / len(symbols), symbols[index].real))
        source = iq[first_sample:]
        target = sums[phase_index]
        for i in range(length):
            target[i] += weight * source[i]
    for phase_index in range(PHASE_COUNT):
        remove_mean(sums[phase_index])
    pulse = np.empty(length * PHASE_COUNT, np.complex64)
    for i in range(length):
        phasor = get_phasor(-carrier * i)
        for phase_index in range(PHASE_COUNT):
            pulse[i * PHASE_COUNT + phase_index] = sums[phase_index, i] * phasor
    return pulse


@jit_without_refcounts
def _correlate_pulses(received: Complex64, pulse: Complex64) -> complex:
    real = imag = np.float32(0)
    for i in range(len(pulse)):
        real += received[i].real * pulse[i].real + received[i].imag * pulse[i].imag
        imag += received[i].imag * pulse[i].real - received[i].real * pulse[i].imag
    return complex(real, imag)


@jit_kernel
def _estimate_path_gains(fingers: Array, finger_correlations: Complex64, variance: float) -> Array:
    """Return the gains of the few paths that explain `fingers`, which are correlated, by matching pursuit."""
    residuals = fingers.copy()
    gains = np.zeros(FINGER_COUNT, np.complex128)
    min_power = 0.0
    for _ in range(_MAX_PATH_COUNT):
        best = 0
        best_power = 0.0
        for finger in range(FINGER_COUNT):
            power = residuals[finger].real ** 2 + residuals[finger].imag ** 2
            if power > best_power:
                best = finger
                best_power = power
        if best_power <= min_power:
            break
        min_power = max(min_power, _MIN_PATH_SNR * variance, _MIN_PATH_FRACTION * best_power)
        gain = residuals[best]
        gains[best] += gain
        for finger in range(FINGER_COUNT):
            residuals[finger] -= gain * finger_correlations[FINGER_COUNT - 1 + finger - best]
    return gains
