"""Analog FM video, detected by the harmonics of its line rate and then by its sync pulses or its picture.

Timings: a continuous carrier, with 15,625 lines a second (PAL) or 15,734 (NTSC). One check analyses 20 ms. Each
occupied band is checked twice a second; if there is none, the whole passband is checked once a second.

Checked by tests/rf/detectors/test_analog_video.py on simulated signals, and by tests/rf/test_real_recordings.py on one
real NTSC transmitter.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from dronewatch.config.fields import BANDS
from dronewatch.dsp.arrays import Array
from dronewatch.dsp.fft import get_fast_fft_size, get_fft_plan
from dronewatch.results import BurstSpan, Detection, create_radio_signal
from dronewatch.rf.detectors import line_rate
from dronewatch.rf.detectors.base import (
    ANY_BAND,
    Coverage,
    Detector,
    DetectorContext,
    DetectorSpec,
    EpochPlan,
    RfModels,
)
from dronewatch.rf.detectors.fpv_channels import find_nearest_channels
from dronewatch.rf.detectors.video_modulation import is_repeated_chirp, is_television
from dronewatch.rf.detectors.video_raster import BAND_WIDTH_HZ, align_edges, compute_raster, warm_up_raster
from dronewatch.rf.detectors.video_signature import has_fm_picture, match_sync_pulses
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.snippet import IqSnippet
from dronewatch.rf.token_bucket import TokenBucket
from dronewatch.sources.base import DwellRequirement

LABEL = "analog_video"
# Packets and looped files can show harmonics over a shorter time.
ANALYSIS_DURATION_S = 0.02
# The bands that video transmitters use. The detector itself runs at any tuning.
VIDEO_BANDS = tuple(BANDS[name] for name in ("1.2GHz", "2.4GHz", "5.1GHz", "5.5GHz", "5.8GHz"))

_MIN_DWELL_S = 0.022  # long enough for one check
_STANDARD_LINE_RATES_HZ = {"PAL": 15_625.0, "NTSC": 15_734.3}
_MIN_WIDTH_HZ = 1.5e6
# Half of the demodulated band: the deviation from sync tip to white, and the nearer sidebands.
_HALF_BAND_HZ = 4.5e6
# The channels of one band are at least 19 MHz apart.
_ASSOCIATION_TOLERANCE_HZ = 10e6
_CONFIDENCE = 0.99
_HIGH_CONFIDENCE = 0.999
_HIGH_CONFIDENCE_CONTRAST = 4 * line_rate.MIN_CONTRAST

# For each tuning: how often occupied bands are searched for, how often one is checked, and how often the whole
# passband is checked if none is occupied.
_SURVEY_INTERVAL_S = 0.1
_BAND_INTERVAL_S = 0.5
_PASSBAND_INTERVAL_S = 1.0
_CHECKS_PER_S = 40
_MAX_CHECKS_AT_ONCE = 8

_MAX_SURVEY_ROWS = 32
_NOISE_MEDIAN_TO_MEAN = 0.84  # of a spectrogram cell
_MAX_MEDIAN_RADIUS = 1 / 8  # of the median filter over frequency, as a fraction of the passband
_MIN_EXCESS = 0.6  # the power above the noise floor of an occupied band, relative to that floor
_PEAK_EXCLUSION_HZ = 1.2 * _ASSOCIATION_TOLERANCE_HZ
# A band is the IQ image of one that is this many times stronger, if their offsets cancel to within this.
_MIN_IMAGE_RATIO = 30
_IMAGE_TOLERANCE_HZ = 4e6

# A signal's centre, width and SNR come from the median, over groups of frames, of each group's mean spectrum.
_MEASUREMENT_FFT_SIZE = 256
_MEASUREMENT_FRAME_COUNT = 256
_MEASUREMENT_GROUP_COUNT = 16
_NOISE_PERCENTILE = 15
# A bin with less excess than the first of these, relative to the noise, counts as having the second.
_MIN_BIN_EXCESS = 0.4
_EMPTY_BIN_EXCESS = 1e-3
_OCCUPIED_POWER_QUANTILES = (0.025, 0.975)

_MAX_LINE_RATE_FFT_SIZE = 1 << 15  # for ANALYSIS_DURATION_S of demodulated signal


class _Band(NamedTuple):
    offset_hz: float
    width_hz: float


class AnalogVideoDetector(Detector):
    """Schedules line-rate checks of the bands that are occupied most of the time, or else of the whole passband."""

    def __init__(self, context: DetectorContext) -> None:
        self._counts = context.counts
        self._rate_limit = TokenBucket(rate_per_s=_CHECKS_PER_S, capacity=_MAX_CHECKS_AT_ONCE)
        self._due_times_s: dict[tuple[float, int | str], float] = {}  # by tuning, and band index or task name

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        sample_rate = epoch.geometry.sample_rate
        history = epoch.history
        sample_count = math.ceil(ANALYSIS_DURATION_S * sample_rate)
        if sample_rate < _MIN_WIDTH_HZ or history.stop < sample_count or epoch.noise_floor is None:
            return EpochPlan()
        if not self._start_if_due(epoch, "survey", _SURVEY_INTERVAL_S):
            return EpochPlan()
        bands = self._select_bands(epoch, epoch.noise_floor.reference_power)
        self._rate_limit.refill_tokens(epoch.end_s)
        granted_count = self._rate_limit.acquire_tokens(len(bands))
        self._counts["video_checks_over_budget"] += len(bands) - granted_count
        if not granted_count:
            return EpochPlan()
        samples = history.get_samples(history.stop - sample_count, history.stop)
        snippets = [IqSnippet(samples, sample_rate, band.offset_hz, band.width_hz) for band in bands[:granted_count]]
        return EpochPlan(jobs=[partial(_detect_video, snippet, epoch.center_hz, epoch.end_s) for snippet in snippets])

    def _select_bands(self, epoch: IqEpoch, noise_power: float) -> list[_Band]:
        """Return the bands whose check is due."""
        sample_rate = epoch.geometry.sample_rate
        self._due_times_s = {key: due_s for key, due_s in self._due_times_s.items() if due_s > epoch.end_s}
        offsets_hz = _find_occupied_bands(epoch, noise_power)
        if not offsets_hz:
            return [_Band(0.0, sample_rate)] if self._start_if_due(epoch, "passband", _PASSBAND_INTERVAL_S) else []
        return [
            _Band(offset_hz, min(sample_rate, 2 * _HALF_BAND_HZ))
            for offset_hz in offsets_hz
            if self._start_if_due(epoch, round(offset_hz / _HALF_BAND_HZ), _BAND_INTERVAL_S)
        ]

    def _start_if_due(self, epoch: IqEpoch, task: int | str, interval_s: float) -> bool:
        """Return whether `task` is due at the epoch's tuning, and if so, make it due again after `interval_s`."""
        if self._due_times_s.get((epoch.center_hz, task), -math.inf) > epoch.end_s:
            return False
        self._due_times_s[epoch.center_hz, task] = epoch.end_s + interval_s
        return True


