"""Analog FM video under the noise, detected without demodulation.

A survey of the spectrogram proposes a line rate and a band. Each check then folds one epoch of that band at that rate,
and tests it for the signature of FM video. An alert needs two or three matches in different epochs.
It runs in the video bands. If the tuning is unknown it runs too, but does not accept a slice without sync pulses.

Checked by tests/rf/detectors/test_weak_video.py, on simulated signals and on one real NTSC transmitter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.results import BurstSpan, BurstTable, Detection, LinkCandidate
from dronewatch.rf.detectors import analog_video
from dronewatch.rf.detectors.base import Detector, DetectorContext, DetectorSpec, EpochPlan, EpochReview
from dronewatch.rf.detectors.video_modulation import is_clipped
from dronewatch.rf.detectors.video_raster import (
    BAND_WIDTH_HZ,
    MAX_SLICE_WIDTH_HZ,
    RATE_CORRECTIONS_HZ,
    align_edges,
    compute_raster,
    warm_up_raster,
)
from dronewatch.rf.detectors.video_signature import VideoMatch, match_picture_slice, match_sync_pulses
from dronewatch.rf.detectors.weak_video.survey import LineRateSurvey
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.snippet import IqSnippet
from dronewatch.rf.token_bucket import TokenBucket

_MIN_SAMPLE_RATE = 1.8e6  # below this, the survey's shortest frames are too long
_MIN_DURATION_S = 0.018
_MAX_TUNING_COUNT = 512

_SURVEYS_PER_S = 8  # shared equally by the tunings
_CHECKS_PER_S = 0.5
_MAX_CHECKS_AT_ONCE = 12
# The delay before the next check of a line rate doubles with each failure, within this range.
_RETRY_DELAY_RANGE_S = (0.04, 4.0)
_REFRESH_INTERVAL_S = 2.5  # between the checks of a reported signal
_TRACK_TIMEOUT_S = 30.0
_REST_DURATION_S = 2.0  # of a tuning, after the detector of strong video has reported a signal there

# A match adds 1 to a track's score, and a failed check subtracts this.
_FAILURE_PENALTY = 0.5
# With two matches, noise alerts less than 1e-4 times an hour. The third is for look-alikes, whose shape noise can
# distort unless the sync pulses have this significance.
_MIN_SCORE = 2.5
_MIN_CLEAR_SCORE = 1.5
_CLEAR_SIGNIFICANCE = 9.5
# Two matches are of one transmitter if they agree to within these.
_LINE_RATE_TOLERANCE_HZ = 10.0
_OFFSET_TOLERANCE_HZ = 2e6
_CONFIDENCE = 0.99


@dataclass
class _Track:
    """A line rate that the survey has proposed at one tuning."""

    line_rate_hz: float
    offset_hz: float
    due_s: float = -math.inf
    retry_delay_s: float = _RETRY_DELAY_RANGE_S[0]
    score: float = 0.0
    last_match: VideoMatch | None = None
    is_reported: bool = False


@dataclass
class _Tuning:
    survey: LineRateSurvey
    tracks: list[_Track] = field(default_factory=list)
    survey_due_s: float = -math.inf
    rest_end_s: float = -math.inf


class WeakVideoDetector(Detector):
    """Surveys each tuning, and checks at most one line rate in an epoch."""

    def __init__(self, context: DetectorContext) -> None:
        self._counts = context.counts
        self._geometry = context.geometry
        self._rate_limit = TokenBucket(rate_per_s=_CHECKS_PER_S, capacity=_MAX_CHECKS_AT_ONCE)
        self._tunings: dict[float, _Tuning] = {}
        self._center_hz = 0.0  # of the last planned epoch
        self._checked_track = _Track(0.0, 0.0)
        self._checked_duration_s = 0.0
        self._candidates: list[LinkCandidate] = []

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        self._center_hz = epoch.center_hz
        sample_rate = self._geometry.sample_rate
        duration_s = min(len(epoch.power), self._geometry.epoch_rows) * self._geometry.row_samples / sample_rate
        if epoch.is_last or epoch.noise_floor is None or duration_s < _MIN_DURATION_S:
            return EpochPlan()
        tuning = self._get_tuning(epoch.center_hz)
        if tuning is None or epoch.end_s < tuning.rest_end_s:
            return EpochPlan()
        samples = epoch.history.get_samples(epoch.history.stop - round(duration_s * sample_rate), epoch.history.stop)
        track = _select_track(tuning, epoch, samples, survey_interval_s=len(self._tunings) / _SURVEYS_PER_S)
        if track is None:
            return EpochPlan()
        self._rate_limit.refill_tokens(epoch.end_s)
        if not self._rate_limit.acquire_tokens(1):
            self._counts["weak_video_checks_over_budget"] += 1
            return EpochPlan()
        self._checked_track, self._checked_duration_s = track, duration_s
        snippet = IqSnippet(samples, sample_rate, track.offset_hz, BAND_WIDTH_HZ)
        accepts_slice = bool(epoch.center_hz) and sample_rate <= MAX_SLICE_WIDTH_HZ
        return EpochPlan(
            analyses=[partial(_check_band, snippet, track.line_rate_hz, accepts_slice=accepts_slice)],
            needs_dwell=track.score > 0 and not track.is_reported,
        )

    def apply_analyses(self, results: Sequence[VideoMatch | None], end_s: float) -> Sequence[Detection]:
        (match,) = results
        track = self._checked_track
        if match is None:
            self._counts["weak_video_checks_failed"] += 1
            track.score = max(0.0, track.score - _FAILURE_PENALTY)
            track.is_reported &= track.score > 0
            track.due_s = end_s + track.retry_delay_s
            track.retry_delay_s = min(2 * track.retry_delay_s, _RETRY_DELAY_RANGE_S[1])
            return ()

        previous = track.last_match
        track.line_rate_hz, track.last_match = match.line_rate_hz, match
        track.retry_delay_s = _RETRY_DELAY_RANGE_S[0]
        track.due_s = end_s + _MIN_DURATION_S
        if previous is None or not _is_same_transmitter(match, previous):
            track.score, track.is_reported = 1.0, False
            return ()
        track.score = min(track.score + 1, _MIN_SCORE)
        is_clear = match.has_sync and min(match.significance, previous.significance) >= _CLEAR_SIGNIFICANCE
        if track.score < (_MIN_CLEAR_SCORE if is_clear else _MIN_SCORE):
            return ()
        track.is_reported = True
        track.due_s = end_s + _REFRESH_INTERVAL_S
        detection = self._create_detection(match, end_s)
        false_alarms_per_hour = 3600 * _CHECKS_PER_S * match.noise_probability * previous.noise_probability
        self._candidates = [LinkCandidate(detection, false_alarms_per_hour)]
        return [detection]

    def review_epoch(self, bursts: BurstTable, detections: Sequence[Detection], end_s: float) -> EpochReview:
        candidates, self._candidates = self._candidates, []
        video_count = sum(detection.label == analog_video.LABEL for detection in detections)
        if video_count > len(candidates) and (tuning := self._tunings.get(self._center_hz)):
            tuning.rest_end_s = end_s + _REST_DURATION_S
        return EpochReview(candidates=candidates)

    def _get_tuning(self, center_hz: float) -> _Tuning | None:
        """Return the state of a tuning, or None if the detector does not run there."""
        sample_rate = self._geometry.sample_rate
        if center_hz not in self._tunings:
            margin_hz = sample_rate / 2
            is_in_band = any(low - margin_hz < center_hz < high + margin_hz for low, high in analog_video.VIDEO_BANDS)
            if sample_rate < _MIN_SAMPLE_RATE or (center_hz and not is_in_band):
                return None
            if len(self._tunings) == _MAX_TUNING_COUNT:
                del self._tunings[next(iter(self._tunings))]
            self._tunings[center_hz] = _Tuning(LineRateSurvey(sample_rate, self._geometry.bin_count))
        return self._tunings[center_hz]

    def _create_detection(self, match: VideoMatch, end_s: float) -> Detection:
        duration_s = self._checked_duration_s
        span = BurstSpan(end_s - duration_s, duration_s, self._center_hz + match.offset_hz, match.width_hz)
        features = "sync pulses" if match.has_sync else "blanking in a slice of the picture"
        level = " under the noise" if match.snr < 1 else ""
        evidence = f": {features}{level}, at {match.significance:.0f} standard deviations"
        return analog_video.create_detection(
            span, match.snr, match.line_rate_hz, _CONFIDENCE, offset_s=end_s, evidence=evidence
        )


def _select_track(tuning: _Tuning, epoch: IqEpoch, samples: Array, *, survey_interval_s: float) -> _Track | None:
    """Return a track whose check is due: one that has matched, or else the survey's best."""
    now_s = epoch.end_s
    for track in tuning.tracks:
        if track.score > 0 and track.due_s <= now_s:
            return track
    if now_s < tuning.survey_due_s:
        return None
    tuning.survey_due_s = now_s + survey_interval_s
    tuning.tracks = [track for track in tuning.tracks if now_s < track.due_s + _TRACK_TIMEOUT_S]
    for line_rate_hz, offset_hz in tuning.survey.find_line_rates(samples, epoch.power):
        nearby = [track for track in tuning.tracks if abs(track.line_rate_hz - line_rate_hz) < RATE_CORRECTIONS_HZ[-1]]
        if not nearby:
            tuning.tracks.append(_Track(line_rate_hz, offset_hz))
            return tuning.tracks[-1]
        if all(track.due_s <= now_s for track in nearby):
            nearby[0].line_rate_hz, nearby[0].offset_hz = line_rate_hz, offset_hz
            return nearby[0]
    return None


