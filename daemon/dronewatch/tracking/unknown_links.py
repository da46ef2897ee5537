"""Recognition of the `unknown_link` detections whose emitter is already alerting under a label."""

from typing import NamedTuple

from dronewatch.results import BurstSpan, Detection, EmitterMeasurement
from dronewatch.tracking.observation import Observation

# Two measurements of one emitter's bursts differ by about a quarter, because the extent of a burst depends on its SNR.
_MAX_SIZE_RATIO = 1.5
# A link's bursts can be of several types, such as control and telemetry, of which an emitter is one.
_MIN_MATCHING_SPAN_FRACTION = 0.3
_MAX_DUPLICATE_COUNT = 64


class _Duplicate(NamedTuple):
    emitter: EmitterMeasurement
    labelled: Observation  # the latest that accounted for `emitter`


class DuplicateLinks:
    """Remembers the emitters of unknown links for the hold time of the labelled detection that last accounted for each.

    Not every detection of a labelled link fits the emitter, so without this the unknown link's alert would reopen.
    """

    def __init__(self) -> None:
        self._duplicates: list[_Duplicate] = []

    def add_duplicate(self, emitter: EmitterMeasurement, labelled: Observation) -> None:
        others = [other for other in self._duplicates if not is_similar_emitter(other.emitter, emitter)]
        self._duplicates = [*others, _Duplicate(emitter, labelled)][-_MAX_DUPLICATE_COUNT:]

    def add_if_duplicate(self, unknown: Observation, labelled: Observation) -> None:
        """Remember the emitter of `unknown` if `labelled` accounts for it."""
        emitter = unknown.detection.emitter
        if emitter and accounts_for_emitter(labelled.detection, emitter):
            self.add_duplicate(emitter, labelled)

    def renew_duplicates(self, labelled: Observation) -> None:
        """Renew the links that `labelled` accounts for, and remove the expired ones."""
        self._duplicates = [
            duplicate._replace(labelled=labelled)
            if accounts_for_emitter(labelled.detection, duplicate.emitter)
            else duplicate
            for duplicate in self._duplicates
            if not duplicate.labelled.has_expired(labelled.time_s)
        ]

    def is_duplicate(self, unknown: Observation) -> bool:
        emitter = unknown.detection.emitter
        return emitter is not None and any(
            is_similar_emitter(duplicate.emitter, emitter) and not duplicate.labelled.has_expired(unknown.time_s)
            for duplicate in self._duplicates
        )


def is_within_ratio(first: float, second: float, max_ratio: float) -> bool:
    """Return whether the larger of two non-negative values is at most `max_ratio` times the smaller."""
    return max(first, second) <= max_ratio * min(first, second)


def accounts_for_emitter(detection: Detection, emitter: EmitterMeasurement) -> bool:
    """Return whether `detection` has the frequency and width of `emitter`, and its duration if it has spans."""
    if detection.signal is None:
        return False
    if not detection.spans:
        return _fits_spectrum(detection.signal.center_hz, detection.signal.bandwidth_hz, emitter)
    matching_count = sum(_fits_burst(span, emitter) for span in detection.spans)
    return matching_count >= _MIN_MATCHING_SPAN_FRACTION * len(detection.spans)


def is_similar_emitter(first: EmitterMeasurement, second: EmitterMeasurement) -> bool:
    """Return whether `second` has the frequency, width and duration of `first`."""
    center_hz = (second.low_hz + second.high_hz) / 2
    return _fits_burst(BurstSpan(second.start_s, second.duration_s, center_hz, second.width_hz), first)


def _fits_burst(span: BurstSpan, emitter: EmitterMeasurement) -> bool:
    has_duration = is_within_ratio(span.duration_s, emitter.duration_s, _MAX_SIZE_RATIO)
    return has_duration and _fits_spectrum(span.center_hz, span.width_hz, emitter)


def _fits_spectrum(center_hz: float, width_hz: float, emitter: EmitterMeasurement) -> bool:
    # A hopper's measured range may be one sweep step of a wider range.
    margin_hz = max(emitter.width_hz / 2, emitter.high_hz - emitter.low_hz)
    is_in_range = emitter.low_hz - margin_hz <= center_hz <= emitter.high_hz + margin_hz
    return is_in_range and is_within_ratio(width_hz, emitter.width_hz, _MAX_SIZE_RATIO)
