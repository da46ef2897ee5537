"""The search for DSSS frames, including those that are too weak for the segmenter.

Every symbol at 1 and 2 Mb/s has the Barker code, so a *probe* of a few symbols every 0.2 ms finds each frame and its
symbol timing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, Float64, jit_kernel, jit_without_refcounts
from dronewatch.dsp.sample_formats import get_offset_and_scale
from dronewatch.dsp.stft import StftGeometry
from dronewatch.protocols.ieee80211_dsss import CHIP_RATE
from dronewatch.rf.detectors.wifi.dsss_filters import DELAYS_PER_SYMBOL, despread_symbols, get_channel_filter
from dronewatch.rf.detectors.wifi.dsss_probes import (
    LONG_PROBE_SYMBOLS,
    MIN_DURATION_S,
    SHORT_PROBE_SYMBOLS,
    plan_probes,
)
from dronewatch.rf.segmentation.tiles import TILE_BINS

MAX_PROBE_INTERVAL_S = 210e-6
# The despread power at the best delay, over the median of all delays, which noise and OFDM exceed in about 1% of the
# probes. A long probe takes its symbols' mean power there, which gives 5 for a frame at -5 dB. A short probe takes
# their least power, which noise seldom keeps high, so that its threshold can admit a frame with many strong echoes.
_MIN_LONG_PROBE_RATIO = 2.5
_MIN_SHORT_PROBE_RATIO = 2.1
# A frame also correlates, less strongly, on the channels that are closer than this to its own.
_MIN_CHANNEL_DISTANCE_HZ = 18e6


class BarkerPeak(NamedTuple):
    """A probe that found the Barker code."""

    position: float  # of the probe's last symbol, in the capture segment
    power: float  # of a despread symbol
    offset_hz: float


class BarkerSearch:
    """Probes the channels at `offsets_hz`, which are ascending, throughout one capture segment."""

    def __init__(self, geometry: StftGeometry, offsets_hz: Sequence[float]) -> None:
        self._row_samples = geometry.row_samples
        self._row_stride = int(MAX_PROBE_INTERVAL_S * geometry.sample_rate / geometry.row_samples)
        self._min_row_count = int(MIN_DURATION_S * geometry.sample_rate / geometry.row_samples) - 1
        self._offsets_hz = np.array(offsets_hz, np.float64)
        filters = [get_channel_filter(geometry.sample_rate, offset_hz) for offset_hz in offsets_hz]
        self._taps = np.stack([channel_filter.taps for channel_filter in filters])
        self._symbol_samples = filters[0].symbol_samples
        self._probe_samples = math.ceil(LONG_PROBE_SYMBOLS * self._symbol_samples) + self._taps.shape[-1] // 2
        # The level of a channel is measured in its central 11 MHz.
        tile_count = geometry.bin_count // TILE_BINS
        tile_hz = geometry.bin_hz * TILE_BINS
        edges = np.rint((self._offsets_hz[:, None] + [-CHIP_RATE / 2, CHIP_RATE / 2]) / tile_hz + tile_count / 2)
        widths = np.minimum(np.diff(edges), tile_count)
        self._tile_ranges = np.hstack((edges.clip(0, tile_count), widths)).astype(np.int64)
        self._probe_plan = np.empty((geometry.epoch_rows, 1 + len(offsets_hz)), np.int64)

    def find_peaks(self, samples: Array, first_sample: int, levels: Float32) -> list[BarkerPeak]:
        """Return the peaks in `samples`, shape (n, 2), in order of time and, within a probe, of descending power.

        `samples` start at `first_sample` of the segment. `levels`, shape (rows, tiles), are their wideband levels.
        """
        first_row = -(first_sample // self._row_samples) % self._row_stride
        # In a recording that is trimmed to one frame, the level never changes.
        forced_row_count = 2 * self._row_stride if first_sample == 0 else 0
        probe_count = plan_probes(
            levels,
            self._tile_ranges,
            first_row,
            self._row_stride,
            self._min_row_count,
            forced_row_count,
            self._probe_plan,
        )
        if probe_count == 0:
            return []
        plan = self._probe_plan[:probe_count]
        offset, scale = get_offset_and_scale(samples.dtype)
        values = _gather_probes(samples.reshape(-1), offset, scale, plan, self._row_samples, self._probe_samples)
        peaks = _probe_channels(
            values, plan, first_sample, self._row_samples, self._taps, self._offsets_hz, self._symbol_samples
        )
        return list(map(BarkerPeak._make, peaks.tolist()))


@jit_kernel
def _gather_probes(
    values: Array, offset: float, scale: float, plan: Array, row_samples: int, probe_samples: int
) -> Float32:
    """Return the interleaved `values` of each probe in `plan`, scaled as by `to_complex`."""
    probes = np.empty((len(plan), 2 * probe_samples), np.float32)
    for probe in range(len(plan)):
        source = values[2 * plan[probe, 0] * row_samples :]
        for i in range(2 * probe_samples):
            probes[probe, i] = (np.float32(source[i]) - np.float32(offset)) * np.float32(scale)
    return probes


@jit_kernel
def _probe_channels(
    probes: Float32,
    plan: Array,
    first_sample: int,
    row_samples: int,
    taps: Float32,
    offsets_hz: Float64,
    symbol_samples: float,
) -> Float64:
    """Return the fields of each `BarkerPeak`, shape (peaks, 3).

    `probes` has the values of one probe in each row, `plan` is the output of `plan_probes`, and `taps` has those of
    each channel.
    """
    channel_count = len(offsets_hz)
    peaks = np.empty((len(probes) * channel_count, 3))
    peak_count = 0
    mean_powers = np.empty(DELAYS_PER_SYMBOL, np.float32)
    min_powers = np.empty(DELAYS_PER_SYMBOL, np.float32)
    correlations = np.empty(LONG_PROBE_SYMBOLS * DELAYS_PER_SYMBOL, np.complex64)
    delay_samples = symbol_samples / DELAYS_PER_SYMBOL
    positions = np.empty(channel_count)
    powers = np.empty(channel_count, np.float32)
    for probe in range(len(probes)):
        start = first_sample + plan[probe, 0] * row_samples
        for channel in range(channel_count):
            powers[channel] = 0
            symbol_count = plan[probe, 1 + channel]
            if symbol_count:
                probe_correlations = correlations[: symbol_count * DELAYS_PER_SYMBOL]
                despread_symbols(probes[probe], taps[channel], 0.0, delay_samples, 0.0, probe_correlations)
                _fold_powers(probe_correlations, mean_powers, min_powers)
                if symbol_count == SHORT_PROBE_SYMBOLS:
                    delay, power = _find_peak(min_powers, mean_powers, _MIN_SHORT_PROBE_RATIO)
                else:
                    delay, power = _find_peak(mean_powers, mean_powers, _MIN_LONG_PROBE_RATIO)
                positions[channel] = start + (symbol_count - 1 + delay / DELAYS_PER_SYMBOL) * symbol_samples
                powers[channel] = power
        for _ in range(channel_count):
            best = _find_maximum(powers)
            if powers[best] == 0:
                break
            peaks[peak_count, 0] = positions[best]
            peaks[peak_count, 1] = powers[best]
            peaks[peak_count, 2] = offsets_hz[best]
            peak_count += 1
            for channel in range(channel_count):
                if abs(offsets_hz[channel] - offsets_hz[best]) < _MIN_CHANNEL_DISTANCE_HZ:
                    powers[channel] = 0
    return peaks[:peak_count]


@jit_without_refcounts
def _fold_powers(correlations: Complex64, mean_powers: Float32, min_powers: Float32) -> None:
    """Fill in the mean and the least power, at each delay, of the symbols in `correlations`."""
    symbol_count = len(correlations) // DELAYS_PER_SYMBOL
    for delay in range(DELAYS_PER_SYMBOL):
        energy = min_power = correlations[delay].real ** 2 + correlations[delay].imag ** 2
        for symbol in range(1, symbol_count):
            correlation = correlations[symbol * DELAYS_PER_SYMBOL + delay]
            power = correlation.real**2 + correlation.imag**2
            energy += power
            min_power = min(min_power, power)
        mean_powers[delay] = energy / symbol_count
        min_powers[delay] = min_power


@jit_without_refcounts
def _find_peak(scores: Float32, powers: Float32, min_ratio: float) -> tuple[float, float]:
    """Return the best score's interpolated delay and its power, or zeros unless it is `min_ratio` median powers."""
    best = _find_maximum(scores)
    low_count = 0
    for delay in range(DELAYS_PER_SYMBOL):
        low_count += min_ratio * powers[delay] < scores[best]
    if 2 * low_count <= DELAYS_PER_SYMBOL:
        return 0.0, 0.0
    early_drop = max(powers[best] - powers[best - 1], 0.0)
    late_drop = max(powers[best] - powers[(best + 1) % DELAYS_PER_SYMBOL], 0.0)
    total_drop = early_drop + late_drop
    return best + (0.5 * (early_drop - late_drop) / total_drop if total_drop > 0 else 0.0), float(powers[best])


@jit_without_refcounts
def _find_maximum(powers: Float32) -> int:
    best = 0
    for i in range(len(powers)):
        if powers[i] > powers[best]:
            best = i
    return best
