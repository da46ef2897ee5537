"""Conversion of a capture file's timestamps to a source time that starts at 0 and never decreases."""

from collections import Counter

_NS_PER_S = 10**9
# Frames are stored slightly out of order. A larger backward step on one interface means that its clock was set, or that
# another capture was appended.
_MAX_REORDERING_NS = _NS_PER_S
# A recorder writes its interfaces in turn, seconds apart. An interface that lags by more has a clock of its own.
_MAX_INTERFACE_LAG_NS = 60 * _NS_PER_S
# A longer gap is a clock that was set, or another day's capture. It is shortened, to a time that ends every alert.
_MAX_GAP_NS = 86_400 * _NS_PER_S
_SHORTENED_GAP_NS = 60 * _NS_PER_S


class Timeline:
    """The source time of one pass over a file. It counts `timestamp_jumps`."""

    def __init__(self, start_s: float, counts: Counter[str]) -> None:
        self.now_ns = round(start_s * _NS_PER_S)
        self.counts = counts
        self.origin_ns: int | None = None  # the timestamp of source time 0, on the clock that was last seen to step


class InterfaceClock:
    """Maps one interface's timestamps to a timeline. A frame that is out of order gets the current time."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._origin_ns: int | None = None
        self._previous_ns = 0

    def advance_time(self, timestamp_ns: int | None) -> float:
        """Return the source time of the interface's next frame, in seconds."""
        timeline = self._timeline
        if timestamp_ns is not None:
            if self._origin_ns is None:
                if timeline.origin_ns is None:
                    timeline.origin_ns = timestamp_ns - timeline.now_ns
                self._origin_ns = timeline.origin_ns
                self._previous_ns = timestamp_ns
            step_ns = timestamp_ns - self._origin_ns - timeline.now_ns
            if step_ns > _MAX_GAP_NS:
                self._move_origin(timestamp_ns, _SHORTENED_GAP_NS)
            elif step_ns >= 0:
                timeline.now_ns += step_ns
            elif step_ns < -_MAX_INTERFACE_LAG_NS or timestamp_ns < self._previous_ns - _MAX_REORDERING_NS:
                self._move_origin(timestamp_ns, 0)
            self._previous_ns = timestamp_ns
        return timeline.now_ns / _NS_PER_S

    def _move_origin(self, timestamp_ns: int, gap_ns: int) -> None:
        timeline = self._timeline
        shared_origin_ns = timeline.origin_ns
        if shared_origin_ns is not None and shared_origin_ns != self._origin_ns:
            step_ns = timestamp_ns - shared_origin_ns - timeline.now_ns
            if abs(step_ns) <= _MAX_INTERFACE_LAG_NS:  # another interface on the same clock has made this step
                self._origin_ns = shared_origin_ns
                timeline.now_ns += max(step_ns, 0)
                return
        timeline.counts["timestamp_jumps"] += 1
        timeline.now_ns += gap_ns
        self._origin_ns = timeline.origin_ns = timestamp_ns - timeline.now_ns
