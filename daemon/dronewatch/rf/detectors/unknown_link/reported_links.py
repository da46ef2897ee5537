"""The links that other detectors have reported, and the groups of bursts that those links account for."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from dronewatch.dsp.arrays import Records, jit_kernel
from dronewatch.results import HOPPING_TOLERANCE_HZ, BurstSpan, Detection
from dronewatch.rf.detectors.links.definition import LinkDefinition
from dronewatch.rf.detectors.unknown_link.grouping import MIN_WIDE_HZ, STORED_BURST_DTYPE
from dronewatch.rf.detectors.unknown_link.groups import WIFI_REASON, Assessment, BurstGroup
from dronewatch.rf.detectors.unknown_link.interval_search import fit_interval, is_on_grid

# A sweep's hold time: a link that is still present is reported again within it.
_REPORT_LIFETIME_S = 30.0
_MAX_REPORT_COUNT = 32
# A report accounts for a group if it contains this fraction of the group's bursts from the same period.
_MIN_SHARED_FRACTION = 0.4
# Two measurements of one transmitter's bursts differ by less than these factors.
_MAX_WIDTH_RATIO = 1.5
_MAX_DURATION_RATIO = 1.25
_MIN_GRID_BURST_COUNT = 4
_MIN_INTERVAL_LOG_ODDS = 5.0
_TIMING_ERROR_S = 40e-6
_MIN_FRAGMENT_FRACTION = 0.5  # of its duration, to which a weak burst may be shortened
_MAX_PREAMBLE_S = 0.1e-3  # a preamble that is segmented separately is this close to its burst
_MIN_VIDEO_WIDTH_HZ = MIN_WIDE_HZ / 2  # analog video of a uniform picture measures this narrow
_MIN_VIDEO_DURATION_S = 5e-3


class _Report:
    """One detection. Its figures are computed only if a group is compared with it."""

    def __init__(self, detection: Detection) -> None:
        self.detection = detection

    @cached_property
    def bursts(self) -> Records:
        bursts = np.zeros(len(self.detection.spans), STORED_BURST_DTYPE)
        for name, values in zip(BurstSpan._fields, zip(*sorted(self.detection.spans), strict=True), strict=True):
            bursts[name] = values
        return bursts

    @cached_property
    def median_span(self) -> BurstSpan:
        return BurstSpan._make(np.sort(self.detection.spans, axis=0)[len(self.detection.spans) // 2].tolist())

    @cached_property
    def interval_s(self) -> float | None:
        span = self.median_span
        fit = fit_interval(self.bursts, duration_s=span.duration_s, separation_hz=0.0, timing_error_s=_TIMING_ERROR_S)
        return fit.interval_s if fit.log_odds > _MIN_INTERVAL_LOG_ODDS else None

    def accounts_for(self, assessment: Assessment) -> bool:
        group = assessment.group
        span = self.median_span
        if abs(group.center_hz - span.center_hz) > HOPPING_TOLERANCE_HZ:
            return False
        if compute_shared_fraction(group.members, self.bursts) >= _MIN_SHARED_FRACTION:
            return True
        # A single wide packet, such as DroneID's, does not account for the other signals on its channel.
        is_video = (span.width_hz >= MIN_WIDE_HZ and len(self.bursts) > 1) or (
            span.width_hz >= _MIN_VIDEO_WIDTH_HZ and span.duration_s >= _MIN_VIDEO_DURATION_S
        )
        if group.is_wide:
            is_on_channel = abs(group.center_hz - span.center_hz) < max(group.width_hz, span.width_hz) / 2
            return is_video and is_on_channel and assessment.reason != WIFI_REASON
        if not (assessment.is_candidate and assessment.interval_s):
            return False
        if is_video and max(group.high_hz - span.center_hz, span.center_hz - group.low_hz) < span.width_hz:
            return True
        return self._has_dimensions(group) or self._shares_grid(group, assessment.interval_s)

    def _has_dimensions(self, group: BurstGroup) -> bool:
        span = self.median_span
        has_width = 1 / _MAX_WIDTH_RATIO < group.width_hz / span.width_hz < _MAX_WIDTH_RATIO
        return has_width and group.duration_s / _MAX_DURATION_RATIO < span.duration_s < (
            group.duration_s * _MAX_DURATION_RATIO
        )

    def _shares_grid(self, group: BurstGroup, interval_s: float) -> bool:
        if len(self.bursts) >= _MIN_GRID_BURST_COUNT and is_on_grid(self.bursts, interval_s):
            return True
        return self.interval_s is not None and is_on_grid(group.members, self.interval_s)


class ReportedLinks:
    """The latest detection of each link that another detector has reported."""

    def __init__(self) -> None:
        self._reports: dict[object, _Report] = {}

    def add_detections(self, detections: Iterable[Detection]) -> None:
        for detection in detections:
            if detection.spans:
                channel = round(detection.spans[0].center_hz / MIN_WIDE_HZ)
                is_wide = detection.spans[0].width_hz >= _MIN_VIDEO_WIDTH_HZ
                key = (detection.label, detection.association_key, channel if is_wide else None)
                self._reports.pop(key, None)
                self._reports[key] = _Report(detection)
                if len(self._reports) > _MAX_REPORT_COUNT:
                    del self._reports[next(iter(self._reports))]

    def remove_expired_reports(self, now_s: float) -> None:
        self._reports = {
            key: report
            for key, report in self._reports.items()
            if now_s - report.detection.offset_s < _REPORT_LIFETIME_S
        }

    def find_label(self, assessment: Assessment) -> str | None:
        """Return the label of the newest report that accounts for an assessed group, if any."""
        for report in reversed(self._reports.values()):
            if report.accounts_for(assessment):
                return report.detection.label
        return None


def matches_definition(group: BurstGroup, interval_s: float, links: Sequence[LinkDefinition]) -> bool:
    """Return whether a listed mode has this interval, size and family, so that its detector may still report it."""
    return any(
        mode.interval_ms
        and mode.interval_ms[0] <= 1e3 * interval_s <= mode.interval_ms[1]
        and mode.bandwidth[0] <= group.width_hz <= mode.bandwidth[1]
        and _MIN_FRAGMENT_FRACTION * mode.duration_ms[0] <= 1e3 * group.duration_s <= mode.duration_ms[1]
        and (group.family in mode.family or group.family in ("noise", "unknown"))
        for link in links
        for mode in link.mode
    )


@jit_kernel
def compute_shared_fraction(members: Records, reported: Records) -> float:
    """Return the fraction of the `members` in the period of `reported` that lie in one of those and have its width.

    Both are in order of start time.
    """
    shared_count = member_count = first = 0
    for member in members:
        middle_s = member["start_s"] + member["duration_s"] / 2
        while first < len(reported) and reported[first]["start_s"] + reported[first]["duration_s"] < middle_s:
            first += 1
        if first == len(reported) or middle_s < reported[0]["start_s"]:
            continue
        other = reported[first]
        is_on_channel = abs(member["center_hz"] - other["center_hz"]) < other["width_hz"] / 2
        has_width = other["width_hz"] / 2 < member["width_hz"] < 2 * other["width_hz"]
        shared_count += other["start_s"] - _MAX_PREAMBLE_S <= middle_s and is_on_channel and has_width
        member_count += 1
    return shared_count / max(member_count, 1)
