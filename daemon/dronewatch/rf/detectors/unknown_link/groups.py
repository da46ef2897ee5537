"""A group of similar bursts with its measured figures, and the result of assessing one."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from dronewatch.dsp.arrays import Array, Records
from dronewatch.results import BurstSpan, EmitterMeasurement
from dronewatch.rf.detectors.unknown_link.grouping import MIN_WIDE_HZ, is_wifi_family

LABEL = "unknown_link"
WIFI_REASON = "Wi-Fi"


class BurstGroup(NamedTuple):
    """The fields of GROUP_DTYPE, with the family as a name and the bursts instead of their count."""

    start_s: float
    end_s: float
    low_hz: float
    high_hz: float
    width_hz: float
    duration_s: float
    snr: float
    duty_cycle: float
    separation_hz: float  # the smallest distance between two of its channels
    channel_count: int
    family: str
    members: Records  # STORED_BURST_DTYPE, in order of start time

    @classmethod
    def from_row(cls, row: Sequence[float], members: Records, family_names: Sequence[str], observed_s: float) -> Self:
        """Return the group of a row of GROUP_DTYPE, whose `busy_s` was measured over `observed_s`."""
        *figures, busy_s, separation_hz, channel_count, family_index, member_count = row
        duty_cycle = min(1.0, busy_s / observed_s)
        family = family_names[int(family_index)]
        return cls._make((*figures, duty_cycle, separation_hz, channel_count, family, members[: int(member_count)]))

    @property
    def center_hz(self) -> float:
        return (self.low_hz + self.high_hz) / 2

    @property
    def span_hz(self) -> float:
        """The distance between its lowest and its highest centre."""
        return self.high_hz - self.low_hz

    @property
    def is_wide(self) -> bool:
        return self.width_hz >= MIN_WIDE_HZ

    @property
    def is_wifi(self) -> bool:
        return is_wifi_family(self.family)

    def select_exact_centers_hz(self) -> Array:
        """Return the centres of the bursts that the passband's edge does not cut, or all if it cuts every burst."""
        centers_hz: Array = self.members["center_hz"]
        is_whole = ~self.members["is_truncated"]
        return centers_hz[is_whole] if is_whole.any() else centers_hz

    def list_spans(self) -> tuple[BurstSpan, ...]:
        return tuple(map(BurstSpan._make, self.members[list(BurstSpan._fields)].tolist()))


class Assessment(NamedTuple):
    """Why a group does or does not alert."""

    group: BurstGroup  # without the bursts that are off its grid, if it has one
    reason: str
    interval_s: float | None = None
    label: str | None = None
    is_candidate: bool = False  # it alerts if it persists and no other detector reports it

    def to_measurement(self) -> EmitterMeasurement:
        group = self.group
        return EmitterMeasurement(
            start_s=group.start_s,
            end_s=group.end_s,
            low_hz=group.low_hz,
            high_hz=group.high_hz,
            width_hz=group.width_hz,
            duration_s=group.duration_s,
            interval_s=self.interval_s,
            channel_count=group.channel_count,
            duty_cycle=group.duty_cycle,
            snr_db=10 * math.log10(group.snr),
            family=group.family,
            label=self.label,
            reason=self.reason,
        )
