"""DJI OcuSync video whose bursts are under the noise. It shares its alerts with the detector of visible bursts.

1. Screening: some epochs are correlated at the lags of the cyclic prefixes, 66.7 and 33.3 us, and folded over the
   symbol period. This gives the symbol timing and the frequency offset of OcuSync, LTE or NR.
2. Search: that epoch is demodulated, and searched for one of OcuSync's Zadoff-Chu sequences, of any root.
3. Confirmation: later epochs must contain that exact sequence on both combs over at least 5.5 MHz, and bursts must
   start at it significantly more often than just after it.

It runs where the passband overlaps one of DJI's bands, or the tuning is unknown, at 8 MS/s or more.

Checked by tests/rf/detectors/test_weak_ocusync.py and tools/evaluate_weak_ocusync.py, on the recordings in
links/ocusync, on simulated links, and on real and simulated LTE and NR that must not alert.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.dsp.sample_formats import from_complex
from dronewatch.results import (
    MAX_FALSE_ALARMS_PER_HOUR,
    BurstSpan,
    BurstTable,
    Detection,
    LinkCandidate,
    create_radio_signal,
)
from dronewatch.rf.detectors.base import (
    Coverage,
    Detector,
    DetectorContext,
    DetectorSpec,
    EpochPlan,
    EpochReview,
    RfModels,
)
from dronewatch.rf.detectors.ocusync import links
from dronewatch.rf.detectors.ocusync.prefixes import SUBCARRIER_SPACINGS_HZ, PrefixTiming
from dronewatch.rf.detectors.ocusync.reference import find_largest_sum
from dronewatch.rf.detectors.weak_ocusync import sequences
from dronewatch.rf.detectors.weak_ocusync.confirmation import CONTROL_DELAYS, Confirmation, confirm_sequence
from dronewatch.rf.detectors.weak_ocusync.symbols import demodulate_symbols, measure_prefixes
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.token_bucket import TokenBucket
from dronewatch.units import format_hz

_MIN_SAMPLE_RATE = 8e6
_MIN_DURATION_S = 5e-3  # of a segment's last epoch
# The budgets are fractions of the samples up to this rate, and constant numbers of samples above it. They are not
# ratios of small numbers, so that every tuning of a sweep has its turn.
_BUDGET_SAMPLE_RATE = 20e6
_SCREENING_FRACTION = 0.21
_ANALYSIS_FRACTION = 0.093
_MARGINAL_SEARCH_FRACTION = 0.027
_ANALYSIS_CAPACITY = 8  # epochs
# Noise exceeds the first significance of prefixes in about 5% of the epochs. Under the second, a search is marginal.
_MIN_SIGNIFICANCE = 8.0
_MIN_STRONG_SIGNIFICANCE = 20.0
# The phase of marginal prefixes differs from the search's by 0.35 radians RMS, and that of noise is random.
_MAX_PHASE_ERROR = 0.9
# If bursts start independently of the references, a start is at a reference and not at a control delay with this
# probability. That holds for noise, and for a cellular signal among other traffic.
_CHANCE_OPENING_PROBABILITY = 1 / (1 + len(CONTROL_DELAYS))
_MAX_TESTS_PER_HOUR = 3600 * 6  # one for each analysed epoch
_MIN_OPENING_FRACTION = 0.04  # of the references: O3 has 0.15, of which a weak signal shows half
# A hypothesis is dropped after this many consecutive epochs without a burst's start, or this many in all.
_MAX_MISSED_EPOCHS = 3
_MAX_CONFIRMATION_EPOCHS = 32
_HYPOTHESIS_LIFETIME_S = 30.0  # a sweep returns to a tuning within this time
_PAUSE_S = 2.0  # after a detection of video; the detector of visible bursts repeats its own every second


@dataclass
class _Hypothesis:
    """A sequence that a search has found, and the evidence for it in later epochs."""

    sequence: sequences.ReferenceSequence
    timing: PrefixTiming
    found_s: float
    epoch_count: int = 0
    missed_count: int = 0
    confirmations: list[Confirmation] = field(default_factory=list)
    spans: list[BurstSpan] = field(default_factory=list)

    @property
    def reference_count(self) -> int:
        return sum(confirmation.reference_count for confirmation in self.confirmations)

    def compute_false_alarm_rate(self) -> float:
        """Return the rate, per hour, at which chance gives at least as many of the bursts' starts at references."""
        control_count = sum(confirmation.control_count for confirmation in self.confirmations)
        return _MAX_TESTS_PER_HOUR * compute_chance_probability(len(self.spans), control_count)


