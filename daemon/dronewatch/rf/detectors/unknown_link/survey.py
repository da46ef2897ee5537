"""The periodic analysis of a source's bursts. It needs no samples, so it also runs on simulated burst lists."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dronewatch.dsp.arrays import Records
from dronewatch.dsp.stft import StftGeometry
from dronewatch.results import HOPPING_TOLERANCE_HZ, Detection, create_radio_signal
from dronewatch.rf.detectors.base import EpochReview
from dronewatch.rf.detectors.links.definition import LinkDefinition
from dronewatch.rf.detectors.unknown_link.grouping import WIDE_HISTORY_S, BurstWindow
from dronewatch.rf.detectors.unknown_link.groups import LABEL, Assessment, BurstGroup
from dronewatch.rf.detectors.unknown_link.hoppers import MIN_CHANNEL_COUNT, assess_timing
from dronewatch.rf.detectors.unknown_link.interval_search import is_on_grid
from dronewatch.rf.detectors.unknown_link.reported_links import ReportedLinks, matches_definition
from dronewatch.rf.detectors.unknown_link.wide_signals import WideSignals
from dronewatch.units import format_hz, format_seconds

ANALYSIS_INTERVAL_S = 0.33
HOPPER_MODE_ID = "hopping"
WIDE_MODE_ID = "wide"
_CONFIDENCE = 0.8
_RENEWAL_INTERVAL_S = 0.9
# A hopper alerts once it has a burst this long after it first qualified, which lets other detectors report it first.
_CONFIRMATION_S = 0.25
# The same, if a link definition has its interval, size and family. A weak link can take this long to be reported.
_LISTED_CONFIRMATION_S = 15.0
_HOPPER_TIMEOUT_S = 30.0
_MAX_HOPPER_COUNT = 32
# A burst that is classified as noise is the receiver's own passband if it is longer than this, unless it hops, or if
# it is below this SNR.
_MIN_NOISE_FLOOR_DURATION_S = 0.02
_MAX_NOISE_FLOOR_SNR = 0.25
_MIN_UNCLASSIFIED_BURST_COUNT = 3


@dataclass(eq=False)
class _Hopper:
    """A time grid in one band, which a link's packets and its replies share."""

    center_hz: float
    interval_s: float
    qualified_s: float
    last_s: float
    is_listed: bool = False


class EmitterSurvey:
    """Collects bursts and the other detectors' detections. `analyse_bursts` measures and assesses the new bursts."""

    def __init__(
        self, geometry: StftGeometry, links: Sequence[LinkDefinition], family_names: Sequence[str], counts: Counter[str]
    ) -> None:
        self.wide_signals = WideSignals()
        self.reported_links = ReportedLinks()
        self._geometry = geometry
        self._row_duration_s = geometry.row_samples / geometry.sample_rate
        self._links = links
        self._family_names = family_names
        self._counts = counts
        self._window = BurstWindow(family_names)
        self._hoppers: list[_Hopper] = []
        self._detection_times_s: dict[tuple[bool, int], float] = {}  # by width class and band

    def add_bursts(self, bursts: Records) -> None:
        if len(bursts) and (discarded_count := self._window.add_bursts(bursts)):
            self._counts["bursts_in_no_emitter"] += discarded_count

    def analyse_bursts(self, now_s: float, *, center_hz: float, segment_start_s: float) -> EpochReview:
        """Return a measurement of each group with a new burst, and the detections that are due.

        The receiver has been tuned to `center_hz` since `segment_start_s`.
        """
        since_s = max(segment_start_s, now_s - WIDE_HISTORY_S)
        rows, members, ungrouped_count = self._window.group_new_bursts(
            now_s=now_s,
            busy_since_s=since_s,
            center_hz=center_hz,
            row_duration_s=self._row_duration_s,
            bin_hz=self._geometry.bin_hz,
        )
        if ungrouped_count:
            self._counts["bursts_in_no_emitter"] += ungrouped_count
        self.reported_links.remove_expired_reports(now_s)
        self.wide_signals.remove_expired_tracks(now_s)
        observed_s = max(now_s - since_s, self._row_duration_s)
        assessments = [
            self._assess_group(BurstGroup.from_row(row, group_members, self._family_names, observed_s), now_s)
            for row, group_members in zip(rows.tolist(), members, strict=True)
        ]
        # Every hopper is updated before any is confirmed, because a listed link's replies wait as long as it does.
        hoppers = [self._update_hopper(assessment, now_s) for assessment in assessments]
        assessments = [_confirm_candidate(*pair) for pair in zip(assessments, hoppers, strict=True)]
        alerting = [assessment for assessment in assessments if assessment.label == LABEL]
        emitters = [assessment.to_measurement() for assessment in assessments if _is_emitter(assessment)]
        return EpochReview(self._create_due_detections(alerting, now_s), emitters)

    def _assess_group(self, group: BurstGroup, now_s: float) -> Assessment:
        assessment = assess_timing(group, self._family_names, self._geometry)
        if group.is_wide:
            assessment = self.wide_signals.assess_group(group, assessment.interval_s, now_s)
        if label := self.reported_links.find_label(assessment):
            return assessment._replace(label=label, reason=f"detected as {label}", is_candidate=False)
        return assessment

    def _update_hopper(self, assessment: Assessment, now_s: float) -> _Hopper | None:
        group = assessment.group
        if not assessment.is_candidate or group.is_wide or assessment.interval_s is None:
            return None
        self._hoppers = [
            hopper for hopper in self._hoppers[-_MAX_HOPPER_COUNT:] if now_s - hopper.last_s < _HOPPER_TIMEOUT_S
        ]
        for hopper in self._hoppers:
            is_in_band = abs(hopper.center_hz - group.center_hz) < HOPPING_TOLERANCE_HZ
            if is_in_band and is_on_grid(group.members, hopper.interval_s):
                break
        else:
            hopper = _Hopper(group.center_hz, assessment.interval_s, qualified_s=group.end_s, last_s=now_s)
            self._hoppers.append(hopper)
        hopper.last_s = now_s
        hopper.is_listed |= matches_definition(group, assessment.interval_s, self._links)
        return hopper

    def _create_due_detections(self, assessments: Sequence[Assessment], now_s: float) -> list[Detection]:
        """Return a detection for each of `assessments`, unless its kind was reported in its band a moment ago."""
        keys = [(item.group.is_wide, round(item.group.center_hz / HOPPING_TOLERANCE_HZ)) for item in assessments]
        due_keys = {key for key in keys if now_s - self._detection_times_s.get(key, -math.inf) >= _RENEWAL_INTERVAL_S}
        self._detection_times_s |= dict.fromkeys(due_keys, now_s)
        return [_create_detection(item, now_s) for item, key in zip(assessments, keys, strict=True) if key in due_keys]


