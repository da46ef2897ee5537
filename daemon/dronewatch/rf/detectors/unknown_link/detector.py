"""Links that no other detector reports, and a measurement of every emitter.

Timings: a hopper has a steady interval of 1 to 60 ms and shows at least three channels, or two wide ones; it is
reported after about ten hops. A wide signal is OFDM that fills at least 15% of the time for a second.
Both are renewed once a second.

Checked by tests/rf/detectors/test_unknown_link.py and tools/evaluate_unknown_links.py, on simulated links, and on
simulated traffic and real recordings that must not alert. No real unlisted link has been tested.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from dronewatch.dsp.fft import get_fft_plan
from dronewatch.results import BURST_MEASUREMENT_DTYPE, BurstTable, Detection
from dronewatch.rf.detectors.base import (
    ANY_BAND,
    Coverage,
    Detector,
    DetectorContext,
    DetectorSpec,
    EpochPlan,
    EpochReview,
    RfModels,
)
from dronewatch.rf.detectors.unknown_link import cyclic_prefix
from dronewatch.rf.detectors.unknown_link.cyclic_prefix import PrefixCheck
from dronewatch.rf.detectors.unknown_link.grouping import (
    GROUP_DTYPE,
    MIN_WIDE_HZ,
    STORED_BURST_DTYPE,
    count_channel_bursts,
    measure_group,
)
from dronewatch.rf.detectors.unknown_link.groups import LABEL
from dronewatch.rf.detectors.unknown_link.interval_search import fit_interval, is_on_grid
from dronewatch.rf.detectors.unknown_link.reported_links import compute_shared_fraction
from dronewatch.rf.detectors.unknown_link.survey import ANALYSIS_INTERVAL_S, EmitterSurvey
from dronewatch.rf.detectors.unknown_link.wide_signals import WideTrack
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.snippet import IqSnippet
from dronewatch.rf.token_bucket import TokenBucket

_CHECKS_PER_S = 6
_MAX_CHECKS_AT_ONCE = 6
# The passband must show three channels of a typical hopper below 1 GHz.
_MIN_SAMPLE_RATE = 2e6
_NO_BURSTS = np.zeros(0, BURST_MEASUREMENT_DTYPE)


class UnknownLinkDetector(Detector):
    """Feeds an `EmitterSurvey`, and runs the cyclic prefix checks that its wide signals need."""

    def __init__(self, context: DetectorContext) -> None:
        family_names = context.models.family_model.families
        self._survey = EmitterSurvey(context.geometry, context.models.links, family_names, context.counts)
        self._counts = context.counts
        self._noise_family = family_names.index("noise")
        self._rate_limit = TokenBucket(rate_per_s=_CHECKS_PER_S, capacity=_MAX_CHECKS_AT_ONCE)
        self._next_analysis_s = 0.0
        # Of the last planned epoch.
        self._center_hz = 0.0
        self._segment_start_s = 0.0
        self._is_last = False
        self._continuous_bursts = _NO_BURSTS
        self._checked_tracks: list[WideTrack] = []

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        self._center_hz = epoch.center_hz
        self._segment_start_s = epoch.segment.start_s
        self._is_last = epoch.is_last
        is_continuous = epoch.bursts["is_continuous"]
        self._continuous_bursts = epoch.measurements[is_continuous] if np.count_nonzero(is_continuous) else _NO_BURSTS
        self._checked_tracks = []
        analyses = []
        for track in self._survey.wide_signals.tracks:
            if track.next_check_s <= epoch.end_s and (snippet := _select_snippet(epoch, track)):
                self._rate_limit.refill_tokens(epoch.end_s)
                if self._rate_limit.acquire_tokens(1):
                    self._checked_tracks.append(track)
                    analyses.append(partial(cyclic_prefix.check_cyclic_prefix, snippet))
                else:
                    self._counts["prefix_checks_over_budget"] += 1
        return EpochPlan(analyses=analyses)

    def apply_analyses(self, results: Sequence[PrefixCheck], end_s: float) -> Sequence[Detection]:
        for track, check in zip(self._checked_tracks, results, strict=True):
            track.add_check(check, end_s)
        return ()

    def review_epoch(self, bursts: BurstTable, detections: Sequence[Detection], end_s: float) -> EpochReview:
        self._survey.add_bursts(bursts.measurements)
        if len(self._continuous_bursts):
            self._add_bursts_classified_as_noise(bursts)
        self._survey.reported_links.add_detections(detections)
        if not self._is_last and end_s < max(self._next_analysis_s, self._segment_start_s + ANALYSIS_INTERVAL_S):
            return EpochReview()
        self._next_analysis_s = end_s + ANALYSIS_INTERVAL_S
        return self._survey.analyse_bursts(end_s, center_hz=self._center_hz, segment_start_s=self._segment_start_s)

    def _add_bursts_classified_as_noise(self, bursts: BurstTable) -> None:
        """Add the wide continuous bursts that `bursts` omits, because unfamiliar OFDM resembles noise."""
        candidates = self._continuous_bursts
        is_listed = (candidates["center_hz"][:, None] == bursts.measurements["center_hz"]).any(axis=1)
        omitted = candidates[~is_listed & (candidates["width_hz"] >= MIN_WIDE_HZ)]
        omitted["family"] = self._noise_family
        self._survey.add_bursts(omitted)


def _select_snippet(epoch: IqEpoch, track: WideTrack) -> IqSnippet | None:
    """Return the end of the epoch's longest burst in the band of `track`, if there is one that is long enough."""
    measurements = epoch.measurements
    distances_hz = np.maximum(
        np.abs(measurements["center_hz"] - track.center_hz), np.abs(measurements["width_hz"] - track.width_hz)
    )
    durations_s = np.where(distances_hz < track.tolerance_hz, measurements["duration_s"], 0)
    if durations_s.max(initial=0) < cyclic_prefix.MIN_DURATION_S:
        return None
    burst = epoch.bursts[np.argmax(durations_s)]
    sample_rate = epoch.geometry.sample_rate
    start = max(burst["start"], burst["stop"] - cyclic_prefix.get_fft_size(sample_rate))
    samples = epoch.history.get_samples(start, burst["stop"])
    if len(samples) < cyclic_prefix.MIN_DURATION_S * sample_rate:
        return None
    return IqSnippet(samples, sample_rate, float(burst["offset_hz"]), float(burst["width_hz"]))


