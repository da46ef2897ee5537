"""The test that pairs a weak detector's link candidates with faint rotor sound."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dronewatch.results import MAX_CANDIDATE_FALSE_ALARMS_PER_HOUR, Detection, LinkCandidate

CANDIDATE_LIFETIME_S = 4.0  # the span over which audio windows are integrated
_EXPOSURE_WINDOW_S = 3600.0
_MAX_BUFFERED_CANDIDATES = 256


class CandidateSelector:
    """Selects the candidate that is significant, given how long rotor-like sound has lasted in the past hour.

    The exposure e is the time in that hour whose candidates have been tested against such sound. A candidate passes
    if noise gives one as strong less than R (T / e)^2 times an hour, where R is MAX_CANDIDATE_FALSE_ALARMS_PER_HOUR
    and T is CANDIDATE_LIFETIME_S, the least exposure. The integral of that limit over e is below 2 R T / 3600. So
    noise adds under 0.023 false alerts an hour for each detector of each receiver, whatever the microphone receives.
    """

    def __init__(self) -> None:
        self._candidates: deque[tuple[float, LinkCandidate]] = deque(maxlen=_MAX_BUFFERED_CANDIDATES)
        self._exposures: deque[tuple[float, float]] = deque()  # the end time and the duration of each
        self._exposure_s = 0.0

    def add_candidates(self, candidates: Iterable[LinkCandidate], time_s: float) -> None:
        """Store the candidates that a receiver reported at node time `time_s`."""
        self._candidates.extend((time_s, candidate) for candidate in candidates)

    def select_candidate(self, end_s: float, ignored: Sequence[Detection]) -> Detection | None:
        """Return the strongest significant candidate, if any. The sound up to `end_s` must be rotor-like."""
        self._add_exposure(end_s)
        exposure_ratio = CANDIDATE_LIFETIME_S / max(self._exposure_s, CANDIDATE_LIFETIME_S)
        significant = [
            candidate
            for time_s, candidate in self._candidates
            if end_s - CANDIDATE_LIFETIME_S < time_s <= end_s
            and candidate.false_alarms_per_hour <= MAX_CANDIDATE_FALSE_ALARMS_PER_HOUR * exposure_ratio**2
            and not _is_ignored(candidate.detection, ignored)
        ]
        strongest = min(significant, key=lambda candidate: candidate.false_alarms_per_hour, default=None)
        return strongest.detection if strongest else None

    def _add_exposure(self, end_s: float) -> None:
        previous_end_s = self._exposures[-1][0] if self._exposures else -math.inf
        if end_s > previous_end_s:
            duration_s = min(end_s - previous_end_s, CANDIDATE_LIFETIME_S)
            self._exposures.append((end_s, duration_s))
            self._exposure_s += duration_s
        while self._exposures[0][0] < end_s - _EXPOSURE_WINDOW_S:
            self._exposure_s -= self._exposures.popleft()[1]


def _is_ignored(detection: Detection, ignored: Sequence[Detection]) -> bool:
    """A candidate's mode is uncertain, so it is compared by label and frequency alone."""
    return any(replace(detection, mode_id="").may_be_same_transmitter(other) for other in ignored)