def _check_band(snippet: IqSnippet, line_rate_hz: float, *, accepts_slice: bool) -> VideoMatch | None:
    raster = compute_raster(snippet, line_rate_hz)
    if raster is None:
        return None
    match = match_sync_pulses(align_edges(raster))
    # Clipping makes the frequencies of any signal exclude each other.
    if match is None and accepts_slice and not is_clipped(snippet):
        return match_picture_slice(raster)
    return match


def _is_same_transmitter(match: VideoMatch, other: VideoMatch) -> bool:
    has_same_rate = abs(match.line_rate_hz - other.line_rate_hz) <= _LINE_RATE_TOLERANCE_HZ
    return has_same_rate and abs(match.offset_hz - other.offset_hz) <= _OFFSET_TOLERANCE_HZ


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    geometry = context.geometry
    if geometry.sample_rate < _MIN_SAMPLE_RATE:
        return
    for dtype in dtypes:
        warm_up_raster(geometry.sample_rate, dtype)
        samples = np.zeros((geometry.row_samples, 2), dtype)
        power = np.zeros((1, geometry.bin_count), np.float32)
        LineRateSurvey(geometry.sample_rate, geometry.bin_count).find_line_rates(samples, power)


SPEC = DetectorSpec(
    create_detector=WeakVideoDetector,
    list_coverage=partial(analog_video.list_coverage, min_sample_rate=_MIN_SAMPLE_RATE),
    warm_up_kernels=_warm_up_kernels,
    count_descriptions={
        "weak_video_checks_over_budget": "Checks for analog video under the noise that the rate limit postponed",
        "weak_video_checks_failed": "Checks of a signal at a video line rate that found no signature of FM video",
    },
)
