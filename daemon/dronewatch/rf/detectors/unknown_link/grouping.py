"""The recent bursts of a source, and their division into groups of similar bursts.

A narrow transmitter may hop but keeps its packet length, so narrow bursts are grouped by width and duration. A wide one
keeps its channel but not its packet length, so wide bursts are grouped by width and frequency.
"""

from collections.abc import Sequence

import numpy as np

from dronewatch.dsp.arrays import Array, Float32, Records, jit_kernel
from dronewatch.results import BURST_MEASUREMENT_DTYPE, HOPPING_TOLERANCE_HZ
from dronewatch.rf.detectors.unknown_link.isolation import mark_adjoined_bursts

# Separates the widest control links, at 4.5 MHz, from the narrowest video links.
MIN_WIDE_HZ = 5e6
MAX_GROUP_COUNT = 40
# A slow hopper of which the passband shows a twentieth needs this long for ten bursts.
NARROW_HISTORY_S = 12.0
WIDE_HISTORY_S = 2.0
_CAPACITY = 4096

# A burst belongs to a group within these distances from its mean: natural logarithms, and a frequency.
_WIDTH_TOLERANCE = 0.3
_DURATION_TOLERANCE = 0.12
_WIDE_CENTER_TOLERANCE_HZ = 2.4e6
# Added to a duration before its logarithm is taken, so that the tolerance includes an error of two rows.
_DURATION_OFFSET_ROWS = 16
# The coordinate of a burst that is in another band, or already in a group; and the offset of wide bursts' coordinates.
_EXCLUDED = np.float32(-1e6)
_WIDE_OFFSET = 100.0
# Groups start from the densest of this many new bursts, so that an outlier does not split a large group.
_PROBE_COUNT = 16
_MEAN_SHIFT_ITERATIONS = 2
# Centres are on different channels if they differ by this fraction of the width, and by this many frequency bins.
_CHANNEL_SEPARATION_WIDTHS = 0.6
_CHANNEL_SEPARATION_BINS = 1.5
# The channels and the family of a group are measured on this many of its newest bursts.
MAX_MEMBER_COUNT = 128

# `is_new` until the burst has been grouped once. `is_adjoined` is set by `mark_adjoined_bursts`.
STORED_BURST_DTYPE = np.dtype(
    [(name, BURST_MEASUREMENT_DTYPE[name]) for name in BURST_MEASUREMENT_DTYPE.names or ()]
    + [(name, np.bool_) for name in ("is_new", "is_adjoined")],
    align=True,
)
GROUP_DTYPE = np.dtype(
    [(name, np.float64) for name in ("start_s", "end_s", "low_hz", "high_hz", "width_hz", "duration_s", "snr")]
    + [(name, np.float64) for name in ("busy_s", "separation_hz")]
    + [(name, np.int64) for name in ("channel_count", "family", "member_count")],
    align=True,
)


def is_wifi_family(family: str) -> bool:
    return family.startswith("wifi")


class BurstWindow:
    """The newest bursts, in order of start time."""

    def __init__(self, family_names: Sequence[str]) -> None:
        self._is_wifi_family = np.array([is_wifi_family(name) for name in family_names])
        self._bursts = np.zeros(_CAPACITY, STORED_BURST_DTYPE)
        self._count = 0
        self._members = np.zeros((MAX_GROUP_COUNT, MAX_MEMBER_COUNT), STORED_BURST_DTYPE)
        self._groups = np.zeros(MAX_GROUP_COUNT, GROUP_DTYPE)

    def add_bursts(self, bursts: Records) -> int:
        """Add `bursts`, and return the number of bursts that were discarded before they had been grouped."""
        self._count, discarded_count = _insert_bursts(self._bursts, self._count, bursts)
        return discarded_count

    def group_new_bursts(
        self, *, now_s: float, busy_since_s: float, center_hz: float, row_duration_s: float, bin_hz: float
    ) -> tuple[Records, Records, int]:
        """Return the groups that have a new burst, their members, and the number of new bursts that are in no group.

        The members have the shape (groups, MAX_MEMBER_COUNT), and the next call overwrites both arrays. `busy_s` is
        the total duration of a group's bursts after `busy_since_s`.
        """
        self._count = _remove_old_bursts(self._bursts, self._count, now_s)
        bursts = self._bursts[: self._count]
        is_wifi = self._is_wifi_family[bursts["family"]] & (bursts["width_hz"] >= MIN_WIDE_HZ)
        mark_adjoined_bursts(bursts, is_wifi, row_duration_s, bin_hz)
        group_indices = _assign_groups(bursts, center_hz, row_duration_s)
        group_count = _measure_groups(bursts, group_indices, busy_since_s, bin_hz, self._groups, self._members)
        ungrouped_count = int(np.count_nonzero(bursts["is_new"] & (group_indices < 0)))
        bursts["is_new"] = False
        return self._groups[:group_count], self._members[:group_count], ungrouped_count


