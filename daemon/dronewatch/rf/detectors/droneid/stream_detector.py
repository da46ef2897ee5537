"""DJI DroneID under the noise: presence, without decoding, from the two reference symbols of bursts on its channels.

stream_schedule.py selects windows of the stream, stream_search.py filters them for the first symbol and verifies the
second, and agreement.py decides whether one burst, or two, are sufficient. At a tuning without a DroneID channel
nothing is searched, and at an unknown tuning the centre of the passband is.

Checked by tests/rf/detectors/test_droneid_stream.py and tools/evaluate_weak_links.py, on the real bursts of the
recordings rf/drone/mavic_air_2 and links/droneid/mini2.
"""

import math
import random
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from dronewatch.decoders.dji_droneid import LABEL
from dronewatch.results import (
    MAX_CANDIDATE_FALSE_ALARMS_PER_HOUR,
    MAX_FALSE_ALARMS_PER_HOUR,
    BurstSpan,
    BurstTable,
    Detection,
    LinkCandidate,
)
from dronewatch.rf.channeliser import Channeliser
from dronewatch.rf.detectors.base import Detector, DetectorContext, DetectorSpec, EpochPlan, EpochReview
from dronewatch.rf.detectors.droneid import frame
from dronewatch.rf.detectors.droneid.agreement import (
    BurstHistory,
    WeakBurst,
    compute_false_alarms_per_hour,
)
from dronewatch.rf.detectors.droneid.chirp_search import CHIRP_RATE_HZ_PER_S
from dronewatch.rf.detectors.droneid.detector import REFERENCE_DELAY_S, create_undecoded_detection, list_coverage
from dronewatch.rf.detectors.droneid.reference_match import ReferenceMatch
from dronewatch.rf.detectors.droneid.stream_kernels import compute_window_scores
from dronewatch.rf.detectors.droneid.stream_schedule import select_windows
from dronewatch.rf.detectors.droneid.stream_search import (
    WINDOW_FRAMES,
    ChirpPeak,
    SearchResult,
    Window,
    find_chirp_peaks,
    plan_bands,
    search_windows,
    verify_peak,
)
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.sample_history import SampleHistory
from dronewatch.rf.token_bucket import TokenBucket

# The budget, which all bands share. The limit on input samples bounds the channeliser's work at high sample rates.
_WINDOWS_PER_S = 100
_INPUT_SAMPLES_PER_S = 8e6
_WINDOW_CAPACITY_S = 0.04  # more than an epoch
_VERIFICATIONS_PER_S = 40
_VERIFICATION_CAPACITY = 8
# The search is suspended for this long, three intervals, after another detector has reported DroneID.
_SUSPENSION_S = 2.0
_MAX_CORRELATION = 0.99  # keeps the SNR finite

_get_bands = lru_cache(256)(plan_bands)


