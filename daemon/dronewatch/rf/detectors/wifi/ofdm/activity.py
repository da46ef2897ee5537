"""The rows of the spectrogram in which a 20 MHz channel is occupied, which are the only ones searched."""

from functools import lru_cache

import numpy as np

from dronewatch.dsp.arrays import Array, Float32, jit_kernel, jit_without_refcounts
from dronewatch.dsp.stft import StftGeometry
from dronewatch.rf.segmentation.tiles import TILE_BINS

# A wideband level is the median of about 5 MHz, so the levels at these offsets from its centre cover a channel.
_LEVEL_OFFSETS_HZ = np.array([-5.5e6, 0, 5.5e6])
_MEDIAN_RADIUS_TILES = 4
# Their mean is 1 in noise, with a standard deviation of 0.1, and 2 for a frame at -1 dB.
_MIN_ACTIVE_LEVEL = 1.5
# A frame's first rows may be only partly filled, so its preamble is up to this many rows before the first active one.
LEAD_ROWS = 2
# At a frame's start, both outer levels rise by this ratio within LEAD_ROWS. In noise, one row in 50,000 does.
_MIN_ONSET_RATIO = 1.6
# A channel is masked if the power outside it exceeds the noise there by this multiple of the power inside it.
_MIN_MASKING_RATIO = 0.3
# The masking signal precedes the onset, and so is not the frame itself, if it then has this fraction of its power.
_MIN_LEAD_FRACTION = 0.6
_CACHED_TUNING_COUNT = 128


@lru_cache(_CACHED_TUNING_COUNT)
def get_level_tiles(geometry: StftGeometry, offsets_hz: tuple[float, ...]) -> Array:
    """Return the lower, middle and upper tile, shape (channels, 3), of the channels at `offsets_hz`."""
    tile_count = geometry.bin_count // TILE_BINS
    tiles = (np.add.outer(offsets_hz, _LEVEL_OFFSETS_HZ) / geometry.sample_rate + 0.5) * tile_count
    clipped: Array = np.clip(tiles, _MEDIAN_RADIUS_TILES, tile_count - 1 - _MEDIAN_RADIUS_TILES)
    return clipped.astype(np.int64)


@jit_kernel
def find_activity(
    levels: Float32, power: Float32, noise_powers: Float32, tiles: Array, origin_row: int, max_onset_count: int
) -> tuple[Array, Array]:
    """Return the ranges of rows, shape (n, 2), that may hold a preamble, and the masked onsets, shape (m, 2).

    A masked onset is the row and the channel index at which a frame starts while a signal outside that channel is
    strong enough to hide its preamble from a search of the whole passband. `levels` and `power` start at `origin_row`.
    """
    row_count = len(levels)
    ranges = np.empty((row_count, 2), np.int64)
    onsets = np.empty((max_onset_count, 2), np.int64)
    range_count = onset_count = 0
    for row in range(row_count):
        is_active = False
        for channel in range(len(tiles)):
            lower, upper = levels[row, tiles[channel, 0]], levels[row, tiles[channel, 2]]
            if lower + levels[row, tiles[channel, 1]] + upper < 3 * _MIN_ACTIVE_LEVEL:
                continue
            is_active = True
            lead_row = row - LEAD_ROWS
            if (
                onset_count < max_onset_count
                and lead_row >= 0
                and lower > _MIN_ONSET_RATIO * levels[lead_row, tiles[channel, 0]]
                and upper > _MIN_ONSET_RATIO * levels[lead_row, tiles[channel, 2]]
                and not _has_onset(onsets[:onset_count], origin_row + row - 1, channel)
                and _is_masked(power[lead_row], power[row], noise_powers, tiles[channel])
            ):
                onsets[onset_count, 0] = origin_row + row
                onsets[onset_count, 1] = channel
                onset_count += 1
        if is_active:
            if range_count == 0 or origin_row + row - LEAD_ROWS > ranges[range_count - 1, 1]:
                ranges[range_count, 0] = origin_row + row - LEAD_ROWS
                range_count += 1
            ranges[range_count - 1, 1] = origin_row + row + 1
    return ranges[:range_count], onsets[:onset_count]


@jit_kernel
def select_sample_ranges(ranges: Array, first_row: int, stop_row: int, row_samples: int) -> Array:
    """Return the parts of `ranges` of rows from `first_row` to `stop_row`, in samples from the start of the first."""
    selected = np.empty(ranges.shape, np.int64)
    count = 0
    for index in range(len(ranges)):
        start, stop = max(ranges[index, 0], first_row), min(ranges[index, 1], stop_row)
        if start < stop:
            selected[count, 0] = (start - first_row) * row_samples
            selected[count, 1] = (stop - first_row) * row_samples
            count += 1
    return selected[:count]


@jit_without_refcounts
def _has_onset(onsets: Array, row: int, channel: int) -> bool:
    index = len(onsets) - 1
    while index >= 0 and onsets[index, 0] >= row:
        if onsets[index, 1] == channel:
            return True
        index -= 1
    return False


@jit_without_refcounts
def _is_masked(lead_power: Float32, onset_power: Float32, noise_powers: Float32, tiles: Array) -> bool:
    """Return whether there is a strong signal outside the channel of `tiles`, both before the onset and at it."""
    first_bin = TILE_BINS * (tiles[0] - _MEDIAN_RADIUS_TILES)
    stop_bin = TILE_BINS * (tiles[2] + _MEDIAN_RADIUS_TILES + 1)
    inside_power = lead_excess = onset_excess = np.float32(0)
    for i in range(len(noise_powers)):
        inside_weight = np.float32((first_bin <= i) & (i < stop_bin))
        inside_power += inside_weight * onset_power[i]
        lead_excess += (np.float32(1) - inside_weight) * (lead_power[i] - noise_powers[i])
        onset_excess += (np.float32(1) - inside_weight) * (onset_power[i] - noise_powers[i])
    return bool(onset_excess > _MIN_MASKING_RATIO * inside_power and lead_excess > _MIN_LEAD_FRACTION * onset_excess)
