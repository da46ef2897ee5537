"""Matched filtering of a DroneID channel for the first reference symbol, and verification of each peak.

That symbol is a linear chirp, so one filter covers every carrier error. Filtering half of its band costs 3 dB and
halves the work; the verification uses the whole band.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Complex64
from dronewatch.dsp.fft import get_fast_fft_size, get_fft_plan
from dronewatch.dsp.stft import StftGeometry
from dronewatch.rf.channeliser import Channel, Channeliser, plan_channel
from dronewatch.rf.detectors.droneid import frame
from dronewatch.rf.detectors.droneid.chirp_search import CHIRP_RATE_HZ_PER_S, SYMBOL_S
from dronewatch.rf.detectors.droneid.reference_match import (
    SEGMENT_LEAD_S,
    SEGMENT_S,
    ReferenceMatch,
    match_references,
)
from dronewatch.rf.detectors.droneid.stream_kernels import find_highest_peak
from dronewatch.rf.segmentation.tiles import TILE_BINS

# The stream is filtered in windows of this many spectrogram frames: eight blocks of the channeliser, about 1.4 ms.
WINDOW_FRAMES = 112
# A window is filtered by overlap-save. A guard is longer than half of the filtered part of the chirp, 17 us.
_FFT_ROW_COUNT = 4
_GUARD_FRAMES = 2
# A peak is verified above this power, relative to its neighbours. Noise exceeds it in one window of ten, and a burst
# at -11 dB averages 20.
MIN_PEAK_POWER = 12.0
# Bands that are closer than this are one band, since the verification covers twice this carrier error.
_MIN_BAND_DISTANCE_HZ = 300e3


class SearchBand(NamedTuple):
    """A range of the passband in which a DroneID channel may appear."""

    channel: Channel  # all of it
    filtered_part: Channel
    width_hz: float  # of its part in the passband
    tile_range: tuple[int, int]  # the spectrogram's first tile of that part, and the tile after its last
    inversions: tuple[bool, ...]  # the values of `is_mirrored` that a burst can have here


class Window(NamedTuple):
    band: SearchBand
    start: int  # a sample index in the capture segment


class ChirpPeak(NamedTuple):
    power: float
    body_start: float  # the sample index of the symbol's body, if there is no carrier error
    is_mirrored: bool
    band: SearchBand


class SearchResult(NamedTuple):
    matches: list[tuple[ChirpPeak, ReferenceMatch]]
    unverified_count: int


def plan_bands(geometry: StftGeometry, tuning_hz: float | None) -> list[SearchBand]:
    """Return the channels that have MIN_WIDTH_HZ in the passband, or the passband's centre for an unknown tuning.

    A receiver that inverts its spectrum shows a channel at the negative of its offset, so that is a band too.
    """
    offsets_hz = [0.0] if tuning_hz is None else [channel_hz - tuning_hz for channel_hz in frame.CHANNELS_HZ]
    edge_hz = geometry.sample_rate / 2
    bands: list[SearchBand] = []
    for offset_hz, inversions in [(hz, (False, True)) for hz in offsets_hz] + [(-hz, (True,)) for hz in offsets_hz]:
        low_hz, high_hz = max(offset_hz - frame.WIDTH_HZ / 2, -edge_hz), min(offset_hz + frame.WIDTH_HZ / 2, edge_hz)
        is_new = all(abs(offset_hz - band.channel.offset_hz) > _MIN_BAND_DISTANCE_HZ for band in bands)
        if is_new and abs(offset_hz) <= edge_hz and high_hz - low_hz >= frame.MIN_WIDTH_HZ:
            channel = _plan_fast_channel(geometry, offset_hz, frame.WIDTH_HZ)
            filtered_part = _plan_fast_channel(geometry, (low_hz + high_hz) / 2, frame.MIN_WIDTH_HZ)
            tile_hz = TILE_BINS * geometry.bin_hz
            tile_range = (round((low_hz + edge_hz) / tile_hz), round((high_hz + edge_hz) / tile_hz))
            bands.append(SearchBand(channel, filtered_part, high_hz - low_hz, tile_range, inversions))
    return bands


def search_windows(channeliser: Channeliser, windows: Sequence[Window], max_verification_count: int) -> SearchResult:
    """Filter `windows`, and verify at most `max_verification_count` of their peaks, the highest first."""
    peaks = sorted((peak for window in windows for peak in find_chirp_peaks(channeliser, window)), reverse=True)
    matches = [(peak, verify_peak(channeliser, peak)) for peak in peaks[:max_verification_count]]
    return SearchResult(matches, len(peaks) - len(matches))


def find_chirp_peaks(channeliser: Channeliser, window: Window) -> list[ChirpPeak]:
    """Return the highest peak for each of the band's inversions, if it exceeds MIN_PEAK_POWER."""
    geometry = channeliser.geometry
    band = window.band
    stop = window.start + WINDOW_FRAMES * geometry.bin_count
    baseband = channeliser.extract_channel(band.filtered_part, window.start, stop)
    frame_samples = round(baseband.sample_rate / geometry.bin_hz)
    guard = _GUARD_FRAMES * frame_samples
    spectra = _transform_rows(baseband.samples, WINDOW_FRAMES // _FFT_ROW_COUNT * frame_samples, guard)
    inverse = get_fft_plan("inverse", *spectra.shape)
    # The chirp falls through the channel's centre in the middle of the symbol, and the peak is at the part's centre.
    sweep_s = (band.filtered_part.offset_hz - band.channel.offset_hz) / CHIRP_RATE_HZ_PER_S
    peaks = []
    for is_mirrored in band.inversions:
        response = _get_chirp_filter(spectra.shape[1], baseband.sample_rate, is_mirrored)
        np.multiply(spectra, response, out=inverse.input_buffer)
        power, index = find_highest_peak(inverse.run()[:, guard:-guard].reshape(-1), MIN_PEAK_POWER)
        if power:
            delay_s = index / baseband.sample_rate - SYMBOL_S / 2 + (-sweep_s if is_mirrored else sweep_s)
            peaks.append(ChirpPeak(power, baseband.start + delay_s * geometry.sample_rate, is_mirrored, band))
    return peaks


def verify_peak(channeliser: Channeliser, peak: ChirpPeak) -> ReferenceMatch:
    """Match both reference symbols at `peak`. Samples that `channeliser` does not have count as zeros."""
    input_rate = channeliser.geometry.sample_rate
    start = peak.body_start - SEGMENT_LEAD_S * input_rate
    baseband = channeliser.extract_channel(peak.band.channel, int(start), int(start + SEGMENT_S * input_rate))
    first = round((start - baseband.start) * baseband.sample_rate / input_rate)
    samples = baseband.samples[first:] if first >= 0 else np.pad(baseband.samples, (-first, 0))
    return match_references(samples, baseband.sample_rate, is_mirrored=peak.is_mirrored)


def _transform_rows(samples: Complex64, hop: int, guard: int) -> Complex64:
    """Return the spectra of rows that start every `hop` samples, with `guard` more on each side, zero-padded."""
    plan = get_fft_plan("forward", _FFT_ROW_COUNT, hop + 2 * guard)
    plan.input_buffer.fill(0)
    for index, row in enumerate(plan.input_buffer):
        start = index * hop - guard
        part = samples[max(0, start) : start + len(row)]
        row[max(0, -start) :][: len(part)] = part
    spectra: Complex64 = plan.run()
    return spectra


def _plan_fast_channel(geometry: StftGeometry, offset_hz: float, width_hz: float) -> Channel:
    min_sample_rate = get_fast_fft_size(width_hz / geometry.bin_hz) * geometry.bin_hz
    return plan_channel(geometry, offset_hz=offset_hz, width_hz=width_hz, min_sample_rate=min_sample_rate)


@lru_cache(16)
def _get_chirp_filter(size: int, sample_rate: float, is_mirrored: bool) -> Complex64:
    """Return the all-pass response that compresses the chirp, scaled so that the power of noise is unchanged."""
    phases = np.pi * np.fft.fftfreq(size, 1 / sample_rate) ** 2 / CHIRP_RATE_HZ_PER_S
    response: Complex64 = (np.exp(1j * (phases if is_mirrored else -phases)) / size).astype(np.complex64)
    return response
