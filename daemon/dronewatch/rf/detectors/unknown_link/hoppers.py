"""Decide whether a group of narrow bursts is a frequency hopper with the timing of a control link.

Four things must hold: the bursts are whole packets, they are on distinct channels, their grid is no coincidence, and
it is not the grid of an everyday system.
"""

import math
from collections.abc import Sequence

import numpy as np

from dronewatch.dsp.stft import StftGeometry
from dronewatch.rf.detectors.unknown_link.everyday_timing import identify_everyday_system
from dronewatch.rf.detectors.unknown_link.grouping import GROUP_DTYPE, count_channel_bursts, measure_group
from dronewatch.rf.detectors.unknown_link.groups import WIFI_REASON, Assessment, BurstGroup
from dronewatch.rf.detectors.unknown_link.interval_search import IntervalFit, fit_interval, is_multiple

MIN_CHANNEL_COUNT = 3
MIN_BURST_COUNT = 6
# The intervals of control links, 1 to 60 ms, with a margin for clock error.
_INTERVAL_RANGE_S = (0.99e-3, 60.6e-3)
# An hour has up to 400,000 tests: 40 groups, three times a second. At these log-odds, bursts at random times pass one
# of them with a probability below 0.001, and an alert needs a second test with a further hop.
_MIN_HOP_LOG_ODDS = 20.0
# Several packets a hop give the interval by themselves, so that only groups of that form test their hops against it:
# one test in a thousand. A hop has several packets if this fraction of the bursts directly follow one on their channel.
_MIN_MULTI_PACKET_HOP_LOG_ODDS = 13.0
_MIN_FOLLOWING_FRACTION = 0.4
# An interval is reported in the emitter table at this lower level, which one test in 20,000 reaches by chance.
_MIN_INTERVAL_LOG_ODDS = 10.0
# A pattern that repeats, as in a looped recording or a mains cycle, is evidence only once. One cycle must give these
# log-odds, which one such pattern in 150 reaches by chance.
_MIN_CYCLE_LOG_ODDS = 5.0
_SLOT_WIDTH_SIGMAS = 4
# A transmitter on one channel, with a few bursts of other traffic on its grid, exceeds this fraction on that channel.
_MAX_CHANNEL_FRACTION = 0.6
# A smaller fraction of a group is a selection from other traffic. A link with replies of equal length has a half.
_MIN_ON_GRID_FRACTION = 0.25
# A short interval has few distinguishable phases, so that several periodic transmitters can share one by chance.
_MIN_ON_FINE_GRID_FRACTION = 0.45
_MAX_FINE_GRID_SIGMAS = 150
# The shorter quarter of the gaps between hops is at most this many intervals: eight packets a hop, and one hop in
# twenty visible. Sparser bursts have a longer period, of which the interval is a chance divisor.
_MAX_HOP_GAP_SLOTS = 64
# Other signals adjoin up to a fifth of a hopper's packets, and over three fifths of an oven's or a cell's fragments.
_MAX_ADJOINED_FRACTION = 0.5
# Hops span more than a LoRa channel below 1 GHz, whose slow chirps can be segmented into bursts at several frequencies,
# or else this many widths.
_MIN_HOP_SPAN_HZ = 0.5e6
_MIN_HOP_SPAN_WIDTHS = 6
# Two channels suffice if the passband has no room for more: it holds fewer than this many widths, and the channels are
# this many widths apart.
_MAX_NARROW_PASSBAND_WIDTHS = 6
_MIN_CHANNEL_PAIR_SPAN_WIDTHS = 1.5
# The standard deviation of the centres on one channel, in widths, is below 0.05 for packets, and above 0.1 for the
# parts of a weak, wider signal. More channels than this span more than one signal, and may overlap each other.
_MAX_CENTER_SCATTER_WIDTHS = 0.1
_MAX_SCATTER_TEST_CHANNEL_COUNT = 4
# Separates radar pulses and impulse noise from the shortest packet with a preamble and control data.
_MIN_DURATION_S = 0.14e-3

_ONE_CHANNEL_REASON = "one channel, no hopping"
_FEW_CHANNELS_REASON = "too few channels so far"

# The independent errors of a start time: the spectrogram's resolution, the transmitter's jitter, and the rise time.
_TIMING_ERROR_ROWS = 0.6
_TIMING_JITTER_S = 15e-6
_TIMING_ERROR_CYCLES = 2.0  # divided by the width


def compute_timing_error_s(width_hz: float, row_duration_s: float) -> float:
    """Return the standard deviation of the measured start of a burst."""
    return math.hypot(_TIMING_ERROR_ROWS * row_duration_s, _TIMING_JITTER_S, _TIMING_ERROR_CYCLES / width_hz)


