"""The false-alarm rate of a weak burst, alone or together with an earlier one that agrees with it.

The rates hold where another transmitter supplies one of the two reference symbols, as OcuSync video with root 600 or
147 does, so that only the weaker symbol is evidence. On noise, which must match both, they are far lower.
"""

import math
from collections import deque
from typing import NamedTuple

from dronewatch.results import BurstSpan
from dronewatch.rf.detectors.droneid.reference_match import ERROR_HYPOTHESIS_COUNT, ReferenceMatch

# A video link sends up to 1000 reference symbols a second, and each predicts about 200 independent combinations of
# delay and carrier error for the other symbol. On noise, each exceeds a score s with a probability below exp(-s).
_HYPOTHESES_PER_S = 2e5
_SECONDS_PER_HOUR = 3600
# The symbols of a burst have equal power. Noise makes its scores differ by this ratio in under 2% of the bursts.
_MAX_SCORE_RATIO = 3

# Bursts agree if they are a whole number of intervals apart, on any channels, with the same carrier error.
_MIN_INTERVAL_S = 0.55
_MAX_INTERVAL_S = 0.7
_INTERVAL_COUNTS = (1, 2, 3, 4)
_ERROR_TOLERANCE_HZ = 8e3  # two steps of the estimate, which also covers Doppler shift and drift
_AGREEMENT_DURATION_S = sum(_INTERVAL_COUNTS) * (_MAX_INTERVAL_S - _MIN_INTERVAL_S)
_AGREEMENT_PROBABILITY = 5 / ERROR_HYPOTHESIS_COUNT  # that an unrelated estimate is within those two steps
_HISTORY_LENGTH = 32


class WeakBurst(NamedTuple):
    span: BurstSpan
    match: ReferenceMatch
    is_mirrored: bool
    snr: float  # linear


class Assessment(NamedTuple):
    false_alarms_per_hour: float
    earlier_burst: WeakBurst | None  # the one that agrees, if the rate depends on it


def compute_false_alarms_per_hour(match: ReferenceMatch) -> float:
    """Return the rate of matches that are as good as `match`, which is infinite if its symbols have unequal power."""
    if max(match.first_score, match.second_score) > _MAX_SCORE_RATIO * match.score:
        return math.inf
    return _SECONDS_PER_HOUR * _HYPOTHESES_PER_S * math.exp(-match.score)


class BurstHistory:
    """The latest weak bursts, from all tunings."""

    def __init__(self) -> None:
        self._bursts: deque[WeakBurst] = deque(maxlen=_HISTORY_LENGTH)

    def add_burst(self, burst: WeakBurst) -> Assessment:
        """Record `burst`, and return the lowest false-alarm rate that it has alone or with an earlier burst."""
        single_rate = compute_false_alarms_per_hour(burst.match)
        assessment = Assessment(single_rate, None)
        for earlier in self._bursts:
            if _are_consistent(earlier, burst):
                rate = max(single_rate, compute_false_alarms_per_hour(earlier.match))
                pair_rate = rate**2 * _AGREEMENT_DURATION_S / _SECONDS_PER_HOUR * _AGREEMENT_PROBABILITY
                if pair_rate < assessment.false_alarms_per_hour:
                    assessment = Assessment(pair_rate, earlier)
        self._bursts.append(burst)
        return assessment


def _are_consistent(earlier: WeakBurst, later: WeakBurst) -> bool:
    delay_s = later.span.start_s - earlier.span.start_s
    return (
        earlier.is_mirrored == later.is_mirrored
        and abs(earlier.match.error_hz - later.match.error_hz) <= _ERROR_TOLERANCE_HZ
        and any(_MIN_INTERVAL_S <= delay_s / count <= _MAX_INTERVAL_S for count in _INTERVAL_COUNTS)
    )
