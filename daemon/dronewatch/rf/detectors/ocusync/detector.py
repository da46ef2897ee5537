"""DJI OcuSync: the selection of bursts to analyse, and the reporting of video and control links.

Timings, from recordings of one aircraft of each generation:

| Generation | Subcarriers | Video                          | Control                  | First symbol            |
| O2         | 15 kHz      | 9 or 18 MHz, 1.07 ms           | 1.1 MHz, 0.5 ms          | One sequence            |
| O3         | 15 kHz      | 18 MHz, 2 to 5 ms              | 2.2 MHz, 0.5 ms          | Two, interleaved (video)|
| O4         | 30 kHz      | 18 MHz, 1.3 or 1.8 ms          | 4.4 MHz, 0.4 ms          | A preamble and a gap    |
| O4+        | 15 kHz      | 18 MHz, 0.9 or 1.9 ms          | 4.4 MHz, 0.8 ms          | A preamble and a gap    |

Video stays on one channel and control hops. No length, interval, root or band is required of either.

Checked by tests/rf/detectors/test_ocusync.py and tools/evaluate_ocusync.py, on the recordings in links/ocusync, on
simulated links, and on real and simulated LTE and NR that must not alert.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Record, Records
from dronewatch.dsp.fft import get_fft_plan
from dronewatch.results import DEFAULT_HOLD_TIME_S, BurstSpan, Detection
from dronewatch.rf.detectors.base import Coverage, Detector, DetectorContext, DetectorSpec, EpochPlan, RfModels
from dronewatch.rf.detectors.ocusync import analysis, links, reference
from dronewatch.rf.detectors.ocusync.analysis import BurstStructure, Rejection
from dronewatch.rf.detectors.ocusync.links import Link, Observation
from dronewatch.rf.detectors.ocusync.prefixes import SUBCARRIER_SPACINGS_HZ, find_prefixes
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.snippet import IqSnippet
from dronewatch.rf.token_bucket import TokenBucket

_MIN_SAMPLE_RATE = 2e6
# The shortest burst has 0.36 ms of data, and the segmenter may shorten a weak one.
_MIN_DURATION_S = 0.29e-3
# The prefixes are searched for in this first part of a burst. A wide band has enough samples in less time.
_NARROW_PREFIX_SEARCH_S = 0.55e-3
_WIDE_PREFIX_SEARCH_S = 0.33e-3
# Bluetooth exceeds the first significance of prefixes, and Wi-Fi the second, in about 2% of the bursts.
_MIN_NARROW_SIGNIFICANCE = 8.5
_MIN_WIDE_SIGNIFICANCE = 15.0
# A sweep is asked for more time if prefixes have this significance.
_MIN_DWELL_SIGNIFICANCE = 20.0
# Wide bursts, narrow bursts, and bursts that resemble an observation each have their own rate limits, so that Wi-Fi,
# Bluetooth or a cellular uplink cannot displace the others.
_SEARCHES_PER_S = 35
_SEARCH_CAPACITY = 32
_ANALYSES_PER_S = 5
_FOLLOW_UP_ANALYSES_PER_S = 35
_ANALYSIS_CAPACITY = 8
_FOLLOW_UP_S = 0.5  # after an observation
_OBSERVATION_LIFETIME_S = 3.0
_REPORT_INTERVAL_S = 1.0
_SPAN_HISTORY_S = 1.2
# Two observations that start within this time are one burst, or a burst and its image.
_SAME_START_S = 5e-6
# Multiplying by this number modulo 1 orders the bursts of an epoch without regard to their timing.
_SHUFFLE_FACTOR = (5**0.5 - 1) / 2

_Analysis = Callable[[], BurstStructure | Rejection]


class _RateLimits:
    def __init__(self, analyses_per_s: float) -> None:
        self.searches = TokenBucket(rate_per_s=_SEARCHES_PER_S, capacity=_SEARCH_CAPACITY)
        self.analyses = TokenBucket(rate_per_s=analyses_per_s, capacity=_ANALYSIS_CAPACITY)

    def refill_tokens(self, now_s: float) -> None:
        self.searches.refill_tokens(now_s)
        self.analyses.refill_tokens(now_s)


class _Report(NamedTuple):
    link: Link
    detection: Detection


class OcuSyncDetector(Detector):
    """Analyses the bursts that have cyclic prefixes at 15 or 30 kHz, except those of a link that was just reported."""

    def __init__(self, context: DetectorContext) -> None:
        self._counts = context.counts
        self._sample_rate = context.geometry.sample_rate
        self._wide_limits = _RateLimits(_ANALYSES_PER_S)
        self._narrow_limits = _RateLimits(_ANALYSES_PER_S)
        self._follow_up_limits = _RateLimits(_FOLLOW_UP_ANALYSES_PER_S)
        self._recent_bursts: deque[tuple[float, Records]] = deque()  # each epoch's end and its candidates
        self._analysed_bursts: list[Record] = []  # of the last planned epoch
        self._tuning_hz = 0.0
        self._observations: list[Observation] = []  # those in no report
        self._reports: list[_Report] = []  # the latest of each link

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        if epoch.noise_floor is None or not len(epoch.bursts):
            return EpochPlan()
        is_large = epoch.measurements["duration_s"] > _MIN_DURATION_S
        is_large &= epoch.measurements["width_hz"] > analysis.MIN_WIDTH_HZ
        indices = (is_large & ~epoch.bursts["is_continuous"]).nonzero()[0]
        if not len(indices):
            return EpochPlan()
        now_s = epoch.end_s
        bursts = epoch.measurements.take(indices)
        self._tuning_hz = epoch.center_hz
        self._recent_bursts.append((now_s, bursts))
        self._remove_expired_records(now_s)

        self._analysed_bursts = []
        analyses = []
        needs_dwell = any(observation.tuning_hz == self._tuning_hz for observation in self._observations)
        starts = epoch.bursts["start"].take(indices).tolist()
        for index, limits in self._order_candidates(bursts, starts, now_s):
            if limits.analyses.token_count < 1 or not limits.searches.acquire_tokens(1):
                self._counts["ocusync_checks_over_budget"] += 1
                continue
            job, significance = _create_analysis(epoch, bursts[index], starts[index], epoch.noise_floor.bin_powers)
            if job:
                limits.analyses.acquire_tokens(1)
                analyses.append(job)
                self._analysed_bursts.append(bursts[index])
                needs_dwell |= significance > _MIN_DWELL_SIGNIFICANCE
        return EpochPlan(analyses=analyses, needs_dwell=needs_dwell)

    def apply_analyses(self, results: Sequence[BurstStructure | Rejection], end_s: float) -> Sequence[Detection]:
        has_new_observation = False
        for burst, result in zip(self._analysed_bursts, results, strict=True):
            if isinstance(result, str):
                self._counts[f"ocusync_bursts_with_{result}"] += 1
            else:
                self._add_observation(burst, result)
                has_new_observation = True
        if not has_new_observation:
            return ()
        video_bursts = [report.link.observations[-1] for report in self._reports if report.link.is_video]
        detections = (self._report_link(link, end_s) for link in links.group_links(self._observations, video_bursts))
        return [detection for detection in detections if detection]

    def _remove_expired_records(self, now_s: float) -> None:
        while now_s - self._recent_bursts[0][0] > _SPAN_HISTORY_S:
            self._recent_bursts.popleft()
        self._observations = [burst for burst in self._observations if now_s - burst.start_s < _OBSERVATION_LIFETIME_S]
        self._reports = [report for report in self._reports if now_s - report.detection.offset_s < DEFAULT_HOLD_TIME_S]

    def _order_candidates(self, bursts: Records, starts: list[int], now_s: float) -> list[tuple[int, _RateLimits]]:
        """Return the index and the rate limits of each of the `bursts` that needs a check."""
        for limits in (self._wide_limits, self._narrow_limits, self._follow_up_limits):
            limits.refill_tokens(now_s)
        is_wide = (bursts["width_hz"] >= links.MIN_VIDEO_WIDTH_HZ).tolist()
        candidates = {index: self._wide_limits if wide else self._narrow_limits for index, wide in enumerate(is_wide)}
        if self._observations and now_s - (latest := self._observations[-1]).start_s < _FOLLOW_UP_S:
            is_similar = latest.match_boxes(bursts, is_hopping=latest.structure.width_hz < links.MIN_VIDEO_WIDTH_HZ)
            candidates |= dict.fromkeys(is_similar.nonzero()[0].tolist(), self._follow_up_limits)
        for report in self._reports:
            if now_s - report.detection.offset_s < _REPORT_INTERVAL_S:
                for index in report.link.find_own_boxes(bursts).nonzero()[0].tolist():
                    candidates.pop(index, None)
        return sorted(candidates.items(), key=lambda item: starts[item[0]] * _SHUFFLE_FACTOR % 1)

    def _add_observation(self, burst: Record, structure: BurstStructure) -> None:
        box = _to_span(burst)
        window_start_s = box.start_s - links.DUTY_CYCLE_WINDOW_S
        recent = np.concatenate([bursts for end_s, bursts in self._recent_bursts if end_s > window_start_s])
        observation = Observation(
            box=box,
            box_snr=float(burst["snr"]),
            structure=structure,
            start_s=box.start_s - analysis.LEAD_S + structure.start_s,
            center_hz=self._tuning_hz + structure.offset_hz,
            tuning_hz=self._tuning_hz,
            is_truncated=links.reaches_passband_edge(structure.offset_hz, structure.width_hz, self._sample_rate),
            duty_cycle=links.measure_duty_cycle(recent, box, burst["snr"]),
        )
        copies = [other for other in self._observations if abs(other.start_s - observation.start_s) < _SAME_START_S]
        others = [other for other in self._observations if other not in copies]
        strongest = max([observation, *copies], key=lambda copy: copy.structure.snr)
        self._observations = sorted([*others, strongest], key=lambda other: other.start_s)

    def _report_link(self, link: Link, now_s: float) -> Detection | None:
        """Return the detection of `link` if it is due and has enough bursts. Only a due link keeps observations."""
        detection = links.create_detection(link, now_s)
        previous = next((report for report in self._reports if _is_same_link(report.detection, detection)), None)
        is_due = previous is None or now_s - previous.detection.offset_s >= _REPORT_INTERVAL_S
        if is_due and not link.has_enough_bursts(is_renewal=previous is not None):
            return None
        self._observations = [burst for burst in self._observations if burst not in link.observations]
        if not is_due:
            return None
        if previous:
            self._reports.remove(previous)
            detection = replace(detection, mode_id=previous.detection.mode_id)
        recent = np.concatenate([bursts for _, bursts in self._recent_bursts])
        spans = {*detection.spans, *map(_to_span, recent[link.match_boxes(recent)])}
        detection = replace(detection, spans=tuple(sorted(spans)))
        self._reports.append(_Report(link, detection))
        return detection


def _to_span(burst: Record) -> BurstSpan:
    return BurstSpan._make(float(burst[name]) for name in BurstSpan._fields)


def _is_same_link(earlier: Detection, later: Detection) -> bool:
    """Return whether two detections have one kind and compatible frequencies, whatever their burst durations."""
    return earlier.kind == later.kind and earlier.may_be_same_transmitter(replace(later, mode_id=earlier.mode_id))


def _create_analysis(epoch: IqEpoch, burst: Record, start: int, floor_powers: Array) -> tuple[_Analysis | None, float]:
    """Return the analysis of the burst at sample `start` if it has cyclic prefixes, and their significance."""
    sample_rate = epoch.geometry.sample_rate
    _, duration_s, center_hz, width_hz, *_ = burst.item()
    offset_hz = center_hz - epoch.center_hz
    snippet_start = start - round(analysis.LEAD_S * sample_rate)
    if snippet_start < epoch.history.start:  # the silence before the burst was not received
        return None, 0.0
    is_wide = width_hz >= links.MIN_VIDEO_WIDTH_HZ
    search_s = _WIDE_PREFIX_SEARCH_S if is_wide else _NARROW_PREFIX_SEARCH_S
    samples = epoch.history.get_samples(start, start + round(min(duration_s, search_s) * sample_rate))
    timing = find_prefixes(samples, sample_rate, offset_hz=offset_hz, width_hz=width_hz)
    if timing.significance < (_MIN_WIDE_SIGNIFICANCE if is_wide else _MIN_NARROW_SIGNIFICANCE):
        return None, timing.significance
    samples = epoch.history.get_samples(snippet_start, snippet_start + round(analysis.SNIPPET_S * sample_rate))
    job = partial(
        analysis.analyse_burst,
        IqSnippet(samples, sample_rate, offset_hz, width_hz),
        spacing_hz=timing.spacing_hz,
        duration_s=duration_s,
        floor_powers=floor_powers.copy(),
    )
    return job, timing.significance


def _list_coverage(models: RfModels) -> Iterator[Coverage]:
    return (Coverage(links.LABEL, band, _MIN_SAMPLE_RATE, is_hopping=True) for band in links.BANDS_HZ)


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    sample_rate = context.geometry.sample_rate
    if sample_rate < analysis.MIN_WIDTH_HZ / 2:  # no burst is wide enough to be analysed
        return
    for dtype in dtypes:
        find_prefixes(np.zeros((1, 2), dtype), sample_rate, offset_hz=0.0, width_hz=sample_rate)
    reference.measure_band(np.ones(16, np.complex64), reference.Tones(score=0.0, distance=2, frequencies=(0.0, 0.0)))
    get_fft_plan("forward", round(analysis.SNIPPET_S * sample_rate))
    max_fft_size = analysis.get_fft_size(analysis.get_channel_width_hz(sample_rate, sample_rate))
    for fft_size in analysis.FFT_SIZES[: analysis.FFT_SIZES.index(max_fft_size) + 1]:
        baseband_rate = fft_size * SUBCARRIER_SPACINGS_HZ[0]
        get_fft_plan("inverse", round(analysis.SNIPPET_S * baseband_rate))
        for spacing_hz in SUBCARRIER_SPACINGS_HZ:
            get_fft_plan("forward", round(baseband_rate / spacing_hz))
            get_fft_plan("forward", 2, round(baseband_rate / spacing_hz))


SPEC = DetectorSpec(
    create_detector=OcuSyncDetector,
    list_coverage=_list_coverage,
    warm_up_kernels=_warm_up_kernels,
    count_descriptions={
        "ocusync_checks_over_budget": "Bursts of OcuSync's size that the rate limit skipped",
        "ocusync_bursts_with_no_reference": "Bursts with OcuSync's cyclic prefixes that do not open with a Zadoff-Chu "
        "symbol, such as most of LTE and NR",
        "ocusync_bursts_with_other_structure": "Bursts with a Zadoff-Chu symbol that occupies one comb, does not "
        "follow silence or is not followed by data",
    },
)
