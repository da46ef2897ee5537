"""The recent bursts of each link mode: those that have the mode's duration, width and band, in order of start time."""

import numpy as np

from dronewatch.dsp.arrays import Array, Record, Records, jit_kernel, jit_without_refcounts
from dronewatch.rf.detectors.links.definition import MAX_BANDS, LinkMode

HISTORY_LENGTH = 128  # bursts for each mode
UNCLASSIFIED = -1  # the `family` of a burst that the classifier has not labelled

# The error of a burst's edge is one spectrogram row, plus this many times 1 / width, plus more at a low linear SNR.
_EDGE_ERROR_CYCLES = 6
_MIN_EDGE_ERROR_SNR = 0.3
# A burst at the edge of the passband may measure this many times narrower than its mode.
_TRUNCATED_WIDTH_RATIO = 2
_CHANNEL_GRID_TOLERANCE = 0.22  # as a fraction of the channel spacing
# Two bursts are on one channel if their centres differ by less than this fraction of the sum of their widths.
_SAME_CHANNEL_FRACTION = 0.3
# The first packet of a dwell is searched for among this many of the newest entries.
_DWELL_SEARCH_DEPTH = 8
# Where an interval holds several packets, they start within this fraction of it.
_MAX_DWELL_FRACTION = 0.95
# Within a Bluetooth LE connection event, the packets of one device are at most this far apart.
_MAX_PACKET_GAP_S = 2.5e-3
# A mode with at most this many bursts in this time has all of them classified, because their samples are discarded
# before they can form a train.
_SPARSE_BURST_COUNT = 8
_SPARSE_WINDOW_S = 2.0

# A `LinkMode` in seconds and hertz, with 0 for a key that is not set, followed by its state.
MODE_DTYPE = np.dtype(
    [
        ("width_hz", np.float64, 2),  # minimum and maximum
        ("duration_s", np.float64, 2),
        ("interval_s", np.float64, 2),
        ("channel_grid_hz", np.float64, 2),  # one channel and the spacing
        ("bands_hz", np.float64, (MAX_BANDS, 2)),
        ("jitter_s", np.float64),
        ("second_packet_s", np.float64),
        ("min_airtime", np.float64),
        ("max_snr", np.float64),
        ("holdoff_until_s", np.float64),  # no train is searched for before this time
        ("log_odds", np.float64),  # of the last train that was confirmed or probable
        ("log_odds_time_s", np.float64),
        ("band_count", np.int64),
        ("packets_per_hop", np.int64),
        ("fixed_channels", np.int64),
        ("cycle_intervals", np.int64),
        ("entry_count", np.int64),
        ("has_several_packets", np.bool_),
        ("has_changed", np.bool_),  # since the last search
    ],
    align=True,
)
ENTRY_DTYPE = np.dtype(
    [
        ("start_s", np.float64),
        ("duration_s", np.float64),
        ("center_hz", np.float64),
        ("width_hz", np.float64),
        ("snr", np.float64),
        ("timing_tolerance_s", np.float64),  # of either edge
        ("dwell_end_s", np.float64),  # the end of this burst, or of its last trailing packet
        ("id", np.int64),
        ("family", np.int64),
        ("trailing_count", np.int64),  # later packets of the same dwell, which have no entries of their own
        ("is_truncated", np.bool_),
    ],
    align=True,
)


def fill_mode_row(row: Record, mode: LinkMode, max_snr: float) -> None:
    """Write `mode` into a zeroed record of MODE_DTYPE."""
    row["width_hz"] = mode.bandwidth
    row["duration_s"] = np.array(mode.duration_ms) / 1e3
    row["interval_s"] = np.array(mode.interval_ms or (0, 0)) / 1e3
    row["channel_grid_hz"] = mode.channel_grid or (0, 0)
    row["bands_hz"][: len(mode.bands)] = np.reshape(mode.bands, (-1, 2))
    row["jitter_s"] = mode.jitter_ms / 1e3
    row["second_packet_s"] = (mode.second_packet_ms or 0) / 1e3
    row["min_airtime"] = mode.min_airtime or 0
    row["max_snr"] = max_snr
    row["band_count"] = len(mode.bands)
    row["packets_per_hop"] = mode.packets_per_hop or 0
    row["fixed_channels"] = mode.fixed_channels or 0
    row["cycle_intervals"] = mode.cycle_intervals
    row["has_several_packets"] = mode.several_packets_per_interval


@jit_kernel
def fill_entries(measurements: Records, first_id: int, row_duration_s: float, entries: Records) -> None:
    """Write an entry for each of `measurements`, with consecutive ids."""
    for i in range(len(measurements)):
        burst = measurements[i]
        entry = entries[i]
        entry["start_s"] = burst["start_s"]
        entry["duration_s"] = burst["duration_s"]
        entry["center_hz"] = burst["center_hz"]
        entry["width_hz"] = burst["width_hz"]
        entry["snr"] = burst["snr"]
        noise_factor = (1 + 1 / max(burst["snr"], _MIN_EDGE_ERROR_SNR)) ** 2
        entry["timing_tolerance_s"] = row_duration_s + _EDGE_ERROR_CYCLES * noise_factor / burst["width_hz"]
        entry["dwell_end_s"] = burst["start_s"] + burst["duration_s"]
        entry["id"] = first_id + i
        entry["family"] = UNCLASSIFIED
        entry["trailing_count"] = 0
        entry["is_truncated"] = burst["is_truncated"]


