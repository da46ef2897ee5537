"""The hot loops of the stream search. Levels are relative to the noise, and scores in its standard deviations."""

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, jit_kernel, jit_without_refcounts
from dronewatch.rf.segmentation.noise_measurement import select_order_statistic

STEP_ROWS = 4  # of the spectrogram, from one box to the next
# A tile of noise exceeds this level with a probability below 1e-3. A stronger one contains another signal.
_STRONG_TILE_LEVEL = 2.5
_TILE_DEVIATION = 0.35  # of the level of one tile of noise: 8 bins of 2 Hann frames
# Scores are measured from their lower quartile, which removes an error in the noise floor. In noise it is this.
_NOISE_QUARTILE = -0.67
_QUARTILE_OFFSET = 100.0  # select_order_statistic requires values that are not negative
# The score of another signal is limited to this. The ratios are to the whole band's score, and the margin is for noise.
_MAX_MISMATCH_SCORE = 2.0
_MAX_FLANK_RATIO = 0.2  # a flank of the band has 0 for DroneID, and 0.5 for a wider signal
_MIN_HALF_RATIO = 0.45  # each half of the band has 0.7 for DroneID, and one has 0 for a narrower signal
_MISMATCH_MARGIN = 1.5
_FLANK_GAP_TILES = 1
_FLANK_TILES = 4

# The power of the sum of two adjacent samples of noise that fills 90% of the sample rate.
_PAIR_POWER = 2.22
_NEIGHBOUR_RADIUS = 128  # in samples, which is most of the duration of the filtered part of the chirp


@jit_kernel
def compute_window_scores(tiles: Float32, bands: Array, first_rows: Array, lead: int, trail: int) -> Float32:
    """Return the highest peak of excess energy, shape (bands, windows), of the boxes around the rows of each window.

    `tiles` has shape (rows, tiles). A row of `bands` is a first tile and the tile after the last. A window extends
    from one of `first_rows` to the next, and a box from `lead` steps before a row to `trail` steps after it.
    """
    excesses, counts = _sum_weak_tiles(tiles)
    window_scores = np.zeros((len(bands), len(first_rows)), np.float32)
    for band in range(len(bands)):
        low, high = bands[band, 0], bands[band, 1]
        below, above = low - _FLANK_GAP_TILES, high + _FLANK_GAP_TILES
        scores = _score_boxes(excesses, counts, low, high, lead, trail)
        lower_half = _score_boxes(excesses, counts, low, (low + high) // 2, lead, trail)
        upper_half = _score_boxes(excesses, counts, (low + high) // 2, high, lead, trail)
        lower_flank = _score_boxes(excesses, counts, below - _FLANK_TILES, below, lead, trail)
        upper_flank = _score_boxes(excesses, counts, above, above + _FLANK_TILES, lead, trail)
        window = 0
        for step in range(max(0, first_rows[0]) // STEP_ROWS, len(scores)):
            while window + 1 < len(first_rows) and step * STEP_ROWS >= first_rows[window + 1]:
                window += 1
            score = float(scores[step])
            is_peak = True
            for other in range(max(0, step - lead), min(len(scores), step + lead + 1)):
                is_peak &= scores[other] <= score
            is_wider = max(lower_flank[step], upper_flank[step]) > _MAX_FLANK_RATIO * score + _MISMATCH_MARGIN
            is_narrower = min(lower_half[step], upper_half[step]) < _MIN_HALF_RATIO * score - _MISMATCH_MARGIN
            if is_wider or is_narrower or not is_peak:
                score = min(score, _MAX_MISMATCH_SCORE)
            window_scores[band, window] = max(window_scores[band, window], score)
    return window_scores


@jit_kernel
def _sum_weak_tiles(tiles: Float32) -> tuple[Float32, Float32]:
    """Return the excess level and the number, shape (steps, tiles), of the tiles that are not beside a strong one."""
    row_count, tile_count = tiles.shape
    levels = tiles.reshape(-1)
    masks = np.zeros(len(levels), np.float32)
    previous_row, next_row = levels[0:], levels[2 * tile_count :]
    lower, middle, upper = levels[tile_count - 1 :], levels[tile_count:], levels[tile_count + 1 :]
    middle_masks = masks[tile_count:]
    for i in range(len(next_row)):
        peak = max(max(previous_row[i], next_row[i]), max(max(lower[i], upper[i]), middle[i]))
        middle_masks[i] = peak < _STRONG_TILE_LEVEL
    excesses = np.zeros((row_count // STEP_ROWS + 1, tile_count), np.float32)
    counts = np.zeros((row_count // STEP_ROWS + 1, tile_count), np.float32)
    for row in range(row_count):
        step, first = np.uint64(row // STEP_ROWS), np.uint64(row * tile_count)
        for tile in range(np.uint64(tile_count)):
            excesses[step, tile] += masks[first + tile] * (levels[first + tile] - np.float32(1))
            counts[step, tile] += masks[first + tile]
    return excesses, counts


@jit_kernel
def _score_boxes(excesses: Float32, counts: Float32, first_tile: int, stop_tile: int, lead: int, trail: int) -> Float32:
    """Return the score of the box around each step, in those of the tiles that exist."""
    step_count, tile_count = excesses.shape
    excess_sums = np.zeros(step_count + 1, np.float32)
    count_sums = np.zeros(step_count + 1, np.float32)
    for step in range(step_count):
        excess = count = np.float32(0)
        for tile in range(max(0, first_tile), min(tile_count, stop_tile)):
            excess += excesses[step, np.uint64(tile)]
            count += counts[step, np.uint64(tile)]
        excess_sums[step + 1] = excess_sums[step] + excess
        count_sums[step + 1] = count_sums[step] + count
    scores = np.empty(step_count, np.float32)
    for step in range(step_count):
        start, stop = max(0, step - lead), min(step_count, step + trail)
        deviation = np.float32(_TILE_DEVIATION) * np.sqrt(count_sums[stop] - count_sums[start] + np.float32(1))
        scores[step] = max(0, (excess_sums[stop] - excess_sums[start]) / deviation + _QUARTILE_OFFSET)
    bias = np.float32(select_order_statistic(scores, step_count // 4) - _NOISE_QUARTILE)
    for step in range(step_count):
        scores[step] -= bias
    return scores


@jit_without_refcounts
def find_highest_peak(values: Complex64, min_power: float) -> tuple[float, float]:
    """Return the power of the highest peak above `min_power` and its index, to half a sample, or zeros without one.

    The power is relative to the mean of the peak's neighbours, or to 1 if that is higher.
    """
    best_power = best_index = 0.0
    for index in range(1, len(values) - 1):
        value = values[index]
        power = value.real**2 + value.imag**2
        if power < min_power / 2:
            continue
        shift = 0.0
        for step in (-1, 1):
            pair = value + values[index + step]
            pair_power = (pair.real**2 + pair.imag**2) / np.float32(_PAIR_POWER)
            if pair_power > power:
                power, shift = pair_power, step / 2
        if power <= max(min_power, best_power):
            continue
        start, stop = max(0, index - _NEIGHBOUR_RADIUS), min(len(values), index + _NEIGHBOUR_RADIUS)
        energy = np.float32(0)
        for neighbour in values[start:stop]:
            energy += neighbour.real**2 + neighbour.imag**2
        relative_power = power / max(1.0, (energy - power) / (stop - start))
        if relative_power > max(min_power, best_power):
            best_power, best_index = relative_power, index + shift
    return best_power, best_index
