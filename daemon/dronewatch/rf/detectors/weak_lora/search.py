"""The search for LoRa preambles at any frequency and time.

A preamble repeats one chirp, so its spectrum is a comb of 2^SF lines with a quadratic phase. The spectrum of a window
of whole symbols has them in every n-th bin. The few combs with the most power are dechirped and transformed, which is
the window's matched filter for every delay. No channel plan is needed, and a carrier error has no effect.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Complex64, Float32
from dronewatch.dsp.fft import get_fft_plan
from dronewatch.dsp.stft import StftGeometry
from dronewatch.rf.channeliser import Channeliser, is_fast_fft_size, plan_channel
from dronewatch.rf.detectors.weak_lora.kernels import (
    LANE_COUNT,
    SEGMENTS_PER_BAND,
    fold_power,
    load_combs,
    measure_peaks,
    select_combs,
)
from dronewatch.rf.detectors.weak_lora.modes import Modulation

# A window holds the shortest preamble at SF6, or else enough symbols for the comb to stand out from its band.
_MIN_WINDOW_CHIPS = 512
_MIN_WINDOW_SYMBOLS = 4
# In LoRa bandwidths. A wider sub-band overlaps its neighbours less, and a narrower one is blanked by Wi-Fi less often.
_MAX_SUB_BAND_WIDTH = 5
# The relative error in a window's length that moves the outer lines of SF9 by a quarter of a bin.
_MAX_WINDOW_ERROR = 2.5e-4
_SIMD_SIZE_FACTOR = 4  # FFTW is up to ten times slower for a size that this does not divide
_MAX_OVERSAMPLING = 4  # beyond this, a slow transform length costs less than the higher rate
_SEARCHED_FRACTION = 15 / 16  # of the passband, whose edges are attenuated and aliased
# The combs that are dechirped in each window, by the spacing of their lines. They usually include a weak preamble.
_COMB_COUNTS = {4: 2, 8: 4, 16: 4}
_FOCUS_COMB_FACTOR = 2
_BATCH_LINES = 1024
# These limit the measurements to about 15 a second on noise, and decide no alert. The lower one is for the focus, and
# for a preamble that just fills one window, which has only one chance of a hit.
_MIN_HIT_STATISTIC = 15.0
_MIN_SENSITIVE_HIT_STATISTIC = 13.2


class Hit(NamedTuple):
    """A chirp of a possible preamble."""

    modulation: Modulation
    direction: int  # 1 if the frequency rises, or -1
    offset_hz: float  # a spectral line near the channel's centre
    time_s: float  # in the segment: a time near the middle of the window at which a chirp passes through that line
    window_symbols: int
    statistic: float


class PreambleSearch:
    """The sub-bands and transforms for the modulations of one bandwidth. It is immutable."""

    def __init__(self, geometry: StftGeometry, modulations: Sequence[Modulation]) -> None:
        self.modulations = modulations
        self._bandwidth_hz = bandwidth_hz = modulations[0].bandwidth_hz
        center_range_hz = _SEARCHED_FRACTION * geometry.sample_rate - bandwidth_hz
        band_count = math.ceil(center_range_hz / ((_MAX_SUB_BAND_WIDTH - 1) * bandwidth_hz))
        spacing_hz = center_range_hz / band_count
        self._segment_count = round(SEGMENTS_PER_BAND * (spacing_hz / bandwidth_hz + 1))
        width_hz = self._segment_count * bandwidth_hz / SEGMENTS_PER_BAND
        sample_rate = _choose_sample_rate(geometry, width_hz, bandwidth_hz)
        self._channels = [
            plan_channel(
                geometry,
                offset_hz=(index - (band_count - 1) / 2) * spacing_hz,
                width_hz=width_hz,
                min_sample_rate=sample_rate,
            )
            for index in range(band_count)
        ]
        self._min_window_samples = round(_MIN_WINDOW_CHIPS * sample_rate / bandwidth_hz)
        self.max_window_s = max(map(get_window_chips, modulations)) / bandwidth_hz

    def find_hits(
        self,
        channeliser: Channeliser,
        modulations: Sequence[Modulation],
        start: int,
        stop: int,
        focus: Modulation | None = None,
    ) -> list[Hit]:
        """Search the input samples from `start` to `stop` for `modulations`, a subset of the search's own.

        For `focus`, the windows overlap and more combs are dechirped.
        """
        groups = defaultdict(list)
        for modulation in modulations:
            groups[get_window_chips(modulation)].append(modulation)
        basebands = [channeliser.extract_channel(channel, start, stop) for channel in self._channels]
        sample_count = len(basebands[0].samples)
        start_s = basebands[0].start / channeliser.geometry.sample_rate
        hits: list[Hit] = []
        for window_chips, group in groups.items():
            window_samples = self._min_window_samples * window_chips // _MIN_WINDOW_CHIPS
            if sample_count < window_samples:
                continue
            # A long preamble needs only one window in its length.
            stride_chips = max(window_chips, min(each.min_preamble_symbols * each.chip_count for each in group))
            if focus in group:
                stride_chips //= 2
            window_count = 1 + round((sample_count / window_samples - 1) * window_chips / stride_chips)
            stride = (sample_count - window_samples) // max(1, window_count - 1)
            bin_count = self._segment_count * window_chips // SEGMENTS_PER_BAND
            spectra = np.empty((len(basebands) * window_count, bin_count), np.complex64)
            plan = get_fft_plan("forward", window_samples)
            for row, spectrum in enumerate(spectra):
                band_index, window_index = divmod(row, window_count)
                plan.input_buffer[:] = basebands[band_index].samples[window_index * stride :][:window_samples]
                transform = plan.run()
                spectrum[: bin_count // 2] = transform[-bin_count // 2 :]
                spectrum[bin_count // 2 :] = transform[: bin_count // 2]
            lanes = np.empty((len(spectra), self._segment_count, LANE_COUNT), np.float32)
            fold_power(spectra.view(np.float32), lanes)
            for modulation in group:
                peaks = _correlate_combs(spectra, lanes, modulation, is_focus=modulation is focus)
                for row, center_bin, direction, delay, statistic in peaks:
                    band_index, window_index = divmod(row, window_count)
                    channel = self._channels[band_index]
                    window_symbols = window_chips // modulation.chip_count
                    window_start_s = start_s + window_index * stride / channel.sample_rate
                    offset_hz = channel.offset_hz + (center_bin - bin_count // 2) * channel.sample_rate / window_samples
                    time_s = window_start_s + (window_symbols // 2 + delay) * modulation.symbol_s
                    hits.append(Hit(modulation, direction, offset_hz, time_s, window_symbols, statistic))
        return hits


def get_window_chips(modulation: Modulation) -> int:
    return max(_MIN_WINDOW_CHIPS, _MIN_WINDOW_SYMBOLS * modulation.chip_count)


def _choose_sample_rate(geometry: StftGeometry, width_hz: float, bandwidth_hz: float) -> float:
    """Return the channeliser's lowest rate above `width_hz` at which a window has a fast and nearly whole length.

    If no rate gives a fast length, return the lowest one.
    """
    errors = {}
    min_multiple = math.ceil(width_hz / geometry.bin_hz)
    multiples = list(filter(is_fast_fft_size, range(min_multiple, _MAX_OVERSAMPLING * min_multiple)))
    for multiple in multiples:
        sample_rate = multiple * geometry.bin_hz
        length = _MIN_WINDOW_CHIPS * sample_rate / bandwidth_hz
        if round(length) % _SIMD_SIZE_FACTOR == 0 and is_fast_fft_size(round(length)):
            errors[sample_rate] = max(_MAX_WINDOW_ERROR, abs(round(length) / length - 1))
        if errors and sample_rate > 2 * width_hz:
            break
    return min(errors, key=errors.__getitem__, default=multiples[0] * geometry.bin_hz)


def _correlate_combs(
    spectra: Complex64, lanes: Float32, modulation: Modulation, *, is_focus: bool
) -> Iterator[tuple[int, int, int, float, float]]:
    """Yield each hit's row of `spectra`, central line, direction, delay as a fraction of a symbol, and statistic."""
    line_count = modulation.chip_count
    window_chips = get_window_chips(modulation)
    spacing = window_chips // line_count
    comb_count = _COMB_COUNTS[spacing] * (_FOCUS_COMB_FACTOR if is_focus else 1)
    first_bins = np.zeros((len(spectra), comb_count), np.int64)
    levels = np.ones((len(spectra), comb_count), np.float32)
    select_combs(lanes, spacing, window_chips // SEGMENTS_PER_BAND, first_bins, levels)

    is_sensitive = is_focus or modulation.min_preamble_symbols * line_count == window_chips
    min_statistic = _MIN_SENSITIVE_HIT_STATISTIC if is_sensitive else _MIN_HIT_STATISTIC
    min_statistic += math.log2(window_chips / _MIN_WINDOW_CHIPS)  # a longer window has gain to spare
    batch_windows = max(1, _BATCH_LINES // (comb_count * line_count))
    rows_per_window = 2 * comb_count
    plan = get_fft_plan("inverse", batch_windows * rows_per_window, 2 * line_count)
    correlations = plan.output_buffer.view(np.float32)
    chirp = _create_line_phases(line_count)
    peaks = np.zeros((len(spectra) * rows_per_window, 2), np.float32)
    flat_levels = levels.reshape(-1)
    for window in range(0, len(spectra), batch_windows):
        stop = window + batch_windows
        load_combs(spectra[window:stop], first_bins[window:stop], spacing, chirp, plan.input_buffer)
        plan.run()
        batch_peaks = peaks[window * rows_per_window : stop * rows_per_window]
        measure_peaks(correlations, flat_levels[window * comb_count :], min_statistic, batch_peaks)
    for row in peaks[:, 0].nonzero()[0].tolist():
        statistic, peak_index = peaks[row].tolist()
        center_bin = int(first_bins.flat[row // 2]) + window_chips // 2
        yield row // rows_per_window, center_bin, -1 if row % 2 else 1, peak_index / (2 * line_count), statistic


@cache
def _create_line_phases(line_count: int) -> Complex64:
    """Return the conjugate of the spectral lines of a rising chirp that passes through the central line at time 0."""
    lines = np.arange(line_count) - line_count // 2
    phases: Complex64 = np.exp(1j * np.pi * lines**2 / line_count).astype(np.complex64)
    return phases