class WeakOcuSyncDetector(Detector):
    """Keeps at most one hypothesis for each tuning, and analyses at most one epoch at a time."""

    def __init__(self, context: DetectorContext) -> None:
        self._counts = context.counts
        self._sample_rate = context.geometry.sample_rate
        epochs_per_s = min(self._sample_rate, _BUDGET_SAMPLE_RATE) / context.geometry.epoch_samples
        self._screening_limit = TokenBucket(rate_per_s=_SCREENING_FRACTION * epochs_per_s, capacity=2, initial_tokens=1)
        self._analysis_limit = TokenBucket(rate_per_s=_ANALYSIS_FRACTION * epochs_per_s, capacity=_ANALYSIS_CAPACITY)
        self._marginal_limit = TokenBucket(rate_per_s=_MARGINAL_SEARCH_FRACTION * epochs_per_s, capacity=2)
        self._hypotheses: dict[float, _Hypothesis] = {}  # by tuning
        self._pause_ends_s: dict[float, float] = {}  # by tuning
        self._search_count = 0
        self._candidates: list[LinkCandidate] = []
        # Of the last planned epoch.
        self._tuning_hz = 0.0
        self._start_s = 0.0

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        self._tuning_hz = epoch.center_hz
        if epoch.is_last or epoch.is_overloaded or epoch.noise_floor is None or not _may_contain_video(epoch):
            return EpochPlan()
        now_s = epoch.end_s
        self._remove_expired_state(now_s)
        stop = epoch.history.stop
        start = (stop - 1) // epoch.geometry.epoch_samples * epoch.geometry.epoch_samples
        if self._tuning_hz in self._pause_ends_s or stop - start < _MIN_DURATION_S * self._sample_rate:
            return EpochPlan()
        self._start_s = epoch.get_time_s(start)
        for limit in (self._screening_limit, self._analysis_limit, self._marginal_limit):
            limit.refill_tokens(now_s)
        hypothesis = self._hypotheses.get(self._tuning_hz)
        if hypothesis is None:
            if not self._screening_limit.acquire_tokens(1):
                return EpochPlan()
            return self._plan_search(epoch.history.get_samples(start, stop), now_s)
        needs_dwell = len(hypothesis.spans) > 1 and not hypothesis.missed_count
        if not self._analysis_limit.acquire_tokens(1):
            return EpochPlan(needs_dwell=needs_dwell)
        samples = epoch.history.get_samples(start, stop)
        job = partial(_confirm_hypothesis, samples, self._sample_rate, hypothesis.sequence, hypothesis.timing)
        return EpochPlan(analyses=[job], needs_dwell=needs_dwell)

    def apply_analyses(self, results: Sequence[_Hypothesis | Confirmation | None], end_s: float) -> Sequence[Detection]:
        (result,) = results
        if isinstance(result, _Hypothesis):
            self._hypotheses[self._tuning_hz] = result
            return ()
        hypothesis = self._hypotheses.get(self._tuning_hz)
        if hypothesis is None:
            return ()
        hypothesis.epoch_count += 1
        hypothesis.missed_count = 0 if result and result.openings else hypothesis.missed_count + 1
        if result:
            center_hz = self._tuning_hz + result.offset_hz
            hypothesis.confirmations.append(result)
            hypothesis.spans += [
                BurstSpan(self._start_s + opening.start_s, opening.duration_s, center_hz, result.width_hz)
                for opening in result.openings
            ]
        false_alarms_per_hour = hypothesis.compute_false_alarm_rate()
        has_openings = len(hypothesis.spans) >= _MIN_OPENING_FRACTION * hypothesis.reference_count
        if false_alarms_per_hour <= MAX_FALSE_ALARMS_PER_HOUR and has_openings:
            detection = self._create_detection(hypothesis, end_s)
            self._candidates = [LinkCandidate(detection, false_alarms_per_hour)]
            return [detection]
        if hypothesis.missed_count >= _MAX_MISSED_EPOCHS or hypothesis.epoch_count >= _MAX_CONFIRMATION_EPOCHS:
            del self._hypotheses[self._tuning_hz]
            self._counts["weak_ocusync_sequences_not_confirmed"] += 1
        return ()

    def review_epoch(self, bursts: BurstTable, detections: Sequence[Detection], end_s: float) -> EpochReview:
        if any((detection.label, detection.mode_id) == (links.LABEL, links.VIDEO_MODE_ID) for detection in detections):
            self._pause_ends_s[self._tuning_hz] = end_s + _PAUSE_S
            self._hypotheses.pop(self._tuning_hz, None)
        candidates, self._candidates = self._candidates, []
        return EpochReview(candidates=candidates)

    def _remove_expired_state(self, now_s: float) -> None:
        self._pause_ends_s = {tuning_hz: end_s for tuning_hz, end_s in self._pause_ends_s.items() if end_s > now_s}
        self._hypotheses = {
            tuning_hz: hypothesis
            for tuning_hz, hypothesis in self._hypotheses.items()
            if now_s - hypothesis.found_s < _HYPOTHESIS_LIFETIME_S
        }

    def _plan_search(self, samples: Array, now_s: float) -> EpochPlan:
        if self._analysis_limit.token_count < 1:
            self._counts["weak_ocusync_searches_over_budget"] += 1
            return EpochPlan()
        timings = measure_prefixes(samples, self._sample_rate, SUBCARRIER_SPACINGS_HZ)
        timing = max(timings)
        if timing.significance < _MIN_SIGNIFICANCE:
            return EpochPlan()
        if timing.significance < _MIN_STRONG_SIGNIFICANCE and not self._marginal_limit.acquire_tokens(1):
            self._counts["weak_ocusync_searches_over_budget"] += 1
            return EpochPlan()
        # Two strong spacings alternate, so that a cell at one does not mask a link at the other.
        if min(timings).significance > _MIN_STRONG_SIGNIFICANCE:
            timing = timings[self._search_count % len(timings)]
        self._search_count += 1
        self._analysis_limit.acquire_tokens(1)
        return EpochPlan(analyses=[partial(_search_hypothesis, samples, self._sample_rate, timing, now_s)])

    def _create_detection(self, hypothesis: _Hypothesis, now_s: float) -> Detection:
        confirmations = hypothesis.confirmations
        offset_hz = median(confirmation.offset_hz for confirmation in confirmations)
        width_hz = median(confirmation.width_hz for confirmation in confirmations)
        snr = median(opening.snr for confirmation in confirmations for opening in confirmation.openings)
        sequence = hypothesis.sequence
        sequence_text = "two interleaved Zadoff-Chu sequences" if sequence.is_interleaved else "a Zadoff-Chu sequence"
        reason = (
            f"OFDM {'under' if snr < 1 else 'near'} the noise, {format_hz(width_hz, digits=2)} wide, with "
            f"{format_hz(hypothesis.timing.spacing_hz)} subcarriers; {hypothesis.reference_count} symbols carry "
            f"{sequence_text} of length {sequence.length}, and {len(hypothesis.spans)} of them open a burst (video)"
        )
        is_truncated = links.reaches_passband_edge(offset_hz, width_hz, self._sample_rate)
        return Detection(
            label=links.LABEL,
            kind="aircraft",
            sensors=("rf",),
            confidence=links.CONFIDENCE,
            reason=reason,
            offset_s=now_s,
            signal=create_radio_signal(self._tuning_hz + offset_hz, width_hz, snr),
            spans=tuple(hypothesis.spans),
            mode_id=links.VIDEO_MODE_ID,
            instance_index=1,
            association_tolerance_hz=links.get_video_tolerance_hz(width_hz, is_truncated=is_truncated),
            may_change_channel=True,
        )


