"""Tests that separate a link from other traffic with peaks on the same grid. Energy does not show the modulation."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Float64
from dronewatch.rf.detectors.weak_fsk.templates import HopTemplate
from dronewatch.rf.detectors.weak_fsk.tracks import HopTrack, SlotGrid

# The hits in excess of chance that the tests need, and the largest fraction of hits that chance may explain.
_MIN_NET_HIT_COUNT = 14
_MAX_CHANCE_FRACTION = 0.4
# Peaks of a much weaker signal are mostly noise, which has the shape of the template. Their mean height is about 0.3
# standard deviations above the threshold.
_MIN_MEAN_EXCESS = 0.55
# Multiples and divisors of the period are tested up to these factors.
_MAX_MULTIPLE = 32
_MAX_DIVISOR = 16
# On a scale from 0, for hits in any slot, to 1, for hits in only every nth slot. Three visible channels of
# a cycle of 23 give 0.30, and a hopper at 5/6 of the interval that fills two slots of five gives 0.37.
_MAX_MULTIPLE_COHERENCE = 0.33
# A faster transmitter has this fraction of the hits, or more, in every slot of a divisor.
_MAX_DIVISOR_FRACTION = 0.7
_MIN_COMPANION_FRACTION = 0.4
# A hopper shows at least three channels, of which two hold at most two thirds of its hits if they are equally strong.
_MAX_TWO_CHANNEL_FRACTION = 0.85
# The hits off a mode's channel grid, relative to those on it. The ratio is 1.3 for random channels.
_MAX_OFF_CHANNEL_RATIO = 0.4
# Of the pairs of hits that are whole hop cycles apart, at least this fraction are on one channel.
_MIN_CYCLE_FRACTION = 0.5
# In a looped recording the noise repeats too, so later blocks are not independent. This fraction of the hits, or more,
# then recurs at one lag with a median difference in height below this. Independent noise gives 0.55 to 1.
_MIN_REPEATED_FRACTION = 0.5
_MAX_REPEATED_HEIGHT_DIFFERENCE = 0.35
# Levels relative to a packet's: of the weaker packet of a hop, and of a time or band that the mode leaves empty.
_MIN_PACKET_LEVEL = 0.7
_MAX_IDLE_LEVEL = 0.35
_GUARD_FRACTION = 0.5  # of a packet's duration or width, on each side of it
_DURATION_TOLERANCE_ROWS = 0.3
_WIDTH_TOLERANCE_BINS = 1.0
# Next to a strong burst most cells are blanked, and its skirt resembles a weak, narrow packet.
_MIN_UNBLANKED_FRACTION = 0.3
# A stronger link is visible as bursts, whose modulation can be classified.
_MAX_SNR = 2.0


class Rejection(Enum):
    """The test that a track fails."""

    TOO_FEW_HITS = "too few hits"
    MULTIPLE = "a multiple of the interval"
    DIVISOR = "a divisor of the interval"
    SECOND_PACKET = "no second packet"
    HOPPING = "too few channels, or too long on one"
    CHANNELS = "off the channel grid or the hop cycle"
    REPEATED = "repeated samples"
    DURATION = "another duration"
    WIDTH = "another width"
    LEVEL = "too weak or too strong"


class LinkMeasurement(NamedTuple):
    hit_count: int
    channel_count: int
    center_hz: float
    start_rows: float  # from a slot to the start of its packet
    duration_s: float
    width_hz: float
    snr: float  # linear, in `width_hz`


class _TrackHits(NamedTuple):
    segment_indices: Array  # consecutive, from 0
    slot_indices: Array
    centers_hz: Float64
    chance_count: float  # estimated from the peaks that are off the grid

    @property
    def net_count(self) -> float:
        return len(self.slot_indices) - self.chance_count

    def get_residue_keys(self, modulus: int) -> Array:
        """Return keys that are equal for the hits of one segment that are a multiple of `modulus` slots apart."""
        keys: Array = self.segment_indices * modulus + self.slot_indices % modulus
        return keys

    def find_same_channel_pairs(self, template: HopTemplate) -> Array:
        """Return a mask, shape (hits, hits), of the pairs whose centres differ by at most half of the box's width."""
        distances = np.rint(np.abs(self.centers_hz[:, None] - self.centers_hz) / template.bin_hz)
        is_same_channel: Array = distances <= template.box_bins / 2
        return is_same_channel