def _find_occupied_bands(epoch: IqEpoch, noise_power: float) -> list[float]:
    """Return the centroid offset of each wide band that exceeds `noise_power` most of the time, strongest first."""
    geometry = epoch.geometry
    rows = epoch.power[:: 1 + len(epoch.power) // _MAX_SURVEY_ROWS]
    # A median over time removes packets, and a median over frequency then removes narrow signals.
    levels = np.sort(rows.T.copy())[:, len(rows) // 2] / (_NOISE_MEDIAN_TO_MEAN * noise_power)
    radius = min(round(_MIN_WIDTH_HZ / geometry.bin_hz), int(_MAX_MEDIAN_RADIUS * geometry.bin_count))
    excess = np.sort(levels.take(_get_window_indices(geometry.bin_count, radius)))[:, radius] - 1
    bin_offsets_hz = geometry.get_offset_hz(np.arange(geometry.bin_count))
    remaining = excess.copy()
    peaks: list[tuple[float, float]] = []  # the excess and the centroid of each band
    while remaining.max() > _MIN_EXCESS:
        peak_bin = int(np.argmax(remaining))
        peak_excess = remaining[peak_bin]
        distances_hz = np.abs(bin_offsets_hz - bin_offsets_hz[peak_bin])
        is_in_band = distances_hz < _HALF_BAND_HZ
        centroid_hz = float(np.average(bin_offsets_hz[is_in_band], weights=np.maximum(excess[is_in_band], 0)))
        # The spectral leakage and the IQ image of strong video also have its line rate.
        is_leakage = peak_excess < excess[is_in_band].max()
        is_image = any(
            other_excess > _MIN_IMAGE_RATIO * peak_excess and abs(other_hz + centroid_hz) < _IMAGE_TOLERANCE_HZ
            for other_excess, other_hz in peaks
        )
        if not (is_leakage or is_image):
            peaks.append((peak_excess, centroid_hz))
        remaining[distances_hz < _PEAK_EXCLUSION_HZ] = 0
    return [centroid_hz for _, centroid_hz in peaks]


@cache
def _get_window_indices(bin_count: int, radius: int) -> Array:
    """Return the bins within `radius` of each bin, shape (bin_count, 2 * radius + 1), with the edge bins repeated."""
    indices: Array = np.clip(np.arange(bin_count)[:, None] + np.arange(-radius, radius + 1), 0, bin_count - 1)
    return indices


def _detect_video(snippet: IqSnippet, tuning_hz: float, end_s: float) -> list[Detection]:
    frequencies_hz, demodulated_rate = line_rate.demodulate_fm(snippet)
    estimate = line_rate.estimate_line_rate(frequencies_hz, demodulated_rate)
    if estimate is None or is_repeated_chirp(frequencies_hz, demodulated_rate, estimate.line_rate_hz):
        return []
    if not _has_video_signature(snippet, estimate.line_rate_hz):
        return []
    offset_hz, width_hz, snr = _measure_signal(snippet)
    span = BurstSpan(end_s - ANALYSIS_DURATION_S, ANALYSIS_DURATION_S, tuning_hz + offset_hz, width_hz)
    confidence = _HIGH_CONFIDENCE if estimate.contrast > _HIGH_CONFIDENCE_CONTRAST else _CONFIDENCE
    return [create_detection(span, snr, estimate.line_rate_hz, confidence, offset_s=end_s)]


def _has_video_signature(snippet: IqSnippet, line_rate_hz: float) -> bool:
    """Return whether a signal with the harmonics of `line_rate_hz` has the sync pulses or the picture of FM video."""
    raster = compute_raster(replace(snippet, width_hz=max(snippet.width_hz, BAND_WIDTH_HZ)), line_rate_hz)
    if raster is None:
        return False
    raster = align_edges(raster)
    return bool(match_sync_pulses(raster)) or (has_fm_picture(raster) and not is_television(snippet, line_rate_hz))


def create_detection(
    span: BurstSpan, snr: float, line_rate_hz: float, confidence: float, *, offset_s: float, evidence: str = ""
) -> Detection:
    """Return the detection of video in `span`. `snr` is linear, and `evidence` is appended to the reason."""
    channels = find_nearest_channels(span.center_hz)
    standard = min(_STANDARD_LINE_RATES_HZ, key=lambda name: abs(_STANDARD_LINE_RATES_HZ[name] - line_rate_hz))
    channel_text = f" on channel {' or '.join(channels)}" if channels else ""
    return Detection(
        label=LABEL,
        kind="aircraft",
        sensors=("rf",),
        confidence=confidence,
        reason=f"continuous FM video{channel_text}, with {standard} lines at {line_rate_hz:,.0f} Hz{evidence}",
        offset_s=offset_s,
        signal=create_radio_signal(span.center_hz, span.width_hz, snr, channels[0] if channels else None),
        spans=(span,),
        association_tolerance_hz=_ASSOCIATION_TOLERANCE_HZ,
    )


def _measure_signal(snippet: IqSnippet) -> tuple[float, float, float]:
    """Return the centroid offset, the width that holds 95% of the power, and the linear SNR in that width."""
    fft_size = _MEASUREMENT_FFT_SIZE
    starts = np.linspace(0, len(snippet.samples) - fft_size, _MEASUREMENT_FRAME_COUNT).astype(int)
    frames = np.abs([snippet.compute_spectrum(fft_size, start=start).copy() for start in starts]).astype(float) ** 2
    # The median over groups removes other transmitters' packets.
    levels = np.fft.fftshift(np.median(frames.reshape(_MEASUREMENT_GROUP_COUNT, -1, fft_size).mean(axis=1), axis=0))
    noise_power = np.percentile(levels, _NOISE_PERCENTILE) + 1e-35
    bin_offsets_hz = (np.arange(fft_size) - fft_size // 2) * snippet.sample_rate / fft_size
    excess = np.where(np.abs(bin_offsets_hz - snippet.offset_hz) <= snippet.width_hz / 2, levels - noise_power, 0)
    excess = np.where(excess > _MIN_BIN_EXCESS * noise_power, excess, _EMPTY_BIN_EXCESS * noise_power)
    low_hz, high_hz = bin_offsets_hz[np.searchsorted(np.cumsum(excess) / excess.sum(), _OCCUPIED_POWER_QUANTILES)]
    width_hz = max(high_hz - low_hz, snippet.sample_rate / fft_size)
    snr = excess.sum() / noise_power * snippet.sample_rate / fft_size / width_hz
    return float(np.average(bin_offsets_hz, weights=excess)), width_hz, snr


def list_coverage(models: RfModels, min_sample_rate: float = _MIN_WIDTH_HZ) -> Iterator[Coverage]:
    return (Coverage(LABEL, band, min_sample_rate) for band in VIDEO_BANDS)


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    line_rate.sum_lag_products(np.zeros(2, np.complex64), 1)
    for dtype in dtypes:
        warm_up_raster(context.geometry.sample_rate, dtype)
    fft_size = get_fast_fft_size(1)
    while fft_size <= _MAX_LINE_RATE_FFT_SIZE:
        get_fft_plan("forward", fft_size)
        if fft_size <= line_rate.BLOCK_SAMPLES:
            get_fft_plan("inverse", fft_size)
        fft_size = get_fast_fft_size(fft_size + 1)


SPEC = DetectorSpec(
    create_detector=AnalogVideoDetector,
    list_coverage=list_coverage,
    warm_up_kernels=_warm_up_kernels,
    dwell_requirements=(DwellRequirement(ANY_BAND, _MIN_DWELL_S),),
    count_descriptions={"video_checks_over_budget": "Checks for analog video that the rate limit skipped"},
)
