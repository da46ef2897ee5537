"""Filters that take one OFDM symbol's carriers directly from the receiver's samples.

At 20 MS/s they are a 64-point DFT. As a matrix they serve any sample rate and any channel in the passband without
resampling, and only the few symbols that are read cost anything. The matrix is symmetric in time and in frequency, so
only a quarter of it is stored and multiplied: its outputs are at half-integer frequencies, and the mixer shifts the
carriers to them.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, Float64, jit_kernel, jit_without_refcounts
from dronewatch.dsp.fft import create_aligned_zeros
from dronewatch.rf.detectors.wifi.ofdm import frame

# Arrays over carriers are zero-padded to this length, a whole number of SIMD vectors, around carrier 0.
OUTPUT_COUNT = 64
CENTER_INDEX = OUTPUT_COUNT // 2
FIRST_CARRIER_INDEX = CENTER_INDEX - frame.MAX_CARRIER
_OUTPUT_FREQUENCIES = np.arange(OUTPUT_COUNT) - CENTER_INDEX + 0.5  # in carriers
_PAIRS_PER_PASS = 4  # of taps
# The filters are designed for interference of this density, relative to the noise, from this far from the channel's
# centre: where the occupied band of the next 20 MHz channel begins.
_STOPBAND_DENSITY = 1000.0
_STOPBAND_START_HZ = 11.5e6
_CACHED_BANK_COUNT = 128  # more than a sweep has tunings with Wi-Fi channels


class FilterBank(NamedTuple):
    """The filters for the channels at one tuning."""

    sample_rate: float
    tap_count: int
    filters: Float32  # as `_fold_filters` returns them
    delay_filters: Float32  # a DFT over carriers, whose output i is at a delay of CENTER_INDEX - 0.5 - i samples
    offsets_hz: Float64  # shape (channels,)
    # These have shape (channels, OUTPUT_COUNT), and are zero on the carriers that are unused or outside the passband.
    gains: Complex64  # which move the time origin from the middle of the filters to their first tap
    training: Float32  # the long training symbol


class Tuner(NamedTuple):
    """The filters and the mixer for one frame, with their scratch buffers."""

    filters: Float32
    gains: Complex64
    mixer: Complex64  # shape (taps,)
    center_step: float  # the phase advance in one sample: of the frame's centre, and of one carrier spacing
    carrier_step: float
    window: Complex64
    sums: Float32


@lru_cache(_CACHED_BANK_COUNT)
def get_filter_bank(sample_rate: float, offsets_hz: tuple[float, ...]) -> FilterBank:
    """Return the filters for the channels whose centres are `offsets_hz` from the tuning."""
    tap_count, filters = _design_filters(sample_rate)
    training = np.zeros(OUTPUT_COUNT, np.float32)
    training[CENTER_INDEX + frame.CARRIERS] = frame.LONG_TRAINING
    frequencies_hz = np.add.outer(offsets_hz, frame.CARRIER_SPACING_HZ * (np.arange(OUTPUT_COUNT) - CENTER_INDEX))
    training = training * (np.abs(frequencies_hz) <= (sample_rate - frame.CARRIER_SPACING_HZ) / 2)
    phasors = np.exp(-1j * np.pi * _OUTPUT_FREQUENCIES * frame.CARRIER_SPACING_HZ / sample_rate * (tap_count - 1))
    gains = (np.abs(training) * phasors).astype(np.complex64)
    delay_filters = _design_filters(frame.SAMPLE_RATE, is_dft=True)[1]
    return FilterBank(float(sample_rate), tap_count, filters, delay_filters, np.array(offsets_hz), gains, training)


@lru_cache
def _design_filters(sample_rate: float, *, is_dft: bool = False) -> tuple[int, Float32]:
    """Return the tap count, and the filters that separate the carriers exactly and pass the least interference."""
    tap_count = round(sample_rate / frame.CARRIER_SPACING_HZ)
    taps = np.arange(tap_count) - (tap_count - 1) / 2
    tones = np.exp(2j * np.pi * frame.CARRIER_SPACING_HZ / sample_rate * np.outer(taps, _OUTPUT_FREQUENCIES))
    weights = tones.conj().T / tap_count
    is_used = np.abs(_OUTPUT_FREQUENCIES) < frame.MAX_CARRIER + 1
    # With fewer taps than carriers, some carriers are aliases of others, and the matched filters remain.
    if tap_count > np.count_nonzero(is_used) and not is_dft:
        passband_fraction = min(1.0, 2 * _STOPBAND_START_HZ / sample_rate)
        identity = np.eye(tap_count)
        stopband_covariance = identity - passband_fraction * np.sinc(passband_fraction * np.subtract.outer(taps, taps))
        whitened = np.linalg.solve(identity + _STOPBAND_DENSITY * stopband_covariance, tones[:, is_used]).conj().T
        weights[is_used] = np.linalg.solve(whitened @ tones[:, is_used], whitened)
    return tap_count, _fold_filters(weights)


def _fold_filters(weights: Array) -> Float32:
    """Return the early taps of the positive frequencies of `weights`, shape (OUTPUT_COUNT, taps).

    The result has shape (passes, 2, _PAIRS_PER_PASS * CENTER_INDEX): a pass's real parts, then its imaginary parts.
    """
    tap_count = weights.shape[1]
    pair_count = math.ceil(tap_count / 2)
    pass_count = math.ceil(pair_count / _PAIRS_PER_PASS)
    quarter = np.zeros((pass_count * _PAIRS_PER_PASS, CENTER_INDEX), complex)
    quarter[:pair_count] = weights[CENTER_INDEX:, :pair_count].T
    quarter[pair_count - 1] /= 1 + tap_count % 2  # a middle tap is paired with itself
    folded = create_aligned_zeros((pass_count, 2, _PAIRS_PER_PASS * CENTER_INDEX), np.float32)
    folded[:, 0] = quarter.real.reshape(pass_count, -1)
    folded[:, 1] = quarter.imag.reshape(pass_count, -1)
    return folded


@jit_kernel
def create_tuner(bank: FilterBank, channel_index: int, frequency_error_hz: float) -> Tuner:
    center_step = 2 * np.pi * (bank.offsets_hz[channel_index] + frequency_error_hz) / bank.sample_rate
    carrier_step = 2 * np.pi * frame.CARRIER_SPACING_HZ / bank.sample_rate
    mixer = np.empty(bank.tap_count, np.complex64)
    fill_phase_ramp(carrier_step / 2 - center_step, mixer)
    window = np.empty(max(bank.tap_count, OUTPUT_COUNT), np.complex64)
    sums = np.empty(2 * OUTPUT_COUNT, np.float32)
    return Tuner(bank.filters, bank.gains[channel_index], mixer, center_step, carrier_step, window, sums)


@jit_without_refcounts
def extract_carriers(iq: Complex64, position: float, tuner: Tuner, out: Complex64) -> None:
    """Fill `out`, shape (OUTPUT_COUNT,), with the carriers of the 3.2 us of `iq` from the fractional `position`."""
    mixer, gains, window = tuner.mixer, tuner.gains, tuner.window
    start = min(max(round(position), 0), len(iq) - len(mixer))
    samples = iq[start:]
    for i in range(len(mixer)):
        window[i] = samples[i] * mixer[i]
    apply_filters(window[: len(mixer)], tuner.filters, tuner.sums, out)
    slope = tuner.carrier_step * (position - start)
    phasor = compute_phasor(-tuner.center_step * start - CENTER_INDEX * slope)
    for i in range(OUTPUT_COUNT):
        out[i] *= gains[i] * phasor
    if slope:
        fill_phase_ramp(slope, window[:OUTPUT_COUNT])
        for i in range(OUTPUT_COUNT):
            out[i] *= window[i]


@jit_without_refcounts
def compute_phasor(phase: float) -> np.complex64:
    return np.complex64(complex(math.cos(phase), math.sin(phase)))


@jit_without_refcounts
def fill_phase_ramp(phase_step: float, out: Complex64) -> None:
    """Fill `out` with `exp(j i phase_step)`, by repeatedly doubling the part that is filled."""
    step = compute_phasor(phase_step)
    out[0] = 1
    filled_count = 1
    while filled_count < len(out):
        target = out[filled_count : 2 * filled_count]
        for i in range(len(target)):
            target[i] = out[i] * step
        step *= step
        filled_count *= 2


@jit_without_refcounts
def apply_filters(values: Complex64, filters: Float32, sums: Float32, out: Complex64) -> None:
    """Fill `out` with the product of `values`, shape (taps,), and the folded `filters`. `sums` is a scratch buffer."""
    for i in range(2 * OUTPUT_COUNT):
        sums[i] = 0
    for index in range(len(filters)):
        early = values[_PAIRS_PER_PASS * index :]
        late = values[len(values) - _PAIRS_PER_PASS * (index + 1) :]
        a, b, c, d = early[0], early[1], early[2], early[3]
        p, q, r, s = late[3], late[2], late[1], late[0]
        _add_products((a + p, b + q, c + r, d + s), filters[index, 0], sums)
        _add_products((a - p, b - q, c - r, d - s), filters[index, 1], sums[OUTPUT_COUNT:])
    for i in range(CENTER_INDEX):
        even_real, even_imag = sums[i], sums[CENTER_INDEX + i]
        odd_real, odd_imag = sums[OUTPUT_COUNT + i], sums[OUTPUT_COUNT + CENTER_INDEX + i]
        out[CENTER_INDEX + i] = complex(even_real - odd_imag, even_imag + odd_real)
        out[CENTER_INDEX - 1 - i] = complex(even_real + odd_imag, even_imag - odd_real)


@jit_without_refcounts
def _add_products(values: tuple[complex, complex, complex, complex], weights: Float32, sums: Float32) -> None:
    """Add the products of `values` with four rows of real `weights` to `sums`: its real half, then its imaginary."""
    a, b, c, d = values
    for i in range(CENTER_INDEX):
        p, q = weights[i], weights[CENTER_INDEX + i]
        r, s = weights[2 * CENTER_INDEX + i], weights[3 * CENTER_INDEX + i]
        sums[i] += a.real * p + b.real * q + c.real * r + d.real * s
        sums[CENTER_INDEX + i] += a.imag * p + b.imag * q + c.imag * r + d.imag * s