def validate_track(track: HopTrack, grid: SlotGrid) -> LinkMeasurement | Rejection:
    """Return the measurements of the track's link, or the first test that it fails."""
    template = track.template
    blocks = track.blocks
    errors = np.concatenate([block.errors for block in blocks])
    heights = np.concatenate([block.hits.heights for block in blocks])
    slot_fraction = 2 * template.tolerance_rows / grid.period
    segment_ranks = np.unique([block.segment_index for block in blocks], return_inverse=True)[1]
    hits = _TrackHits(
        np.repeat(segment_ranks, [len(block.slot_indices) for block in blocks]),
        np.concatenate([block.slot_indices for block in blocks]),
        np.concatenate([block.hits.centers_hz for block in blocks]),
        chance_count=(len(errors) - len(heights)) * slot_fraction / (1 - slot_fraction),
    )
    if hits.net_count < _MIN_NET_HIT_COUNT or hits.chance_count > _MAX_CHANCE_FRACTION * len(heights):
        return Rejection.TOO_FEW_HITS
    if not len(blocks[-1].slot_indices):
        return Rejection.TOO_FEW_HITS
    if heights.mean() < template.threshold + _MIN_MEAN_EXCESS:
        return Rejection.LEVEL
    if sum(block.off_channel_count for block in blocks) > _MAX_OFF_CHANNEL_RATIO * hits.net_count:
        return Rejection.CHANNELS
    channel_counts = _count_channel_hits(hits.centers_hz, template.box_bins * template.bin_hz)
    if sum(channel_counts[:2]) > _MAX_TWO_CHANNEL_FRACTION * hits.net_count:
        return Rejection.HOPPING
    rejection = (
        _check_hop_cycle(template, hits)
        or _check_multiples(template, hits)
        or _check_repetition(template, hits, heights)
        or _check_other_phases(template, errors, grid.period, len(heights))
    )
    if rejection:
        return rejection
    shape = _measure_packet(template, np.sum([block.stack for block in blocks], axis=0), grid.period)
    if isinstance(shape, Rejection):
        return shape
    channel_count = sum(count > 1 for count in channel_counts)
    return LinkMeasurement(len(heights), channel_count, float(np.median(hits.centers_hz)), *shape)


def _count_channel_hits(centers_hz: Float64, width_hz: float) -> list[int]:
    """Return the number of hits on each channel, in descending order."""
    counts = []
    remaining_hz = np.sort(centers_hz)
    while len(remaining_hz):
        stops = remaining_hz.searchsorted(remaining_hz + 1.1 * width_hz)  # the margin includes a bin at `width_hz`
        start = int(np.argmax(stops - np.arange(len(stops))))
        counts.append(int(stops[start]) - start)
        remaining_hz = np.concatenate((remaining_hz[:start], remaining_hz[stops[start] :]))
    return counts


def _check_hop_cycle(template: HopTemplate, hits: _TrackHits) -> Rejection | None:
    mode = template.variant.mode
    if mode.cycle_intervals > 2:  # a cycle of 2 means that alternate slots may be empty
        keys = hits.get_residue_keys(mode.cycle_intervals)
        is_pair = np.triu(keys[:, None] == keys, 1)
        is_same_channel = hits.find_same_channel_pairs(template)
        if np.count_nonzero(is_pair & is_same_channel) <= _MIN_CYCLE_FRACTION * np.count_nonzero(is_pair):
            return Rejection.CHANNELS
    return None


def _check_multiples(template: HopTemplate, hits: _TrackHits) -> Rejection | None:
    """Reject hits that prefer every nth slot, unless the mode's hop cycle explains that."""
    cycle = template.variant.mode.cycle_intervals
    pair_count = _count_equal_pairs(hits.segment_indices)
    max_coherence = _MAX_MULTIPLE_COHERENCE * (hits.net_count / len(hits.slot_indices)) ** 2
    for multiple in range(2, _MAX_MULTIPLE + 1):
        if cycle % multiple == 0 or (cycle > 2 and multiple % cycle == 0):
            continue
        chance = np.gcd(multiple, cycle) / multiple
        fraction = _count_equal_pairs(hits.get_residue_keys(multiple)) / pair_count
        if fraction - chance > max_coherence * (1 - chance):
            return Rejection.MULTIPLE
    return None


def _check_repetition(template: HopTemplate, hits: _TrackHits, heights: Float64) -> Rejection | None:
    """Reject hits that recur with the same noise. A hop cycle repeats their channels, but not their heights."""
    lags = hits.slot_indices[:, None] - hits.slot_indices
    is_pair = (lags > 0) & (hits.segment_indices[:, None] == hits.segment_indices)
    is_pair &= hits.find_same_channel_pairs(template)
    later, earlier = np.nonzero(is_pair & (lags == np.bincount(lags[is_pair], minlength=1).argmax()))
    if len(later) < _MIN_REPEATED_FRACTION * hits.net_count:
        return None
    is_repeated = np.median(np.abs(heights[later] - heights[earlier])) < _MAX_REPEATED_HEIGHT_DIFFERENCE
    return Rejection.REPEATED if is_repeated else None


def _count_equal_pairs(keys: Array) -> int:
    counts = np.bincount(keys)
    return int(counts @ (counts - 1)) // 2


