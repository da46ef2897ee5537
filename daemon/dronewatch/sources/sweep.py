"""The frequency sweep, which covers bands wider than the receiver's passband. A fixed tuning is a one-step sweep."""

import math
import random
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from dronewatch.errors import DeviceError
from dronewatch.messages import Sensor
from dronewatch.results import DEFAULT_HOLD_TIME_S, Detection, EpochResult
from dronewatch.sources.base import CaptureSegment, DwellRequirement, PacketSource, SampleBlock, Source
from dronewatch.sources.tuner import ReadResult, Tuner

# The limit on the steps of a sweep. The segmenter keeps a noise floor for this many tunings.
MAX_TUNINGS = 512
# The hold time of a sweeping receiver's alerts. It is long, because a link may move to a step that is rarely visited.
SWEEP_HOLD_TIME_S = 30.0

# The maximum step spacing, as a fraction of the sample rate. The remainder is the filter's transition band, and a
# signal on the boundary between two steps appears in both.
_USABLE_BANDWIDTH_FRACTION = 0.85
# The nominal duration of one cycle through all steps. It is divided equally among the bands.
_CYCLE_S = 1.0
# A dwell time is rounded to the nearest number of epochs. A requirement below this, such as analog video's 22 ms, is
# only a few epochs long, so it is rounded up instead.
_MAX_ROUNDED_UP_DWELL_S = 0.05
# The extended dwell at a step that sets `needs_dwell`, and the minimum interval between two of them at one step.
_EXTENDED_DWELL_S = 0.35
_EXTENDED_DWELL_INTERVAL_S = 2.0
# A link that has not been detected for this long is revisited.
_STALE_LINK_S = 3.0
# A revisit ends at a detection, or else after two DroneID bursts. A slow hopper needs longer, so the timeout grows
# to a fraction of the time since the last detection.
_MIN_REVISIT_TIMEOUT_S = 1.3
_REVISIT_TIMEOUT_FRACTION = 0.4
# Extended dwells and revisits take at most this fraction of the time, so that the cycles continue.
_MAX_EXTRA_TIME_FRACTION = 0.5
# A wider signal is revisited at the step nearest to its centre. A narrower one may hop, and is revisited at the step
# that detected it.
_WIDEBAND_SIGNAL_HZ = 3e6
# Association keys include unauthenticated serial numbers. Beyond this many links, which is four times the limit on
# open alerts, the new links of a label share one entry for each step.
_MAX_KEYED_LINKS = 256


@dataclass(frozen=True)
class SweepStep:
    center_hz: float
    dwell_s: float  # rounded to the nearest number of epochs
    min_dwell_s: float = 0.0  # rounded up to whole epochs


class _LinkKey(NamedTuple):
    label: str
    association_key: Hashable
    frequency_index: int  # separates links that are too far apart in frequency to be associated


class _LastDetection(NamedTuple):
    center_hz: float  # of the step to revisit
    time_s: float


@runtime_checkable
class AdaptiveSource(Protocol):
    """A source whose schedule depends on the results of its own samples."""

    def apply_feedback(self, result: EpochResult, detections: Sequence[Detection]) -> None: ...