def _confirm_candidate(assessment: Assessment, hopper: _Hopper | None) -> Assessment:
    if not assessment.is_candidate:
        return assessment
    if hopper:
        confirmation_s = _LISTED_CONFIRMATION_S if hopper.is_listed else _CONFIRMATION_S
        if assessment.group.end_s - hopper.qualified_s < confirmation_s:
            return assessment._replace(reason="like a listed link" if hopper.is_listed else "too few hops so far")
    return assessment._replace(label=LABEL)


def _is_emitter(assessment: Assessment) -> bool:
    """Return whether a group is more than the noise floor or a stray fragment of another signal."""
    group = assessment.group
    if assessment.label:
        return True
    is_hopping = assessment.interval_s is not None and group.channel_count >= MIN_CHANNEL_COUNT
    is_continuous = group.duration_s > _MIN_NOISE_FLOOR_DURATION_S and not is_hopping
    if group.family == "noise" and (is_continuous or group.snr < _MAX_NOISE_FLOOR_SNR):
        return False
    return group.family not in ("noise", "unknown") or len(group.members) >= _MIN_UNCLASSIFIED_BURST_COUNT


def _create_detection(assessment: Assessment, now_s: float) -> Detection:
    group = assessment.group
    return Detection(
        label=LABEL,
        kind="aircraft" if group.is_wide else "controller",
        sensors=("rf",),
        confidence=_CONFIDENCE,
        reason=_format_reason(assessment),
        offset_s=now_s,
        signal=create_radio_signal(group.center_hz, group.width_hz, group.snr),
        spans=group.list_spans(),
        emitter=assessment.to_measurement(),
        mode_id=WIDE_MODE_ID if group.is_wide else HOPPER_MODE_ID,
        association_tolerance_hz=HOPPING_TOLERANCE_HZ,
    )


def _format_reason(assessment: Assessment) -> str:
    group = assessment.group
    width = format_hz(group.width_hz, digits=2)
    if group.is_wide:
        return f"{assessment.reason}, {width} wide, fills {group.duty_cycle:.0%} of the time; not Wi-Fi or cellular"
    return (
        f"{len(group.members)} bursts of {format_seconds(group.duration_s)}, {width} wide, on a "
        f"{format_seconds(assessment.interval_s or 0)} grid over {group.channel_count} channels; no listed link"
    )
