"""The choice, from the spectrogram, of the times and channels at which to test for the Barker code.

A *probe* is needed only where a signal that is long enough for a relevant frame may just have started.
"""

import numpy as np

from dronewatch.dsp.arrays import Array, Float32, jit_kernel, jit_without_refcounts

# A channel's level in one row of the spectrogram, relative to the noise floor. In noise it has a standard deviation
# of 0.08, and a frame at -6 dB in 20 MHz gives 1.4.
_MIN_LEVEL = 1.22
# Above this level, at 5 dB in 20 MHz, a short probe is sufficient. A long probe still fits in one row.
_STRONG_LEVEL = 6
LONG_PROBE_SYMBOLS = 12
SHORT_PROBE_SYMBOLS = 4
# The noise floor includes a signal that is present for most of an epoch. Levels are therefore relative to the signal's
# gaps if a channel's lowest level is below this one, which noise rarely reaches, and are raised at most twofold.
_MIN_NOISE_LEVEL = 0.7
_MIN_IDLE_LEVEL = 0.5
_IDLE_ROW_STRIDE = 3
# A frame raises the level of an adjacent channel by 0.55 times as much as its own, and in multipath by up to 1.2 times.
_MAX_NEIGHBOUR_RATIO = 1.5
# A frame starts with a change in the level by more than this ratio. A gap of 10 us between equal frames gives 1.6.
_MIN_LEVEL_CHANGE = 1.3
# A signal is too short unless it lasts this long. It continues while its level is above this fraction of its level at
# the probe, which a frame's fluctuation does not reach.
MIN_DURATION_S = 310e-6
_MIN_LEVEL_FRACTION = 0.5


@jit_kernel
def plan_probes(
    levels: Float32,
    tile_ranges: Array,
    first_row: int,
    row_stride: int,
    min_row_count: int,
    forced_row_count: int,
    out: Array,
) -> int:
    """Fill rows of `out` with a probe's row and its number of symbols for each channel, and return their count.

    `levels` has shape (rows, tiles), and every `row_stride`-th row from `first_row` is considered. `tile_ranges`, shape
    (channels, 3), has each channel's first tile, the tile after its last, and its width if none were out of range.
    In the first `forced_row_count` rows, every channel is probed whatever its level.
    """
    channel_count = len(tile_ranges)
    idle_levels = np.empty(channel_count)
    for channel in range(channel_count):
        min_level = _MIN_NOISE_LEVEL
        for row in range(0, len(levels), _IDLE_ROW_STRIDE):
            min_level = min(min_level, _measure_level(levels, row, tile_ranges[channel]))
        idle_levels[channel] = max(min_level / _MIN_NOISE_LEVEL, _MIN_IDLE_LEVEL)
    row_levels = np.empty(channel_count)
    probe_count = 0
    for row in range(first_row, len(levels), row_stride):
        for channel in range(channel_count):
            row_levels[channel] = _measure_level(levels, row, tile_ranges[channel]) / idle_levels[channel]
        is_probed = False
        for channel in range(channel_count):
            level = row_levels[channel]
            neighbour_level = max(row_levels[max(channel - 1, 0)], row_levels[min(channel + 1, channel_count - 1)])
            symbol_count = 0
            if row < forced_row_count:
                symbol_count = LONG_PROBE_SYMBOLS
            elif level > _MIN_LEVEL and neighbour_level - 1 < _MAX_NEIGHBOUR_RATIO * (level - 1):
                # A strong signal gets one probe after each change in its level, and a weak one two.
                is_strong = level > _STRONG_LEVEL
                recent_row = row - (1 if is_strong else 2) * row_stride - 1
                if _is_new_and_sustained(levels, row, tile_ranges[channel], recent_row, min_row_count):
                    symbol_count = SHORT_PROBE_SYMBOLS if is_strong else LONG_PROBE_SYMBOLS
            is_probed |= symbol_count > 0
            out[probe_count, 1 + channel] = symbol_count
        out[probe_count, 0] = row
        probe_count += is_probed
    return probe_count


@jit_without_refcounts
def _measure_level(levels: Float32, row: int, tile_range: Array) -> float:
    """Return a channel's mean level in `row`. The part that is outside the passband counts as noise."""
    total = np.float32(0)
    for tile in range(np.uint64(tile_range[0]), np.uint64(tile_range[1])):
        total += levels[np.uint64(row), tile]
    return float(1 + (total - (tile_range[1] - tile_range[0])) / tile_range[2])


@jit_without_refcounts
def _is_new_and_sustained(levels: Float32, row: int, tile_range: Array, recent_row: int, min_row_count: int) -> bool:
    """Return whether the level in `row` has changed since `recent_row`, and lasts for `min_row_count` rows.

    Beyond the ends of `levels`, a signal is assumed both to change and to continue.
    """
    level = _measure_level(levels, row, tile_range)
    while 0 <= recent_row < row:
        if not 1 / _MIN_LEVEL_CHANGE < _measure_level(levels, recent_row, tile_range) / level < _MIN_LEVEL_CHANGE:
            break
        recent_row += 1
    if recent_row == row:
        return False
    row_count = 1
    for direction in (1, -1):
        other_row = row + direction
        while row_count < min_row_count:
            if not 0 <= other_row < len(levels):
                return True
            if _measure_level(levels, other_row, tile_range) < _MIN_LEVEL_FRACTION * level:
                break
            row_count += 1
            other_row += direction
    return row_count >= min_row_count