class DroneIdStreamDetector(Detector):
    """Reports a burst one epoch late, so that the burst detector, which may decode it, takes precedence."""

    def __init__(self, context: DetectorContext) -> None:
        self._counts = context.counts
        self._geometry = context.geometry
        window_rate = min(_WINDOWS_PER_S, _INPUT_SAMPLES_PER_S / (WINDOW_FRAMES * context.geometry.bin_count))
        self._window_limit = TokenBucket(rate_per_s=window_rate, capacity=window_rate * _WINDOW_CAPACITY_S + 1)
        self._verification_limit = TokenBucket(rate_per_s=_VERIFICATIONS_PER_S, capacity=_VERIFICATION_CAPACITY)
        self._rng = random.Random(0)
        self._history = BurstHistory()
        self._resume_s = -math.inf
        self._segment_start_s = self._tuning_hz = 0.0  # of the last planned epoch
        self._new_bursts: list[WeakBurst] = []
        self._delayed_bursts: list[WeakBurst] = []

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        bands = _get_bands(epoch.geometry, epoch.segment.center_hz)
        if not bands or epoch.is_overloaded or epoch.end_s < self._resume_s:
            return EpochPlan()
        self._window_limit.refill_tokens(epoch.end_s)
        self._verification_limit.refill_tokens(epoch.end_s)
        windows, skipped_count = select_windows(epoch, bands, int(self._window_limit.token_count), self._rng)
        if skipped_count:
            self._counts["droneid_windows_over_budget"] += skipped_count
        if not self._window_limit.acquire_tokens(len(windows)):
            return EpochPlan()
        self._segment_start_s, self._tuning_hz = epoch.segment.start_s, epoch.center_hz
        max_verification_count = int(self._verification_limit.token_count)
        return EpochPlan(analyses=[partial(search_windows, epoch.channeliser, windows, max_verification_count)])

    def apply_analyses(self, results: Sequence[SearchResult], end_s: float) -> Sequence[Detection]:
        ((matches, unverified_count),) = results
        self._verification_limit.acquire_tokens(len(matches))
        if unverified_count:
            self._counts["droneid_peaks_over_budget"] += unverified_count
        self._new_bursts = [
            self._create_burst(peak, match)
            for peak, match in matches
            if compute_false_alarms_per_hour(match) <= MAX_CANDIDATE_FALSE_ALARMS_PER_HOUR
        ]
        return ()

    def review_epoch(self, bursts: BurstTable, detections: Sequence[Detection], end_s: float) -> EpochReview:
        if any(detection.label == LABEL for detection in detections):
            self._resume_s = end_s + _SUSPENSION_S
            self._delayed_bursts, self._new_bursts = [], []
        review = self._review_bursts(self._delayed_bursts)
        self._delayed_bursts, self._new_bursts = self._new_bursts, []
        return review

    def flush_detections(self, end_s: float) -> Sequence[Detection]:
        review = self._review_bursts(self._delayed_bursts)
        self._delayed_bursts = []
        return review.detections

    def _create_burst(self, peak: ChirpPeak, match: ReferenceMatch) -> WeakBurst:
        band = peak.band
        body_start_s = peak.body_start / self._geometry.sample_rate - match.error_hz / CHIRP_RATE_HZ_PER_S
        offset_hz = band.channel.offset_hz + (-match.error_hz if peak.is_mirrored else match.error_hz)
        start_s = self._segment_start_s + body_start_s - REFERENCE_DELAY_S
        span = BurstSpan(start_s, frame.BURST_DURATION_S, self._tuning_hz + offset_hz, frame.WIDTH_HZ)
        # The fraction of the power in the passband that is in the strongest path of the burst.
        subcarrier_count = band.width_hz / frame.SUBCARRIER_SPACING_HZ
        correlation = min(((match.first_score + match.second_score) / 2 - 1) / subcarrier_count, _MAX_CORRELATION)
        return WeakBurst(span, match, peak.is_mirrored, correlation / (1 - correlation))

    def _review_bursts(self, bursts: Sequence[WeakBurst]) -> EpochReview:
        candidates = []
        for burst in bursts:
            rate, earlier_burst = self._history.add_burst(burst)
            end_s = burst.span.start_s + burst.span.duration_s
            detection = create_undecoded_detection(burst.span, burst.snr, end_s, _format_reason(burst, earlier_burst))
            candidates.append(LinkCandidate(detection, rate))
        detections = [detection for detection, rate in candidates if rate <= MAX_FALSE_ALARMS_PER_HOUR]
        return EpochReview(detections=detections, candidates=candidates)


def _format_reason(burst: WeakBurst, earlier_burst: WeakBurst | None) -> str:
    reason = (
        "a burst under the noise with both DroneID reference symbols, which correlate "
        f"{burst.match.first_score:.0f} and {burst.match.second_score:.0f} times as strongly as noise"
    )
    if earlier_burst is None:
        return reason
    delay_s = burst.span.start_s - earlier_burst.span.start_s
    return f"{reason}, {delay_s:.2f} s after another with the same carrier error ({burst.match.error_hz / 1e3:.0f} kHz)"


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    geometry = context.geometry
    for band in plan_bands(geometry, None):
        compute_window_scores(np.ones((3, 3), np.float32), np.array([[0, 3]], np.int64), np.zeros(1, np.int64), 1, 1)
        sample_count = WINDOW_FRAMES * geometry.bin_count
        history = SampleHistory(sample_count)
        history.append_samples(np.zeros((sample_count, 2), dtypes[0]))
        channeliser = Channeliser(geometry, history, None)
        find_chirp_peaks(channeliser, Window(band, channeliser.start))
        verify_peak(channeliser, ChirpPeak(0.0, channeliser.start, is_mirrored=False, band=band))


SPEC = DetectorSpec(
    create_detector=DroneIdStreamDetector,
    list_coverage=list_coverage,
    warm_up_kernels=_warm_up_kernels,
    count_descriptions={
        "droneid_windows_over_budget": "Windows of a DroneID channel with excess energy that the rate limit skipped",
        "droneid_peaks_over_budget": "Peaks of the DroneID matched filter that the rate limit left unverified",
    },
)