def merge_ranges(ranges: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return `ranges` in ascending order, with those that overlap or touch merged."""
    merged: list[tuple[float, float]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1]:
            previous_low, previous_high = merged[-1]
            merged[-1] = (previous_low, max(previous_high, high))
        else:
            merged.append((low, high))
    return merged


def plan_steps(
    bands: Sequence[tuple[float, float]], sample_rate: float, dwell_requirements: Sequence[DwellRequirement] = ()
) -> list[SweepStep]:
    """Return evenly spaced steps that cover `bands`, and those that channels require, in ascending order.

    Overlapping bands are merged.
    """
    merged_bands = merge_ranges(bands)
    channel_requirements = [requirement for requirement in dwell_requirements if requirement.needs_whole_band]
    dwell_requirements = [requirement for requirement in dwell_requirements if not requirement.needs_whole_band]
    steps = []
    for low_hz, high_hz in merged_bands:
        step_count = max(1, math.ceil((high_hz - low_hz) / (_USABLE_BANDWIDTH_FRACTION * sample_rate)))
        spacing_hz = (high_hz - low_hz) / step_count
        nominal_dwell_s = _CYCLE_S / len(merged_bands) / step_count
        decimals = -3 if step_count > 1 else 0  # whole kilohertz in a sweep, and whole hertz for a single tuning
        centers_hz = np.round(low_hz + (np.arange(step_count) + 0.5) * spacing_hz, decimals)
        for center_hz in centers_hz.tolist():
            required_s = _list_required_dwells(dwell_requirements, center_hz, spacing_hz)
            min_dwell_s = max((dwell_s for dwell_s in required_s if dwell_s < _MAX_ROUNDED_UP_DWELL_S), default=0.0)
            steps.append(SweepStep(center_hz, max([nominal_dwell_s, *required_s]), min_dwell_s))
    for requirement in channel_requirements:
        channel_low_hz, channel_high_hz = requirement.band
        if any(low_hz <= channel_low_hz and channel_high_hz <= high_hz for low_hz, high_hz in merged_bands):
            steps = _apply_channel_requirement(steps, requirement, sample_rate)
    return steps


def get_hold_time_s(source: Source | PacketSource) -> float:
    """Return how long a source's alerts last without a detection. A recorded sweep is held as long as a live one."""
    return SWEEP_HOLD_TIME_S if len(source.tunings_hz) > 1 else DEFAULT_HOLD_TIME_S


def apply_feedback(source: Source, result: EpochResult, detections: Sequence[Detection]) -> None:
    """Pass `result` to its source, if that is adaptive. `detections` are those that no rule has suppressed."""
    if (result.needs_dwell or detections) and isinstance(source, AdaptiveSource):
        source.apply_feedback(result, detections)


class SweepSource:
    """A source that retunes a receiver. `read_blocks` runs on the capture thread, and `apply_feedback` on another.

    For a receiver that retunes slowly beyond `fast_retune_span_hz`, steps within that span are visited in succession.
    """

    sensor: Sensor = "rf"
    channel_count = 2

    def __init__(
        self,
        tuner: Tuner,
        bands: Sequence[tuple[float, float]],
        *,
        settle_s: float,
        dwell_requirements: Sequence[DwellRequirement],
        seed: int = 0,
        fast_retune_span_hz: float = math.inf,
    ) -> None:
        from dronewatch.dsp.stft import StftGeometry  # loads numba; see `registry`

        self.name = tuner.name
        self.sample_rate = tuner.sample_rate
        self.dtype = tuner.dtype
        self.counts: Counter[str] = Counter()
        self.steps = plan_steps(bands, tuner.sample_rate, dwell_requirements)
        self.tunings_hz: Sequence[float] = [step.center_hz for step in self.steps]
        self._tuner = tuner
        self._is_closed = False
        self._settle_samples = round(settle_s * tuner.sample_rate)
        self._epoch_samples = StftGeometry.from_sample_rate(tuner.sample_rate).epoch_samples
        self._group_indices = _group_steps(self.steps, fast_retune_span_hz)
        self._rng = random.Random(seed)
        self._sample_index = 0  # includes samples that were discarded or lost
        self._extra_time_credit_s = _MIN_REVISIT_TIMEOUT_S
        self._extended_dwell_starts_s: dict[float, float] = {}  # the latest, by tuning
        self._revisit_ends_s: dict[_LinkKey, float] = {}  # the latest, by link
        # `apply_feedback` replaces these two whole and `read_blocks` reads them, so no lock is needed.
        self._dwell_request_hz: float | None = None
        self._links: dict[_LinkKey, _LastDetection] = {}

    def apply_feedback(self, result: EpochResult, detections: Sequence[Detection]) -> None:
        """Record an epoch's request for an extended dwell, and the links in `detections`."""
        tuning_hz = self._find_nearest_tuning(result.center_hz)
        if result.needs_dwell:
            self._dwell_request_hz = tuning_hz
        if not detections:
            return
        links = {key: last for key, last in self._links.items() if result.end_s - last.time_s < SWEEP_HOLD_TIME_S}
        for detection in detections:
            signal = detection.signal
            if signal is None:
                continue
            is_wideband = signal.bandwidth_hz > _WIDEBAND_SIGNAL_HZ
            revisit_hz = self._find_nearest_tuning(signal.center_hz) if is_wideband else tuning_hz
            frequency_index = round(revisit_hz / detection.association_tolerance_hz)
            key = _LinkKey(detection.label, detection.association_key, frequency_index)
            if key.association_key is not None and key not in links and len(links) >= _MAX_KEYED_LINKS:
                key = _LinkKey(detection.label, None, self.tunings_hz.index(revisit_hz))
            links[key] = _LastDetection(revisit_hz, result.end_s)
        self._links = links

    def read_blocks(self, block_size: int) -> Iterator[SampleBlock]:
        """Yield samples indefinitely. Those taken while the tuner settles are counted and discarded."""
        if self._is_closed:
            raise DeviceError("the receiver has been closed")
        tuned_hz = None
        segment = CaptureSegment(0.0, None)
        with closing(self):
            for center_hz, epoch_count in self._schedule_visits():
                if center_hz != tuned_hz:
                    segment = self._retune(center_hz, block_size)
                    tuned_hz = center_hz
                for result in self._read_samples(epoch_count * self._epoch_samples, block_size):
                    if result.lost_count or result.repeated_count:
                        start_s = self._source_time_s - len(result.samples) / self.sample_rate
                        segment = CaptureSegment(start_s, segment.center_hz)
                    yield SampleBlock(result.samples, segment)

    def close(self) -> None:
        """Close the tuner only once: a native driver that is closed twice can crash."""
        if not self._is_closed:
            self._is_closed = True
            self._tuner.close()

    @property
    def _source_time_s(self) -> float:
        return self._sample_index / self.sample_rate

    def _find_nearest_tuning(self, frequency_hz: float) -> float:
        return min(self.tunings_hz, key=lambda center_hz: abs(center_hz - frequency_hz))

    def _retune(self, center_hz: float, block_size: int) -> CaptureSegment:
        tuning = self._tuner.tune(center_hz)
        self._sample_index += tuning.discarded_count + tuning.lost_count
        settling_count = sum(len(result.samples) for result in self._read_samples(self._settle_samples, block_size))
        self.counts.update(
            retunes=1, samples_while_settling=tuning.discarded_count + settling_count, samples_lost=tuning.lost_count
        )
        return CaptureSegment(self._source_time_s, tuning.center_hz)

    def _read_samples(self, sample_count: int, block_size: int) -> Iterator[ReadResult]:
        remaining_count = sample_count
        while remaining_count > 0:
            result = self._tuner.read(min(remaining_count, block_size))
            remaining_count -= len(result.samples)
            self._sample_index += result.lost_count + result.repeated_count + len(result.samples)
            self.counts["samples_lost"] += result.lost_count
            if result.repeated_count:  # a driver defect and no sign of overload, so it does not degrade health
                self.counts["samples_repeated"] += result.repeated_count
            yield result

    def _schedule_visits(self) -> Iterator[tuple[float, int]]:
        """Yield a tuning and an epoch count. Each cycle has a new order, so that no repetition interval aliases."""
        epoch_s = self._epoch_samples / self.sample_rate
        while True:
            for step in self._shuffle_steps():
                epoch_count = max(1, round(step.dwell_s / epoch_s), math.ceil(step.min_dwell_s / epoch_s))
                yield step.center_hz, epoch_count
                credit_s = epoch_count * epoch_s * _MAX_EXTRA_TIME_FRACTION / (1 - _MAX_EXTRA_TIME_FRACTION)
                self._extra_time_credit_s = min(self._extra_time_credit_s + credit_s, _MIN_REVISIT_TIMEOUT_S)
                for center_hz in self._schedule_extra_epochs():
                    self._extra_time_credit_s -= epoch_s
                    yield center_hz, 1

    def _shuffle_steps(self) -> list[SweepStep]:
        """Return the steps in a random order in which those of a group are adjacent."""
        shuffled = self._rng.sample(self.steps, len(self.steps))
        group_order = list(dict.fromkeys(self._group_indices[step] for step in shuffled))
        return sorted(shuffled, key=lambda step: group_order.index(self._group_indices[step]))

    def _schedule_extra_epochs(self) -> Iterator[float]:
        """Yield a tuning once for each extra epoch: to revisit the stalest link, or else for an extended dwell."""
        if self._extra_time_credit_s <= 0:
            return
        links = self._links
        self._revisit_ends_s = {key: end_s for key, end_s in self._revisit_ends_s.items() if key in links}
        due_keys = [key for key, last in links.items() if self._is_revisit_due(key, last)]
        if due_keys:
            stalest_key = min(due_keys, key=lambda key: links[key].time_s)
            yield from self._schedule_revisit(stalest_key, links[stalest_key])
        else:
            yield from self._schedule_extended_dwell()

    def _is_revisit_due(self, key: _LinkKey, last: _LastDetection) -> bool:
        is_held = self._source_time_s - last.time_s < SWEEP_HOLD_TIME_S
        last_checked_s = max(last.time_s, self._revisit_ends_s.get(key, 0))
        return is_held and self._source_time_s - last_checked_s > _STALE_LINK_S

    def _schedule_revisit(self, key: _LinkKey, last: _LastDetection) -> Iterator[float]:
        """Yield the link's tuning until the link is detected again, or until the timeout."""
        self.counts["returns_to_alerts"] += 1
        start_s = self._source_time_s
        deadline_s = start_s + max(_MIN_REVISIT_TIMEOUT_S, _REVISIT_TIMEOUT_FRACTION * (start_s - last.time_s))
        while self._source_time_s < deadline_s and self._links.get(key) == last:
            yield last.center_hz
        self._revisit_ends_s[key] = self._source_time_s

    def _schedule_extended_dwell(self) -> Iterator[float]:
        """Yield the tuning that last set `needs_dwell`, for `_EXTENDED_DWELL_S` or until any detection."""
        center_hz = self._dwell_request_hz
        self._dwell_request_hz = None
        if not center_hz:
            return
        start_s = self._source_time_s
        if start_s - self._extended_dwell_starts_s.get(center_hz, -math.inf) <= _EXTENDED_DWELL_INTERVAL_S:
            return
        self.counts["lingers"] += 1
        self._extended_dwell_starts_s[center_hz] = start_s
        links = self._links
        while self._source_time_s < start_s + _EXTENDED_DWELL_S and self._links is links:
            yield center_hz


def _apply_channel_requirement(
    steps: list[SweepStep], requirement: DwellRequirement, sample_rate: float
) -> list[SweepStep]:
    """Return `steps` with a longer dwell at the one that holds the requirement's band, or with a step at its centre."""
    low_hz, high_hz = requirement.band
    center_hz = (low_hz + high_hz) / 2
    max_offset_hz = (_USABLE_BANDWIDTH_FRACTION * sample_rate - (high_hz - low_hz)) / 2
    if max_offset_hz < 0:
        return steps
    nearest = min(steps, key=lambda step: abs(step.center_hz - center_hz))
    if abs(nearest.center_hz - center_hz) > max_offset_hz:
        return sorted([*steps, SweepStep(center_hz, requirement.min_dwell_s)], key=lambda step: step.center_hz)
    extended = replace(nearest, dwell_s=max(nearest.dwell_s, requirement.min_dwell_s))
    return [extended if step is nearest else step for step in steps]


def _list_required_dwells(requirements: Sequence[DwellRequirement], center_hz: float, width_hz: float) -> list[float]:
    """Return `min_dwell_s` of each requirement whose band overlaps or touches the `width_hz` around `center_hz`."""
    dwells_s = []
    for requirement in requirements:
        low_hz, high_hz = requirement.band
        if max(low_hz - center_hz, center_hz - high_hz) <= width_hz / 2:
            dwells_s.append(requirement.min_dwell_s)
    return dwells_s


def _group_steps(steps: Sequence[SweepStep], span_hz: float) -> dict[SweepStep, int]:
    """Return a group index for each of `steps`, which ascend, so that no group is wider than `span_hz`."""
    group_indices = {}
    group_index = 0
    group_start_hz = steps[0].center_hz
    for step in steps:
        if step.center_hz - group_start_hz > span_hz:
            group_index += 1
            group_start_hz = step.center_hz
        group_indices[step] = group_index
    return group_indices
