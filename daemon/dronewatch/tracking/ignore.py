"""Suppression of detections by `[[ignore]]` tables and by the rules of custom models."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from dronewatch.config.ignore import IgnoreRule, SuppressionRule
from dronewatch.messages import Alert, Ignored
from dronewatch.results import Detection, SourceContext
from dronewatch.tracking.track import is_unknown_link
from dronewatch.tracking.tracker import AlertTracker

Rule = IgnoreRule | SuppressionRule

_ACTIVE_DURATION_S = 30.0  # a rule is reported as active for this long after it last matched
_MAX_RECENT_DETECTIONS = 64
_MINUTES_PER_DAY = 24 * 60


class IgnoredAlert(NamedTuple):
    alert: Alert
    rule_name: str


class _RecentDetection(NamedTuple):
    detection: Detection
    expiry_s: float


@dataclass
class _RuleState:
    rule: Rule
    tracker: AlertTracker  # of the suppressed detections; its alerts go only to the history
    name: str = ""
    detection_count: int = 0
    last_label: str | None = None
    last_time: datetime | None = None
    active_until_s: float = -math.inf


class IgnoreList:
    """Applies the rules, and records the detections that they suppress. Times are node time."""

    def __init__(self, rules: Sequence[Rule], node_tracker: AlertTracker) -> None:
        self._node_tracker = node_tracker
        self._states: list[_RuleState] = []
        self._recent_detections: list[_RecentDetection] = []  # the latest of each ignored emitter
        self._pending_alerts: list[IgnoredAlert] = []
        self.set_rules(rules, 0.0)

    @property
    def has_rules(self) -> bool:
        return bool(self._states)

    def set_rules(self, rules: Sequence[Rule], now_s: float) -> None:
        """Replace the rules. An unchanged rule keeps its counts."""
        node_name = self._node_tracker.node_name
        unused_states = self._states
        self._states = []
        for number, rule in enumerate(rules, 1):
            state = next((state for state in unused_states if state.rule == rule), None)
            if state:
                unused_states.remove(state)
            else:
                state = _RuleState(rule, AlertTracker(node_name, boot_id=self._node_tracker.boot_id))
            state.name = rule.name or f"rule {number}"
            state.tracker.node_name = node_name
            self._states.append(state)
        for state in unused_states:
            self._record_alerts(state, state.tracker.end_all_alerts(now_s))
        if unused_states:
            self._recent_detections = []

    def suppress_detection(self, detection: Detection, context: SourceContext) -> str | None:
        """Record `detection` under the first rule that matches it, and return that rule's name, if there is one."""
        rule_index = find_matching_rule([state.rule for state in self._states], detection, datetime.now().astimezone())
        if rule_index is None:
            return None
        state = self._states[rule_index]
        state.detection_count += 1
        state.last_label = detection.label
        state.last_time = datetime.now(UTC)
        state.active_until_s = context.clock_offset_s + detection.offset_s + _ACTIVE_DURATION_S
        self._record_alerts(state, state.tracker.add_detection(detection, context).alerts)
        # An unknown link stays in fusion, so that a rule against that label does not also suppress `drone`. A frame
        # with an address is no emitter's signature: other devices send the same bursts.
        if not (detection.is_fused or is_unknown_link(detection) or (detection.frame and detection.frame.address)):
            others = [recent for recent in self._recent_detections if not _is_same_emitter(recent.detection, detection)]
            latest = _RecentDetection(detection, state.active_until_s)
            self._recent_detections = [*others[-_MAX_RECENT_DETECTIONS:], latest]
        return state.name

    def get_recent_detections(self, now_s: float) -> list[Detection]:
        """Return the latest detection of each emitter that is being ignored."""
        return [recent.detection for recent in self._recent_detections if now_s < recent.expiry_s]

    def collect_alerts(self, now_s: float, *, is_final: bool = False) -> list[IgnoredAlert]:
        """Return the alerts that the rules have suppressed since the last call. `is_final` ends the open ones."""
        for state in self._states:
            tracker = state.tracker
            self._record_alerts(state, tracker.end_all_alerts(now_s) if is_final else tracker.advance_time(now_s))
        alerts = self._pending_alerts
        self._pending_alerts = []
        return alerts

    def get_rule_counts(self, now_s: float) -> list[Ignored]:
        """Return what each rule has suppressed since it was added."""
        return [
            Ignored(
                rule=state.name,
                findings=state.detection_count,
                active=now_s < state.active_until_s,
                last_label=state.last_label,
                last_time=state.last_time,
            )
            for state in self._states
        ]

    def _record_alerts(self, state: _RuleState, alerts: list[Alert]) -> None:
        self._pending_alerts += [IgnoredAlert(alert, state.name) for alert in alerts]


def find_matching_rule(rules: Sequence[Rule], detection: Detection, local_time: datetime) -> int | None:
    """Return the index of the first rule whose conditions all hold for `detection` at `local_time`."""
    for index, rule in enumerate(rules):
        if rule.label not in (None, detection.label):
            continue
        if isinstance(rule, SuppressionRule):
            is_match = _matches_suppression_rule(rule, detection)
        else:
            is_match = _matches_ignore_rule(rule, detection, local_time)
        if is_match:
            return index
    return None


def _matches_ignore_rule(rule: IgnoreRule, detection: Detection, local_time: datetime) -> bool:
    if rule.frequencies and not (detection.signal and _is_in_range(detection.signal.center_hz, rule.frequencies)):
        return False
    if rule.hours is None:
        return True
    # Minutes are counted from the start of the range, so that it can extend past midnight.
    start_minute, end_minute = rule.hours
    elapsed_minutes = (60 * local_time.hour + local_time.minute - start_minute) % _MINUTES_PER_DAY
    return elapsed_minutes <= (end_minute - 1 - start_minute) % _MINUTES_PER_DAY


def _matches_suppression_rule(rule: SuppressionRule, detection: Detection) -> bool:
    signal = detection.signal
    if signal is None or not detection.spans or detection.mode_id != rule.mode:
        return False
    if rule.snrs_db and not _is_in_range(signal.snr_db or 0.0, rule.snrs_db):
        return False
    duration_s = statistics.median(span.duration_s for span in detection.spans)
    return _is_in_range(signal.center_hz, rule.centers_hz) and _is_in_range(duration_s, rule.durations_s)


def _is_in_range(value: float, bounds: tuple[float, float]) -> bool:
    low, high = bounds
    return low <= value <= high


def _is_same_emitter(first: Detection, second: Detection) -> bool:
    """Audio sources cannot be told apart, so all audio detections count as one emitter."""
    is_both_audio = "acoustic" in first.sensors and "acoustic" in second.sensors
    return is_both_audio or first.may_be_same_transmitter(second)