def compute_chance_probability(opening_count: int, control_count: int) -> float:
    """Return the binomial probability that chance puts at least `opening_count` of all the starts at references."""
    total_count = opening_count + control_count
    if opening_count <= _CHANCE_OPENING_PROBABILITY * total_count:
        return 1.0  # an upper bound, which avoids long sums
    # The sum is of integers, which cannot overflow.
    delay_count = len(CONTROL_DELAYS)
    outcome_count: int = sum(math.comb(total_count, count) * delay_count**count for count in range(control_count + 1))
    return float(outcome_count / (1 + delay_count) ** total_count)


def _may_contain_video(epoch: IqEpoch) -> bool:
    sample_rate = epoch.geometry.sample_rate
    center_hz = epoch.center_hz
    is_in_band = any(low - sample_rate / 2 < center_hz < high + sample_rate / 2 for low, high in links.BANDS_HZ)
    return sample_rate >= _MIN_SAMPLE_RATE and (is_in_band or not center_hz)


def _search_hypothesis(samples: Array, sample_rate: float, timing: PrefixTiming, now_s: float) -> _Hypothesis | None:
    sequence = sequences.search_sequence(demodulate_symbols(samples, sample_rate, timing))
    return _Hypothesis(sequence, timing, now_s) if sequence else None