@jit_kernel
def _insert_bursts(window: Records, count: int, bursts: Records) -> tuple[int, int]:
    discarded_count = 0
    for burst in bursts:
        if count == len(window):
            removed_count = count // 4
            count -= removed_count
            for i in range(removed_count):
                discarded_count += window[i]["is_new"]
            for i in range(count):
                window[i] = window[i + removed_count]
        index = count
        while index and window[index - 1]["start_s"] > burst["start_s"]:
            window[index] = window[index - 1]
            index -= 1
        stored = window[index]
        stored["start_s"] = burst["start_s"]
        stored["duration_s"] = burst["duration_s"]
        stored["center_hz"] = burst["center_hz"]
        stored["width_hz"] = burst["width_hz"]
        stored["snr"] = burst["snr"]
        stored["family"] = burst["family"]
        stored["is_truncated"] = burst["is_truncated"]
        stored["is_new"] = True
        stored["is_adjoined"] = False
        count += 1
    return count, discarded_count


@jit_kernel
def _remove_old_bursts(window: Records, count: int, now_s: float) -> int:
    kept_count = 0
    for i in range(count):
        history_s = WIDE_HISTORY_S if window[i]["width_hz"] >= MIN_WIDE_HZ else NARROW_HISTORY_S
        if window[i]["is_new"] or now_s - window[i]["start_s"] < history_s:
            window[kept_count] = window[i]
            kept_count += 1
    return kept_count


