"""Recognise a pulse train that is a subset of a faster transmitter's bursts, or of a frame's slots."""

import numpy as np

from dronewatch.dsp.arrays import Array, Records
from dronewatch.rf.detectors.links.train_detections import PulseTrain

USB_FRAME_S = 1e-3
SENSOR_SLOT_UNIT_S = 5e-3  # the slots of 802.15.4 channel hopping and of metering networks are multiples of this

# Bursts are on a grid if the mean cosine of their gaps, as phases of its interval, exceeds this.
_MIN_GRID_COHERENCE = 0.7
# Two bursts are on one channel if their centres differ by less than this fraction of their width. Channels may overlap.
_SAME_CHANNEL_WIDTHS = 0.25
# A hopper returns to a channel only after whole cycles, but a train may include a few bursts of other traffic.
_MIN_WHOLE_CYCLE_FRACTION = 0.5
# A subset's interval is at least twice its transmitter's; this allows for an interval fitted across both.
_MIN_INTERVAL_RATIO = 1.4
# A subset's bursts have its transmitter's width and at most its duration, within this ratio.
_MAX_DIMENSION_RATIO = 1.15
# A train is every second packet of a transmitter if this many bursts for each member are halfway between its slots,
# within this fraction of the interval, and on other channels.
_MIN_MIDPOINT_RATIO = 0.3
_MIDPOINT_TOLERANCE = 0.005
_FRAME_TEST_BURST_COUNT = 48
_MAX_FRAME_TEST_GAP_S = 1.25
_MAX_GRID_GAP_COUNT = 1000
_FRAME_PHASE_TOLERANCE_S = 80e-6
_FRAME_CLOCK_ERROR = 5e-5
# Bursts keep to a frame if the fraction of their gaps that are whole frames exceeds both of these: that of seven
# occupied slots, and a multiple of that of all the grid's gaps.
_MIN_WHOLE_FRAME_FRACTION = 0.12
_MIN_WHOLE_FRAME_RATIO = 1.6
_MIN_SENSOR_SLOT_FRACTION = 0.7


def is_subset_of_link(train: PulseTrain, link: PulseTrain) -> bool:
    """Return whether `train` has the burst dimensions of the faster train `link`, and is on its grid."""
    if not 0 < _MIN_INTERVAL_RATIO * link.interval_s < train.interval_s:
        return False
    width_ratio, duration_ratio = (
        np.median(train.members[name]) / np.median(link.members[name]) for name in ("width_hz", "duration_s")
    )
    has_dimensions = max(width_ratio, 1 / width_ratio, duration_ratio) < _MAX_DIMENSION_RATIO
    return bool(has_dimensions and _is_on_grid(train.members, link.interval_s))


def contradicts_hop_cycle(members: Records, interval_s: float, cycle_intervals: int) -> bool:
    """Return whether most returns of `members` to a channel are not a whole number of hop cycles apart."""
    slots = np.rint((members["start_s"] - members["start_s"][0]) / interval_s).astype(int)
    earlier, later = np.nonzero(np.triu(_find_same_channel_pairs(members), k=1))
    is_whole_cycles = (slots[later] - slots[earlier]) % cycle_intervals == 0
    return bool(np.count_nonzero(is_whole_cycles) < _MIN_WHOLE_CYCLE_FRACTION * len(is_whole_cycles))


def has_midpoint_bursts(train: PulseTrain, entries: Records) -> bool:
    """Return whether `entries` show that the transmitter of `train` also hops halfway through each interval."""
    members = train.members
    entries = entries[entries["start_s"] > members["start_s"][0]]
    previous = members[np.searchsorted(members["start_s"], entries["start_s"]) - 1]
    phases = (entries["start_s"] - previous["start_s"]) / train.interval_s % 1
    is_other_channel = np.abs(entries["center_hz"] - previous["center_hz"]) > previous["width_hz"] / 2
    midpoint_count = np.count_nonzero((np.abs(phases - 0.5) < _MIDPOINT_TOLERANCE) & is_other_channel)
    return bool(midpoint_count >= _MIN_MIDPOINT_RATIO * len(members))


def keeps_to_frame(members: Records, interval_s: float, frames_s: Array, *, is_hop_cycle_exempt: bool = False) -> bool:
    """Return whether far more gaps of `members` than of their grid are multiples of one of `frames_s`.

    If `is_hop_cycle_exempt`, gaps within one channel are omitted, because a hop cycle may be a whole number of frames.
    """
    members = members[-_FRAME_TEST_BURST_COUNT:]
    starts_s = members["start_s"]
    gaps_s = starts_s[:, None] - starts_s
    is_tested = (gaps_s > 0) & (gaps_s < max(_MAX_FRAME_TEST_GAP_S, 2 * np.diff(starts_s).min()))
    if is_hop_cycle_exempt:
        is_tested &= ~_find_same_channel_pairs(members)
    gaps_s = gaps_s[is_tested]
    if not len(gaps_s):
        return False
    grid_gaps_s = interval_s * np.arange(1, min(_MAX_GRID_GAP_COUNT, gaps_s.max() / interval_s) + 1)
    # A train has fewer long gaps than short ones.
    weights = starts_s[-1] - starts_s[0] + interval_s - grid_gaps_s
    min_fractions = _MIN_WHOLE_FRAME_RATIO * _is_whole_frames(grid_gaps_s, frames_s) @ weights / weights.sum()
    fractions = _is_whole_frames(gaps_s, frames_s).mean(axis=1)
    return bool(np.any(fractions > np.maximum(min_fractions, _MIN_WHOLE_FRAME_FRACTION)))


def has_sensor_slot_timing(members: Records) -> bool:
    """Return whether nearly every gap of `members` is exactly a multiple of a sensor network's slot unit."""
    is_whole = _is_whole_frames(np.diff(members["start_s"]), np.array([SENSOR_SLOT_UNIT_S]))
    return bool(is_whole.mean() >= _MIN_SENSOR_SLOT_FRACTION)


def _is_whole_frames(gaps_s: Array, frames_s: Array) -> Array:
    """Return whether each of `gaps_s` is a multiple of each of `frames_s`, shape (frames, gaps)."""
    frames_s = frames_s[:, None]
    errors_s = np.abs(gaps_s - np.rint(gaps_s / frames_s) * frames_s)
    is_whole: Array = errors_s < _FRAME_PHASE_TOLERANCE_S + _FRAME_CLOCK_ERROR * gaps_s
    return is_whole


def _find_same_channel_pairs(members: Records) -> Array:
    """Return a square mask over `members`."""
    offsets_hz = np.abs(members["center_hz"][:, None] - members["center_hz"])
    is_same: Array = offsets_hz < _SAME_CHANNEL_WIDTHS * np.median(members["width_hz"])
    return is_same


def _is_on_grid(members: Records, interval_s: float) -> bool:
    return bool(np.cos(2 * np.pi * np.diff(members["start_s"]) / interval_s).mean() > _MIN_GRID_COHERENCE)
