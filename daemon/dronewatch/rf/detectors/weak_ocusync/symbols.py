"""Symbol timing and OFDM demodulation of the whole passband, at any sample rate and without a visible burst."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32
from dronewatch.dsp.fft import get_fast_fft_size, get_fft_plan
from dronewatch.dsp.sample_formats import get_offset_and_scale
from dronewatch.rf.detectors.ocusync.analysis import PREAMBLE_GAP_S
from dronewatch.rf.detectors.ocusync.prefixes import (
    PREFIX_FRACTION,
    SUBCARRIER_SPACINGS_HZ,
    PrefixTiming,
    estimate_timing,
)
from dronewatch.rf.detectors.weak_ocusync import kernels

TILE_HZ = 480e3  # a tile is this part of one symbol
BATCH_SYMBOLS = 8  # transformed at a time, so that the data stays in the CPU cache
# With this much zero padding, cubic B-spline interpolation between bins has a mean error of about -35 dB.
_MIN_OVERSAMPLING = 1.5
_SPLINE_TAP_COUNT = 4
# A tile with more than this multiple of its frequency's median power is attenuated. Noise reaches it in 3% or less.
_MAX_TILE_LEVEL = 1.5


class SymbolGrid(NamedTuple):
    """Consecutive symbols. Each frequency is scaled by its median power, and strong tiles are attenuated."""

    carriers: Complex64  # shape (symbols, subcarriers), in ascending frequency and centred on the tuning
    levels: Float32  # shape (symbols, tiles): the power before attenuation, relative to the frequency's median
    sample_rate: float
    spacing_hz: float
    start_s: float  # of the first symbol, in the samples

    @property
    def period_s(self) -> float:
        return (1 + PREFIX_FRACTION) / self.spacing_hz

    @property
    def tile_carriers(self) -> int:
        return round(TILE_HZ / self.spacing_hz)


class _Demodulator(NamedTuple):
    fft_size: int
    window: Float32  # compensates the interpolation's response, and moves the lowest frequency to the first bin
    first_bins: Array  # for each subcarrier
    taps: Float32  # shape (subcarriers, _SPLINE_TAP_COUNT)


def measure_prefixes(samples: Array, sample_rate: float, spacings_hz: Sequence[float]) -> list[PrefixTiming]:
    """Return the timing of `samples`, shape (n, 2) in the receiver's format, for each of `spacings_hz`."""
    iq = np.empty(len(samples) // kernels.BLOCK_SAMPLES * kernels.BLOCK_SAMPLES, np.complex64)
    zero_level, _ = get_offset_and_scale(samples.dtype)
    kernels.weight_blocks(samples.reshape(-1), zero_level, iq.view(np.float32))
    return [estimate_timing(iq, sample_rate, spacing_hz) for spacing_hz in spacings_hz]


def demodulate_symbols(samples: Array, sample_rate: float, timing: PrefixTiming) -> SymbolGrid:
    """Return every whole symbol of `samples`, shape (n, 2) in the receiver's format."""
    spacing_hz = timing.spacing_hz
    demodulator = _get_demodulator(sample_rate, spacing_hz)
    window_length = len(demodulator.window)
    period_s = (1 + PREFIX_FRACTION) / spacing_hz
    start_s = (timing.start_s + _get_window_delay_s(spacing_hz)) % period_s
    starts = np.arange(start_s * sample_rate, len(samples) - window_length, period_s * sample_rate).astype(np.int64)
    phases = timing.phase * spacing_hz / sample_rate * np.arange(window_length)
    mixer = (demodulator.window * np.exp(-1j * phases)).astype(np.complex64).view(np.float32)
    zero_level, _ = get_offset_and_scale(samples.dtype)

    carrier_count = len(demodulator.first_bins)
    carriers = np.empty((len(starts), 2 * carrier_count), np.float32)
    powers = np.empty((len(starts), round(carrier_count * spacing_hz / TILE_HZ)), np.float32)
    plan = get_fft_plan("forward", BATCH_SYMBOLS, demodulator.fft_size)
    inputs, spectra = plan.input_buffer.view(np.float32), plan.output_buffer.view(np.float32)
    values = samples.reshape(-1)
    for first in range(0, len(starts), BATCH_SYMBOLS):
        rows = slice(first, first + BATCH_SYMBOLS)
        kernels.load_symbols(values, zero_level, starts[rows], mixer, inputs)
        plan.run()
        kernels.interpolate_carriers(spectra, demodulator.first_bins, demodulator.taps, carriers[rows], powers[rows])

    median_powers = np.sort(powers, axis=0)[len(powers) // 2]
    levels = powers / median_powers
    kernels.scale_tiles(carriers, np.minimum(1, np.float32(_MAX_TILE_LEVEL) / levels) / np.sqrt(median_powers))
    return SymbolGrid(carriers.view(np.complex64), levels, sample_rate, spacing_hz, start_s)


def _get_window_delay_s(spacing_hz: float) -> float:
    """Return the time from the start of a prefix to the start of the symbol's FFT window.

    At 15 kHz the window lies halfway between those of a preamble and of the other symbols, because either may be a
    reference. At 30 kHz only the preamble is one.
    """
    preamble_weight = 0.5 if spacing_hz == SUBCARRIER_SPACINGS_HZ[0] else 1.0
    return PREFIX_FRACTION / spacing_hz / 2 - preamble_weight * PREAMBLE_GAP_S


@cache
def _get_demodulator(sample_rate: float, spacing_hz: float) -> _Demodulator:
    """A symbol is not a whole number of samples, so its subcarriers are interpolated from a longer transform."""
    window_length = round(sample_rate / spacing_hz)
    fft_size = get_fast_fft_size(_MIN_OVERSAMPLING * window_length)
    offsets = np.arange(window_length) - window_length // 2
    window = (-1.0) ** offsets / np.sinc(offsets / fft_size) ** _SPLINE_TAP_COUNT
    tile_count = math.floor((sample_rate - _SPLINE_TAP_COUNT * spacing_hz) / TILE_HZ)
    carrier_count = tile_count * round(TILE_HZ / spacing_hz)
    bins = fft_size * (0.5 + (np.arange(carrier_count) - carrier_count // 2) * spacing_hz / sample_rate)
    first_bins = np.floor(bins).astype(np.int64) - 1
    distances = np.abs(first_bins[:, None] + np.arange(_SPLINE_TAP_COUNT) - bins[:, None])
    taps = (np.maximum(2 - distances, 0) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3) / 6
    return _Demodulator(fft_size, window.astype(np.float32), first_bins, taps.astype(np.float32))