def _confirm_hypothesis(
    samples: Array, sample_rate: float, sequence: sequences.ReferenceSequence, search_timing: PrefixTiming
) -> Confirmation | None:
    """The symbol timing drifts, and is measured again. The search's frequency offset keeps the combs in order."""
    (timing,) = measure_prefixes(samples, sample_rate, [search_timing.spacing_hz])
    if abs(math.remainder(timing.phase - search_timing.phase, math.tau)) > _MAX_PHASE_ERROR:
        return None
    grid = demodulate_symbols(samples, sample_rate, timing._replace(phase=search_timing.phase))
    return confirm_sequence(grid, sequence)


def _list_coverage(models: RfModels) -> Iterator[Coverage]:
    return (Coverage(links.LABEL, band, _MIN_SAMPLE_RATE, is_hopping=True) for band in links.BANDS_HZ)


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    sample_rate = context.geometry.sample_rate
    if sample_rate < _MIN_SAMPLE_RATE:
        return
    noise = 0.1 * np.random.default_rng(0).standard_normal(2 * round(_MIN_DURATION_S * sample_rate), np.float32)
    for dtype in dtypes:
        samples = from_complex(noise.view(np.complex64), dtype)
        for timing in measure_prefixes(samples, sample_rate, SUBCARRIER_SPACINGS_HZ):
            grid = demodulate_symbols(samples, sample_rate, timing)
            sequences.search_sequence(grid)
            confirm_sequence(grid, sequences.ReferenceSequence(length=1, chirp_rates=(0.0, 0.0)))
    find_largest_sum(noise[:1])


SPEC = DetectorSpec(
    create_detector=WeakOcuSyncDetector,
    list_coverage=_list_coverage,
    warm_up_kernels=_warm_up_kernels,
    count_descriptions={
        "weak_ocusync_searches_over_budget": "Searches for OcuSync video under the noise that a rate limit skipped",
        "weak_ocusync_sequences_not_confirmed": "Zadoff-Chu sequences under the noise that later epochs did not "
        "confirm as OcuSync video, such as those of an LTE uplink",
    },
)
