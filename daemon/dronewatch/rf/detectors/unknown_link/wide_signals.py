"""Decide whether a group of wide bursts is a sustained digital signal that is neither Wi-Fi nor cellular.

The family is no evidence here: a receiver's passband, or a step in its gain, is segmented as a wide signal, and the
classifier has never seen the links in question. A signal must show a cyclic prefix, at the same lag in several checks.
"""

from collections import deque
from dataclasses import dataclass, field

from dronewatch.config.fields import BANDS
from dronewatch.rf.detectors.unknown_link.cyclic_prefix import PrefixCheck
from dronewatch.rf.detectors.unknown_link.groups import WIFI_REASON, Assessment, BurstGroup
from dronewatch.units import format_hz

# The bands of digital video links. Elsewhere, wide OFDM is licensed: broadcasting, cellular and fixed links.
VIDEO_BANDS = tuple(BANDS[name] for name in ("915MHz", "2.4GHz", "5.2GHz", "5.8GHz"))
# Below the 18% of the sparsest measured video link.
_MIN_DUTY_CYCLE = 0.15
# Long enough for the other detectors to report a video link first.
_MIN_AGE_S = 1.0
_TRACK_TIMEOUT_S = 5.0  # longer than a sweep's cycle
_MAX_TRACK_COUNT = 16
# A group continues a track whose centre and width are both within this fraction of the track's width.
_TRACK_TOLERANCE = 0.3
_CHECK_HISTORY_LENGTH = 6
_MIN_AGREEING_CHECKS = 3
_SYMBOL_TOLERANCE_S = 0.3e-6
# The time between checks: while too few agree on an unlisted symbol length; otherwise; and while all find Wi-Fi.
_FAST_CHECK_INTERVAL_S = 0.15
_SLOW_CHECK_INTERVAL_S = 1.0
_WIFI_CHECK_INTERVAL_S = 4.0
_INITIAL_CHECK_COUNT = 2
_REASONS = {"wifi": WIFI_REASON, "cellular": "LTE or 5G symbols", "not_ofdm": "wide, but not OFDM"}


@dataclass(eq=False)
class WideTrack:
    """A band that wide bursts have occupied since `first_s`."""

    center_hz: float
    width_hz: float
    first_s: float
    last_s: float
    next_check_s: float = 0.0
    checks: deque[PrefixCheck] = field(default_factory=lambda: deque(maxlen=_CHECK_HISTORY_LENGTH))

    @property
    def tolerance_hz(self) -> float:
        return _TRACK_TOLERANCE * self.width_hz

    def add_check(self, check: PrefixCheck, now_s: float) -> None:
        self.checks.append(check)
        is_undecided = check.waveform == "other_ofdm" and self.find_symbol_s() is None
        if is_undecided or len(self.checks) < _INITIAL_CHECK_COUNT:
            self.next_check_s = now_s + _FAST_CHECK_INTERVAL_S
        elif all(earlier.waveform == "wifi" for earlier in self.checks):
            self.next_check_s = now_s + _WIFI_CHECK_INTERVAL_S
        else:
            self.next_check_s = now_s + _SLOW_CHECK_INTERVAL_S

    def find_symbol_s(self) -> float | None:
        """Return the unlisted symbol length on which the recent checks agree, unless several found cellular's."""
        if sum(check.waveform == "cellular" for check in self.checks) > 1:
            return None
        lengths_s = [check.symbol_s for check in self.checks if check.waveform == "other_ofdm"]
        for length_s in lengths_s:
            if sum(abs(other_s - length_s) < _SYMBOL_TOLERANCE_S for other_s in lengths_s) >= _MIN_AGREEING_CHECKS:
                return length_s
        return None


class WideSignals:
    """The sustained wide signals of one source. The detector adds checks to the tracks that are due for one."""

    def __init__(self) -> None:
        self.tracks: list[WideTrack] = []

    def assess_group(self, group: BurstGroup, interval_s: float | None, now_s: float) -> Assessment:
        """Update the track of `group`, and return whether it is a candidate for an alert."""
        track = None
        if group.duty_cycle < _MIN_DUTY_CYCLE:
            reason = "wide, but not sustained"
        elif not any(low_hz <= group.center_hz <= high_hz for low_hz, high_hz in VIDEO_BANDS):
            reason = "wide, outside the drone bands"
        else:
            reason = "too few bursts so far"
            track = self._update_track(group, now_s)
        if track and (symbol_s := track.find_symbol_s()):
            reason = f"OFDM with subcarriers {format_hz(1 / symbol_s, digits=3)} apart"
            return Assessment(group, reason, interval_s, is_candidate=now_s - track.first_s >= _MIN_AGE_S)
        if track and track.checks and track.checks[-1].waveform in ("wifi", "cellular"):
            return Assessment(group, _REASONS[track.checks[-1].waveform], interval_s)
        if track and track.checks:
            reason = _REASONS.get(track.checks[-1].waveform, reason)
        return Assessment(group, WIFI_REASON if group.is_wifi else reason, interval_s)

    def remove_expired_tracks(self, now_s: float) -> None:
        self.tracks = [track for track in self.tracks[-_MAX_TRACK_COUNT:] if now_s - track.last_s < _TRACK_TIMEOUT_S]

    def _update_track(self, group: BurstGroup, now_s: float) -> WideTrack:
        for track in self.tracks:
            if max(abs(track.center_hz - group.center_hz), abs(track.width_hz - group.width_hz)) < track.tolerance_hz:
                track.last_s = now_s
                return track
        self.tracks.append(WideTrack(group.center_hz, group.width_hz, first_s=now_s, last_s=now_s))
        return self.tracks[-1]
