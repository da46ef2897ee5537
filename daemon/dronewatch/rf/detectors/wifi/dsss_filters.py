"""Filters that despread DSSS symbols directly from a receiver's samples, at any sample rate and channel offset.

A *pulse* is the baseband waveform of one symbol, at PHASE_COUNT times the sample rate. Its *taps*, shape
(PHASE_COUNT, 2, 2 * length), are that pulse at each fractional delay, mixed to the channel. Their two rows, multiplied
by interleaved I and Q *values*, give the real and the imaginary part of a correlation. A *position* is the fractional
sample index at which a pulse starts. Phases are in cycles, and a *carrier* is in cycles per sample.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Complex64, Float32, jit_kernel, jit_without_refcounts
from dronewatch.protocols.ieee80211_dsss import BARKER_CODE, CHIP_RATE, SYMBOL_RATE

PHASE_COUNT = 8
# Delays are searched, and the fingers of the RAKE combiner are spaced, in half chips.
DELAYS_PER_SYMBOL = 2 * len(BARKER_CODE)
FINGER_COUNT = 24

# The roll-off of a chip's root-raised-cosine spectrum. The combiner adapts to the shape that is really transmitted.
_ROLL_OFF = 0.7
_PULSE_MARGIN_S = 0.1e-6  # for the tails of the first and the last chip
_FREQUENCY_STEP_HZ = 200e3  # of the pulse's Fourier series, whose period must be several times the pulse's duration
_TAP_ALIGNMENT = 16  # taps are padded to a multiple of this, so that the vectorised loop has no remainder
_MAX_CACHED_CHANNELS = 256
_PHASOR_COUNT = 1024
_PHASORS = np.exp(2j * np.pi * np.arange(_PHASOR_COUNT) / _PHASOR_COUNT).astype(np.complex64)


class ChannelFilter(NamedTuple):
    """The filter that is matched to a single path on one channel."""

    symbol_samples: float
    carrier: float
    pulse: Complex64  # limited to the receiver's passband; its taps have unit energy
    taps: Float32
    finger_spacing: int  # in elements of `pulse`
    # Element FINGER_COUNT - 1 + d is a finger's response to a path that is d fingers earlier.
    finger_correlations: Complex64


@lru_cache(_MAX_CACHED_CHANNELS)
def get_channel_filter(sample_rate: float, offset_hz: float) -> ChannelFilter:
    """Return the filter for the channel whose centre is `offset_hz` from the tuning."""
    max_frequency_hz = (1 + _ROLL_OFF) * CHIP_RATE / 2
    frequencies_hz = np.arange(-max_frequency_hz, max_frequency_hz, _FREQUENCY_STEP_HZ)
    frequencies_hz = frequencies_hz[np.abs(frequencies_hz + offset_hz) < sample_rate / 2]
    chip_times_s = _PULSE_MARGIN_S + (np.arange(len(BARKER_CODE)) + 0.5) / CHIP_RATE
    spectrum = np.exp(-2j * np.pi * np.outer(frequencies_hz, chip_times_s)) @ np.array(BARKER_CODE)
    spectrum *= np.sin(np.pi / 2 * np.minimum((max_frequency_hz - np.abs(frequencies_hz)) / (_ROLL_OFF * CHIP_RATE), 1))
    pulse_rate = PHASE_COUNT * sample_rate
    times_s = np.arange(0, 1 / SYMBOL_RATE + 2 * _PULSE_MARGIN_S, 1 / pulse_rate)
    pulse = np.exp(2j * np.pi * np.outer(times_s, frequencies_hz)) @ spectrum
    pulse = (pulse * math.sqrt(PHASE_COUNT) / np.linalg.norm(pulse)).astype(np.complex64)

    finger_spacing = round(pulse_rate / SYMBOL_RATE / DELAYS_PER_SYMBOL)
    padded_pulse = np.pad(pulse, (FINGER_COUNT - 1) * finger_spacing)
    correlations = np.correlate(padded_pulse, pulse)[::finger_spacing] / np.float32(PHASE_COUNT)
    carrier = offset_hz / sample_rate
    taps = create_taps(pulse, carrier)
    return ChannelFilter(sample_rate / SYMBOL_RATE, carrier, pulse, taps, finger_spacing, correlations)


@jit_kernel
def create_taps(pulse: Complex64, carrier: float) -> Float32:
    """Return the taps of `pulse`. Each phase has a mean of 0, which rejects a receiver's DC offset."""
    length = _TAP_ALIGNMENT * math.ceil(len(pulse) / (PHASE_COUNT * _TAP_ALIGNMENT))
    taps = np.empty((PHASE_COUNT, 2, 2 * length), np.float32)
    mixed = np.empty(length, np.complex64)
    for phase_index in range(PHASE_COUNT):
        for i in range(length):
            pulse_index = i * PHASE_COUNT + phase_index
            mixed[i] = pulse[pulse_index] * get_phasor(carrier * i) if pulse_index < len(pulse) else np.complex64(0)
        remove_mean(mixed)
        for i in range(length):
            taps[phase_index, 0, 2 * i] = taps[phase_index, 1, 2 * i + 1] = mixed[i].real
            taps[phase_index, 0, 2 * i + 1] = mixed[i].imag
            taps[phase_index, 1, 2 * i] = -mixed[i].imag
    return taps


@jit_without_refcounts
def remove_mean(iq: Complex64) -> None:
    mean = np.complex64(0)
    for i in range(len(iq)):
        mean += iq[i] * np.float32(1 / len(iq))
    for i in range(len(iq)):
        iq[i] -= mean


@jit_without_refcounts
def get_phasor(phase: float) -> np.complex64:
    phasor: np.complex64 = _PHASORS[np.uint64(math.floor(phase * _PHASOR_COUNT + 0.5) & (_PHASOR_COUNT - 1))]
    return phasor


@jit_without_refcounts
def split_position(position: float, max_index: int) -> tuple[int, int]:
    """Return the first sample under a pulse at `position`, clamped to `max_index`, and the index of its taps' phase."""
    pulse_start = math.floor(position * PHASE_COUNT + 0.5)
    first_sample = (pulse_start + PHASE_COUNT - 1) // PHASE_COUNT
    return min(max(first_sample, 0), max_index), -pulse_start & (PHASE_COUNT - 1)


@jit_without_refcounts
def despread_symbols(
    values: Float32, taps: Float32, position: float, step: float, carrier: float, out: Complex64
) -> None:
    """Fill `out` with the symbols from `position`, `step` samples apart. `carrier` has a phase of 0 at sample 0."""
    max_index = (len(values) - taps.shape[2]) // 2
    for index in range(len(out)):
        first_sample, phase_index = split_position(position + index * step, max_index)
        first_value = np.uint64(2 * first_sample)
        row = np.uint64(phase_index)
        real = imag = np.float32(0)
        for i in range(np.uint64(taps.shape[2])):
            real += values[first_value + i] * taps[row, 0, i]
            imag += values[first_value + i] * taps[row, 1, i]
        out[index] = np.complex64(complex(real, imag)) * get_phasor(-carrier * first_sample)
