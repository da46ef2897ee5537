"""Search for a known sequence of GFSK symbols, and estimation of the transmitter's parameters from it.

The search is differential, so that it tolerates any carrier error. The estimate is coherent.
"""

from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Complex64, Float32, Float64, jit_kernel, jit_without_refcounts
from dronewatch.rf.detectors.ble.channel_filter import SAMPLES_PER_SYMBOL, extract_baseband

_NOMINAL_INDEX = 0.5
# The standard allows a modulation index of 0.45 to 0.55.
_MIN_INDEX = 0.44
_MAX_INDEX = 0.56
# In radians per baseband sample: 50 kHz, which is 3.5 standard deviations of the differential estimate at the lowest
# SNR that decodes.
_FREQUENCY_SEARCH_RADIUS = 0.157
_FREQUENCY_STEPS_PER_BIN = 3
_SEARCH_BLOCK_COUNT = 80  # a long sequence is summed in about this many blocks before the frequency search
_FIT_ITERATIONS = 2
_MAX_TIMING_STEP = 0.5  # in symbols; the fit is linear only within this range
_MIN_POWER = 1e-37  # keeps ratios finite in silence


class SyncFit(NamedTuple):
    """The parameters of a sequence in the input samples."""

    coherence: float  # the fraction of the channel's power that the sequence explains
    position: float  # of the start of its first symbol, in input samples
    frequency: float  # of the carrier, in radians per input sample
    phase: float  # of the carrier at `position`
    modulation_index: float
    amplitude: float


@jit_kernel
def correlate_differentially(baseband: Complex64, weights: Float32, position_count: int) -> tuple[float, int, float]:
    """Return the best squared correlation in [0, 1], its index, and the carrier error in radians per symbol.

    `weights` are the sines of the sequence's phase changes over one symbol, with a mean of 0 and a norm of 1. Their
    number is a multiple of 4. `baseband` must extend that far, and one symbol more, beyond every position.
    """
    product_count = position_count + len(weights)
    real = np.empty(product_count, np.float32)
    imag = np.empty(product_count, np.float32)
    energies = np.zeros(product_count + 1)
    for i in range(product_count):
        product = baseband[i + SAMPLES_PER_SYMBOL] * baseband[i].conjugate()
        real[i] = product.real
        imag[i] = product.imag
        energies[i + 1] = energies[i] + (product.real * product.real + product.imag * product.imag)
    real_sums = np.zeros(position_count, np.float32)
    imag_sums = np.zeros(position_count, np.float32)
    _add_correlation(real, weights, real_sums)
    _add_correlation(imag, weights, imag_sums)
    best_correlation = 0.0
    best_index = 0
    for i in range(position_count):
        energy = energies[i + len(weights)] - energies[i] + _MIN_POWER
        power = real_sums[i] * real_sums[i] + imag_sums[i] * imag_sums[i]
        # The sum is imaginary without a carrier error, and has a positive imaginary part up to 250 kHz.
        if power > best_correlation * energy and imag_sums[i] > 0:
            best_correlation = power / energy
            best_index = i
    return best_correlation, best_index, float(np.arctan2(-real_sums[best_index], imag_sums[best_index]))


@jit_without_refcounts
def _add_correlation(values: Float32, weights: Float32, sums: Float32) -> None:
    for first in range(0, len(weights), 4):
        terms = values[first:]
        weight_0, weight_1 = weights[first], weights[first + 1]
        weight_2, weight_3 = weights[first + 2], weights[first + 3]
        for i in range(len(sums)):
            sums[i] += weight_0 * terms[i] + weight_1 * terms[i + 1] + weight_2 * terms[i + 2] + weight_3 * terms[i + 3]


@jit_kernel
def fit_sequence(
    iq: Complex64, taps: Float32, stride: float, position: float, frequency: float, phases: Float32, solver: Float64
) -> tuple[float, float, float, float, float, float]:
    """Refine the `position` and the `frequency` of a sequence, and return the fields of a `SyncFit`.

    `phases` is the sequence's phase at each baseband sample for a modulation index of 1. `solver`, shape (4, samples),
    maps phase errors to the least-squares errors of phase, frequency, modulation index, and timing in symbols.
    """
    count = len(phases)
    modulation_index = _NOMINAL_INDEX
    residual = extract_baseband(iq, taps, stride, position, frequency, 0.0, count)
    _remove_modulation(residual, phases, modulation_index)
    frequency += _find_tone(residual) / stride
    phase = amplitude = coherence = 0.0
    errors = np.empty(len(solver))
    for _ in range(_FIT_ITERATIONS):
        residual = extract_baseband(iq, taps, stride, position, frequency, phase, count)
        _remove_modulation(residual, phases, modulation_index)
        mean = 0j
        power = _MIN_POWER
        for value in residual:
            mean += value / count
            power += (value.real * value.real + value.imag * value.imag) / count
        amplitude = abs(mean) + _MIN_POWER
        coherence = amplitude * amplitude / power
        for row in range(len(solver)):
            total = 0.0
            for i in range(count):
                total += solver[row, i] * (residual[i].imag * mean.real - residual[i].real * mean.imag)
            errors[row] = total / (amplitude * amplitude)
        shift = -min(max(errors[3], -_MAX_TIMING_STEP), _MAX_TIMING_STEP) * SAMPLES_PER_SYMBOL * stride
        frequency += errors[1] / stride
        phase += np.arctan2(mean.imag, mean.real) + errors[0] + frequency * shift
        modulation_index = min(max(modulation_index + errors[2], _MIN_INDEX), _MAX_INDEX)
        position += shift
    return coherence, position, frequency, phase, modulation_index, amplitude


@jit_without_refcounts
def _remove_modulation(baseband: Complex64, phases: Float32, modulation_index: float) -> None:
    for i in range(len(baseband)):
        angle = np.float32(modulation_index) * phases[i]
        baseband[i] *= complex(np.cos(angle), -np.sin(angle))


@jit_kernel
def _find_tone(samples: Complex64) -> float:
    """Return the frequency, in radians per sample, of the strongest tone within _FREQUENCY_SEARCH_RADIUS of zero."""
    block_size = max(1, len(samples) // _SEARCH_BLOCK_COUNT)
    sums = np.zeros(len(samples) // block_size, np.complex64)
    for i in range(len(sums) * block_size):
        sums[i // block_size] += samples[i]
    step = 2 * np.pi / (_FREQUENCY_STEPS_PER_BIN * len(samples))
    step_count = int(_FREQUENCY_SEARCH_RADIUS / step)
    best_magnitude = best_frequency = 0.0
    for index in range(-step_count, step_count + 1):
        rotation = np.exp(1j * index * step * block_size)
        total = 0j
        for value in sums:
            total = total * rotation + value
        if abs(total) > best_magnitude:
            best_magnitude = abs(total)
            best_frequency = index * step
    return best_frequency