def assess_timing(group: BurstGroup, family_names: Sequence[str], geometry: StftGeometry) -> Assessment:
    """Return the interval of `group`, and whether it is a candidate for an alert as a hopper."""
    if len(group.members) < MIN_BURST_COUNT or (group.is_wide and group.is_wifi):
        return Assessment(group, WIFI_REASON if group.is_wifi else "too few bursts so far")
    timing_error_s = compute_timing_error_s(group.width_hz, geometry.row_samples / geometry.sample_rate)
    fit = fit_interval(
        group.members, duration_s=group.duration_s, separation_hz=group.separation_hz, timing_error_s=timing_error_s
    )
    if fit.log_odds < _MIN_INTERVAL_LOG_ODDS:
        return Assessment(group, WIFI_REASON if group.is_wifi else "no steady interval")
    members = group.members.compress(fit.is_on_grid)
    is_fine_grid = fit.interval_s < _MAX_FINE_GRID_SIGMAS * timing_error_s
    if len(members) < (_MIN_ON_FINE_GRID_FRACTION if is_fine_grid else _MIN_ON_GRID_FRACTION) * len(group.members):
        return Assessment(group, WIFI_REASON if group.is_wifi else "no steady interval")

    rows = np.zeros(1, GROUP_DTYPE)
    measure_group(members, geometry.bin_hz, rows)
    train = BurstGroup.from_row(rows.item(), members, family_names, 1.0)._replace(duty_cycle=group.duty_cycle)
    reason = _find_rejection_reason(train, group, fit, timing_error_s, geometry)
    if reason:
        return Assessment(group, WIFI_REASON if group.is_wifi else reason, fit.interval_s)
    return Assessment(train, "hops at a steady interval", fit.interval_s, is_candidate=True)


def _find_rejection_reason(
    train: BurstGroup, group: BurstGroup, fit: IntervalFit, timing_error_s: float, geometry: StftGeometry
) -> str | None:
    """Return why `train`, the bursts of `group` that are on `fit`, is not a hopper."""
    if train.channel_count == 1:
        return _ONE_CHANNEL_REASON
    if train.span_hz < min(_MIN_HOP_SPAN_HZ, _MIN_HOP_SPAN_WIDTHS * train.width_hz):
        return "channels too close together"
    if system := identify_everyday_system(train, group, fit):
        return system
    # The segmenter cuts long signals at the boundaries of its epochs.
    is_on_epochs = is_multiple(fit, geometry.epoch_samples / geometry.sample_rate, clock_error=0)
    if is_on_epochs or train.members["is_adjoined"].mean() > _MAX_ADJOINED_FRACTION:
        return "fragments of another signal"
    if not _INTERVAL_RANGE_S[0] <= fit.interval_s <= _INTERVAL_RANGE_S[1]:
        return "interval outside 1 to 60 ms"
    if train.duration_s < _MIN_DURATION_S:
        return "pulses too short for packets"
    return _find_channel_fault(train, geometry.sample_rate) or _find_grid_fault(train, group, fit, timing_error_s)


def _find_channel_fault(train: BurstGroup, sample_rate: float) -> str | None:
    """Return why the centres of `train` do not show hopping."""
    if count_channel_bursts(train.members, train.separation_hz).max() > _MAX_CHANNEL_FRACTION * len(train.members):
        return _ONE_CHANNEL_REASON
    pair_distance_hz = min(train.span_hz, sample_rate - train.span_hz)  # a signal on the edge appears at both edges
    fills_passband = (
        sample_rate < _MAX_NARROW_PASSBAND_WIDTHS * train.width_hz
        and pair_distance_hz > _MIN_CHANNEL_PAIR_SPAN_WIDTHS * train.width_hz
    )
    if train.channel_count < MIN_CHANNEL_COUNT and not fills_passband:
        return _FEW_CHANNELS_REASON
    if train.channel_count <= _MAX_SCATTER_TEST_CHANNEL_COUNT:
        centers_hz = np.sort(train.members["center_hz"])
        channels = np.split(centers_hz, np.sort(np.argsort(np.diff(centers_hz))[1 - train.channel_count :]) + 1)
        variance = sum(len(channel) * channel.var() for channel in channels) / len(centers_hz)
        if variance > (_MAX_CENTER_SCATTER_WIDTHS * train.width_hz) ** 2:
            return "no distinct channels"
    return None


def _find_grid_fault(train: BurstGroup, group: BurstGroup, fit: IntervalFit, timing_error_s: float) -> str | None:
    """Return why the grid of `train` may be a coincidence."""
    gap_slots = np.rint(np.diff(train.members["start_s"]) / fit.interval_s)
    is_following = (gap_slots == 1) & (np.abs(np.diff(train.members["center_hz"])) < train.separation_hz)
    has_multi_packet_hops = is_following.mean() > _MIN_FOLLOWING_FRACTION
    # Each channel's first burst in a cycle is on the grid with a probability of exp(-slot_log_odds). One of them
    # defines the interval, and so does a choice among the divisors of its gap, unless a hop's own packets do.
    slot_log_odds = math.log(fit.interval_s / (_SLOT_WIDTH_SIGMAS * timing_error_s))
    cycle_log_odds = train.channel_count * slot_log_odds
    if not has_multi_packet_hops:
        cycle_log_odds -= slot_log_odds + math.log(max(1, gap_slots.mean()))
    if cycle_log_odds < _MIN_CYCLE_LOG_ODDS:
        return _FEW_CHANNELS_REASON
    if fit.hop_log_odds < (_MIN_MULTI_PACKET_HOP_LOG_ODDS if has_multi_packet_hops else _MIN_HOP_LOG_ODDS):
        return "too few hops so far"
    hop_gaps_s = np.sort(np.diff(group.members["start_s"][fit.is_hop_start & fit.is_on_grid]))
    if hop_gaps_s[len(hop_gaps_s) // 4] > _MAX_HOP_GAP_SLOTS * fit.interval_s:
        return "no steady interval"
    return None