def _check_other_phases(template: HopTemplate, errors: Float64, period: float, hit_count: int) -> Rejection | None:
    """Reject peaks that fill every slot of a divisor of `period`, or that lack the mode's second packet."""
    phases = np.sort(errors % period)

    def count_peaks(delays: Array) -> Array:
        starts, stops = (phases.searchsorted(delays + sign * template.tolerance_rows) for sign in (-1, 1))
        return stops - starts

    for divisor in range(2, _MAX_DIVISOR + 1):
        if count_peaks(period * np.arange(1, divisor) / divisor).min() > _MAX_DIVISOR_FRACTION * hit_count:
            return Rejection.DIVISOR
    if template.companion_rows:
        delays = np.array([template.companion_rows, period - template.companion_rows])  # the grid may be either's
        if count_peaks(delays).max() < _MIN_COMPANION_FRACTION * hit_count:
            return Rejection.SECOND_PACKET
    return None


def _fit_box(profile: Array, low: int, high: int, delay: int = 0) -> tuple[int, int]:
    """Return the range within `low` to `high` that, with a copy `delay` later, matches `profile` best."""
    totals = np.concatenate(([0], np.cumsum(profile[low:high] + profile[low + delay : high + delay])))
    lengths = np.arange(len(totals)) - np.arange(len(totals))[:, None]
    is_valid = (lengths > 0) & (lengths <= (delay or high))
    scores = np.where(is_valid, (totals - totals[:, None]) / np.sqrt(np.maximum(lengths, 1)), -np.inf)
    start, stop = divmod(int(np.argmax(scores)), len(totals))
    return low + start, low + stop


def _get_mean_excess(stack: Array, axis: int) -> Float64:
    sums, counts = stack.sum(axis=axis + 1)
    excess: Float64 = (sums - counts) / np.maximum(counts, 1)
    return excess


def _get_guard_level(profile: Array, start: int, stop: int, length: int) -> float:
    """Return the higher mean of `profile` before `start` and after `stop`, omitting the partly filled edges."""
    guard = max(2, round(_GUARD_FRACTION * length))
    before, after = profile[: max(0, start - 1)][-guard:], profile[stop + 1 :][:guard]
    return float(max(before.mean(), after.mean())) if len(before) and len(after) else np.inf


def _measure_packet(
    template: HopTemplate, stack: Array, period: float
) -> tuple[float, float, float, float] | Rejection:
    """Return the start in rows, duration, width and SNR of the mean packet in `stack`, if they are the mode's."""
    mode = template.variant.mode
    margin_rows, margin_bins = template.patch_margins
    delay = template.delay_rows
    time_profile = _get_mean_excess(stack[:, :, margin_bins:-margin_bins], axis=1)
    search_rows = min(template.box_rows, int(period) // 3)
    start, stop = _fit_box(
        time_profile, margin_rows - search_rows, margin_rows + template.box_rows + search_rows, delay
    )
    length = stop - start
    packet_levels = [time_profile[start + shift : stop + shift].mean() for shift in (0, delay)]
    level = np.mean(packet_levels)
    if min(packet_levels) <= _MIN_PACKET_LEVEL * level:
        return Rejection.SECOND_PACKET

    # The area over the height includes the partly filled rows at each end.
    packet = (time_profile[start - 1 : stop + 1] + time_profile[start - 1 + delay : stop + 1 + delay]) / 2
    duration_rows = packet.sum() / (packet[2:-2] if length > 2 else packet[1:-1]).mean()
    min_rows, max_rows = (duration_ms / 1e3 / template.row_s for duration_ms in mode.duration_ms)
    if not min_rows - _DURATION_TOLERANCE_ROWS <= duration_rows <= max_rows + _DURATION_TOLERANCE_ROWS:
        return Rejection.DURATION
    if _get_guard_level(time_profile, start, stop + delay, template.box_rows // 2) > _MAX_IDLE_LEVEL * level:
        return Rejection.DURATION
    for shift in (delay - round(period), round(period)):  # the last packet of the previous hop, and the next packet
        if time_profile[start + shift : stop + shift].mean() > _MAX_IDLE_LEVEL * level:
            return Rejection.HOPPING

    packet_stack = stack[:, start:stop] + stack[:, start + delay : stop + delay]
    spectrum = _get_mean_excess(packet_stack, axis=0)
    low, high = _fit_box(spectrum, 0, len(spectrum))
    snr = float(spectrum[low:high].mean())
    min_bins, max_bins = (width_hz / template.bin_hz for width_hz in mode.bandwidth)
    cell_counts = packet_stack[1].sum(axis=0)
    if (
        not min_bins - _WIDTH_TOLERANCE_BINS <= high - low <= max_bins + _WIDTH_TOLERANCE_BINS
        or _get_guard_level(spectrum, low, high, high - low) > _MAX_IDLE_LEVEL * snr
        or cell_counts[max(0, low - 2) : high + 2].min() < _MIN_UNBLANKED_FRACTION * cell_counts.max()
    ):
        return Rejection.WIDTH
    if snr > _MAX_SNR:
        return Rejection.LEVEL
    return start - margin_rows, float(duration_rows * template.row_s), (high - low) * template.bin_hz, snr