@jit_kernel
def _assign_groups(bursts: Records, center_hz: float, row_duration_s: float) -> Array:
    """Return each burst's group, or -1, by mean shift in coordinates whose unit is the tolerance."""
    xs = np.empty(len(bursts), np.float32)
    ys = np.empty(len(bursts), np.float32)
    new_indices = np.empty(len(bursts), np.int64)
    new_count = 0
    for i in range(len(bursts)):
        burst = bursts[i]
        offset_hz = burst["center_hz"] - center_hz
        xs[i] = np.log(np.float32(burst["width_hz"])) / _WIDTH_TOLERANCE
        if abs(offset_hz) > HOPPING_TOLERANCE_HZ / 2:
            xs[i] = ys[i] = _EXCLUDED
        elif burst["width_hz"] >= MIN_WIDE_HZ:
            xs[i] += _WIDE_OFFSET
            ys[i] = offset_hz / _WIDE_CENTER_TOLERANCE_HZ
        else:
            padded_duration_s = burst["duration_s"] + _DURATION_OFFSET_ROWS * row_duration_s
            ys[i] = np.log(np.float32(padded_duration_s)) / _DURATION_TOLERANCE
        new_indices[new_count] = i
        new_count += burst["is_new"]

    probe_count = min(_PROBE_COUNT, new_count)
    densities = np.empty(probe_count, np.float32)
    for probe in range(probe_count):
        index = new_indices[probe * new_count // probe_count]
        densities[probe] = _compute_local_mean(xs, ys, xs[index], ys[index])[2]

    group_indices = np.full(len(bursts), -1, np.int64)
    group_count = 0
    for attempt in range(probe_count + new_count):
        if attempt < probe_count:
            probe = int(np.argmax(densities))
            densities[probe] = -1
            index = new_indices[probe * new_count // probe_count]
        else:
            index = new_indices[attempt - probe_count]
        if xs[index] == _EXCLUDED or group_count == MAX_GROUP_COUNT:
            continue
        x, y = xs[index], ys[index]
        for _ in range(_MEAN_SHIFT_ITERATIONS):
            x, y, _count = _compute_local_mean(xs, ys, x, y)
        for i in range(len(xs)):
            if max(abs(xs[i] - x), abs(ys[i] - y)) <= 1:
                group_indices[i] = group_count
                xs[i] = _EXCLUDED
        group_count += 1
    return group_indices


@jit_kernel
def _compute_local_mean(xs: Float32, ys: Float32, x: float, y: float) -> tuple[np.float32, np.float32, np.float32]:
    """Return the mean and the number of the points that are within 1 of (x, y) in both coordinates."""
    x_sum = y_sum = count = np.float32(0)
    for i in range(len(xs)):
        x_offset = xs[i] - x
        y_offset = ys[i] - y
        weight = np.float32(max(abs(x_offset), abs(y_offset)) <= np.float32(1))
        x_sum += weight * x_offset
        y_sum += weight * y_offset
        count += weight
    divisor = max(count, np.float32(1))
    return x + x_sum / divisor, y + y_sum / divisor, count


@jit_kernel
def _measure_groups(
    bursts: Records, group_indices: Array, busy_since_s: float, bin_hz: float, groups: Records, members: Records
) -> int:
    """Fill `groups`, and `members` with the newest bursts of each. Return the number of groups."""
    remaining_counts = np.zeros(len(groups), np.int64)
    group_count = 0
    for group_index in group_indices:
        if group_index >= 0:
            remaining_counts[group_index] += 1
            group_count = max(group_count, group_index + 1)
    for group in groups:
        group["busy_s"] = group["member_count"] = 0
    for i in range(len(bursts)):
        group_index = group_indices[i]
        if group_index < 0:
            continue
        burst = bursts[i]
        group = groups[group_index]
        group["busy_s"] += min(burst["duration_s"], max(0, burst["start_s"] + burst["duration_s"] - busy_since_s))
        remaining_counts[group_index] -= 1
        if remaining_counts[group_index] < MAX_MEMBER_COUNT:
            members[group_index, group["member_count"]] = burst
            group["member_count"] += 1
    for group_index in range(group_count):
        measure_group(members[group_index, : groups[group_index]["member_count"]], bin_hz, groups[group_index:])
    return group_count


@jit_kernel
def measure_group(members: Records, bin_hz: float, out: Records) -> None:
    """Set every field of `out[0]` but `busy_s` from `members`, which are in order of start time."""
    group = out[0]
    group["member_count"] = len(members)
    group["start_s"] = group["end_s"] = members[0]["start_s"]
    group["low_hz"] = group["high_hz"] = members[0]["center_hz"]
    width_sum_hz = duration_sum_s = log_snr_sum = 0.0
    max_family = 0
    for member in members:
        group["end_s"] = max(group["end_s"], member["start_s"] + member["duration_s"])
        group["low_hz"] = min(group["low_hz"], member["center_hz"])
        group["high_hz"] = max(group["high_hz"], member["center_hz"])
        width_sum_hz += member["width_hz"]
        duration_sum_s += member["duration_s"]
        log_snr_sum += np.log(max(member["snr"], 1e-3))
        max_family = max(max_family, member["family"])
    group["width_hz"] = width_sum_hz / len(members)
    group["duration_s"] = duration_sum_s / len(members)
    group["snr"] = np.exp(log_snr_sum / len(members))
    group["separation_hz"] = max(_CHANNEL_SEPARATION_WIDTHS * group["width_hz"], _CHANNEL_SEPARATION_BINS * bin_hz)
    group["channel_count"] = len(count_channel_bursts(members, group["separation_hz"]))
    family_counts = np.zeros(max_family + 1, np.int64)
    for member in members:
        family_counts[member["family"]] += 1
    group["family"] = np.argmax(family_counts)


@jit_kernel
def count_channel_bursts(members: Records, separation_hz: float) -> Array:
    """Return the number of bursts on each channel. The channels are at least `separation_hz` apart."""
    centers_hz = np.empty(len(members))
    burst_counts = np.zeros(len(members), np.int64)
    channel_count = 0
    for member in members:
        channel = 0
        while channel < channel_count and abs(centers_hz[channel] - member["center_hz"]) >= separation_hz:
            channel += 1
        if channel == channel_count:
            centers_hz[channel] = member["center_hz"]
            channel_count += 1
        burst_counts[channel] += 1
        centers_hz[channel] += (member["center_hz"] - centers_hz[channel]) / burst_counts[channel]
    return burst_counts[:channel_count]