def _list_coverage(models: RfModels) -> Iterator[Coverage]:
    yield Coverage(LABEL, ANY_BAND, _MIN_SAMPLE_RATE, is_hopping=True)


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    """Run the kernels and plan the transforms that are used only when there are bursts."""
    survey = EmitterSurvey(context.geometry, (), context.models.family_model.families, context.counts)
    survey.add_bursts(np.ones(2, BURST_MEASUREMENT_DTYPE))
    survey.analyse_bursts(1.0, center_hz=0.0, segment_start_s=0.0)
    bursts = np.ones(2, STORED_BURST_DTYPE)
    fit_interval(bursts, duration_s=1.0, separation_hz=1.0, timing_error_s=1.0)
    measure_group(bursts, 1.0, np.zeros(1, GROUP_DTYPE))
    count_channel_bursts(bursts, 1.0)
    compute_shared_fraction(bursts, bursts)
    is_on_grid(bursts, 1.0)
    sample_rate = context.geometry.sample_rate
    if sample_rate >= MIN_WIDE_HZ:
        for fft_size in cyclic_prefix.list_band_fft_sizes(sample_rate):
            get_fft_plan("forward", fft_size)
        for dtype in dtypes:
            samples = np.zeros((cyclic_prefix.get_fft_size(sample_rate), 2), dtype)
            cyclic_prefix.check_cyclic_prefix(IqSnippet(samples, sample_rate, 0.0, MIN_WIDE_HZ))


SPEC = DetectorSpec(
    create_detector=UnknownLinkDetector,
    list_coverage=_list_coverage,
    warm_up_kernels=_warm_up_kernels,
    count_descriptions={
        "bursts_in_no_emitter": "Bursts that no emitter's measurement includes, because a limit on groups or on "
        "stored bursts was reached",
        "prefix_checks_over_budget": "Checks of a wide signal for OFDM that the rate limit postponed",
    },
)