@jit_without_refcounts
def matches_mode(mode: Record, burst: Record, is_tuned: bool) -> bool:
    """Return whether `burst` has the duration, width, SNR and frequency of `mode`.

    Unless `is_tuned`, frequencies are offsets: bands and channel grids are not checked, and aperiodic modes, which
    depend on their bands, match nothing.
    """
    tolerance_s = burst["timing_tolerance_s"]
    if not mode["duration_s"][0] - tolerance_s <= burst["duration_s"] <= mode["duration_s"][1] + tolerance_s:
        return False
    min_width_hz = mode["width_hz"][0] / (_TRUNCATED_WIDTH_RATIO if burst["is_truncated"] else 1)
    if not min_width_hz <= burst["width_hz"] <= mode["width_hz"][1]:
        return False
    if burst["snr"] > mode["max_snr"]:
        return False
    if not is_tuned:
        return bool(mode["interval_s"][0] > 0)
    if mode["channel_grid_hz"][1] > 0:
        channel = (burst["center_hz"] - mode["channel_grid_hz"][0]) / mode["channel_grid_hz"][1]
        # The centre of a truncated burst is not that of its channel.
        if burst["is_truncated"] or abs(channel - np.rint(channel)) > _CHANNEL_GRID_TOLERANCE:
            return False
    is_in_band = mode["band_count"] == 0
    for band in mode["bands_hz"][: mode["band_count"]]:
        is_in_band |= band[0] <= burst["center_hz"] <= band[1]
    return bool(is_in_band)


@jit_without_refcounts
def insert_burst(mode: Record, entries: Records, burst: Record) -> None:
    """Add `burst` to a mode's `entries`, dropping the oldest if they are full, or count it as a trailing packet."""
    entry_count = mode["entry_count"]
    mode["has_changed"] = True
    if mode["packets_per_hop"] == 1:
        for i in range(entry_count - 1, max(0, entry_count - _DWELL_SEARCH_DEPTH) - 1, -1):
            if _continues_dwell(mode, entries[i], burst):
                entries[i]["trailing_count"] += 1
                entries[i]["dwell_end_s"] = burst["start_s"] + burst["duration_s"]
                return
    if entry_count == HISTORY_LENGTH:
        entry_count -= 1
        for i in range(entry_count):
            entries[i] = entries[i + 1]
    index = entry_count
    while index and entries[index - 1]["start_s"] > burst["start_s"]:
        entries[index] = entries[index - 1]
        index -= 1
    entries[index] = burst
    mode["entry_count"] = entry_count + 1


@jit_without_refcounts
def _continues_dwell(mode: Record, first: Record, burst: Record) -> bool:
    """Return whether `burst` is a reply or a further packet in the dwell that `first` began."""
    delay_s = burst["start_s"] - first["start_s"]
    if delay_s <= 0 or not is_same_channel(first, burst):
        return False
    if mode["has_several_packets"]:
        return bool(delay_s < _MAX_DWELL_FRACTION * mode["interval_s"][0])
    tolerance_s = first["timing_tolerance_s"] + burst["timing_tolerance_s"]
    is_second_packet = abs(delay_s - mode["second_packet_s"]) < tolerance_s and mode["second_packet_s"] > 0
    return bool(burst["start_s"] - first["dwell_end_s"] < _MAX_PACKET_GAP_S and not is_second_packet)


@jit_without_refcounts
def is_same_channel(first: Record, second: Record) -> bool:
    tolerance_hz = _SAME_CHANNEL_FRACTION * (first["width_hz"] + second["width_hz"])
    return bool(abs(first["center_hz"] - second["center_hz"]) < tolerance_hz)


@jit_without_refcounts
def select_sparse_bursts(modes: Records, history: Records, first_id: int, now_s: float, classify_mask: Array) -> None:
    """Set `classify_mask` for the bursts from `first_id` on that belong to a periodic mode with few recent bursts."""
    for mode_index in range(len(modes)):
        mode = modes[mode_index]
        entries = history[mode_index, : mode["entry_count"]]
        is_sparse = (
            len(entries) <= _SPARSE_BURST_COUNT
            or entries[-_SPARSE_BURST_COUNT - 1]["start_s"] < now_s - _SPARSE_WINDOW_S
        )
        if is_sparse and mode["interval_s"][0] > 0 and now_s >= mode["holdoff_until_s"]:
            for entry in entries[-_SPARSE_BURST_COUNT:]:
                if entry["id"] >= first_id:
                    classify_mask[entry["id"] - first_id] = True


@jit_without_refcounts
def store_families(modes: Records, history: Records, burst_ids: Array, family_indices: Array) -> None:
    """Set the `family` of every entry that has one of `burst_ids`."""
    for mode_index in range(len(modes)):
        for entry in history[mode_index, : modes[mode_index]["entry_count"]]:
            for i in range(len(burst_ids)):
                if entry["id"] == burst_ids[i]:
                    entry["family"] = family_indices[i]
                    modes[mode_index]["has_changed"] = True
