"""Kernels on cells: the spectrogram relative to the noise floor, averaged over a few rows. A blanked cell is 0."""

import numpy as np

from dronewatch.dsp.arrays import Array, Float32, Float64, jit_kernel, jit_without_refcounts

# A tile above this wideband level contains a wide signal. Noise is four or more standard deviations below it.
_MAX_WIDEBAND_LEVEL = 1.4
# A cell above this level belongs to a strong burst. Noise reaches it in 3 cells of a million, or fewer.
_MAX_CELL_LEVEL = 5.0
_SKIRT_BINS = 5  # blanked on each side of a strong cell


@jit_kernel
def pool_rows(power: Float32, bin_powers: Float32, wideband_levels: Float32, cells: Float32) -> None:
    """Fill `cells` with the means of equal groups of the rows of `power`, and blank those under a wide signal."""
    row_count, bin_count = cells.shape
    group_size = len(power) // row_count
    tile_count = wideband_levels.shape[1]
    tile_bins = bin_count // tile_count
    gains = np.empty(bin_count, np.float32)
    for i in range(bin_count):
        gains[i] = np.float32(1 / group_size) / bin_powers[i]
    for row in range(row_count):
        target = cells[row]
        for i in range(bin_count):
            target[i] = 0
        for source_row in range(row * group_size, (row + 1) * group_size):
            source = power[source_row]
            for i in range(bin_count):
                target[i] += source[i] * gains[i]
        for tile in range(tile_count):
            level_sum = np.float32(0)
            for source_row in range(row * group_size, (row + 1) * group_size):
                level_sum += wideband_levels[np.uint64(source_row), np.uint64(tile)]
            if level_sum > _MAX_WIDEBAND_LEVEL * group_size:
                for i in range(tile * tile_bins, (tile + 1) * tile_bins):
                    target[np.uint64(i)] = 0


@jit_without_refcounts
def blank_strong_cells(cells: Float32) -> None:
    """Blank every strong cell and its neighbours in time and frequency, in place."""
    row_count, bin_count = cells.shape
    max_level = np.float32(_MAX_CELL_LEVEL)
    for row in range(row_count):
        values = cells[row]
        strong_count = np.int32(0)
        for i in range(bin_count):
            strong_count = np.int32(strong_count + np.int32(values[i] > max_level))
        if strong_count == 0:
            continue
        for i in range(bin_count):
            if values[i] > max_level:
                # Strong neighbours are retained, so that each of them blanks its own neighbours in turn.
                values[i] = 0
                for other_row in range(max(row - 1, 0), min(row + 2, row_count)):
                    neighbours = cells[other_row, max(i - _SKIRT_BINS, 0) : i + _SKIRT_BINS + 1]
                    for j in range(len(neighbours)):
                        neighbours[j] *= np.float32(neighbours[j] > max_level)


@jit_kernel
def integrate_excess(cells: Float32, integral: Float32) -> None:
    """Scale each column of `cells` to a mean of 1, in place, and fill `integral` with the summed-area table.

    `integral` has one more row and column than `cells`, which stay 0. It sums the cells minus 1, omitting blanked ones.
    """
    row_count, bin_count = cells.shape
    gains = np.zeros(bin_count, np.float32)
    column_sums = np.zeros(bin_count, np.float32)
    for row in range(row_count):
        values = cells[row]
        for i in range(bin_count):
            gains[i] += np.float32(values[i] > 0)
            column_sums[i] += values[i]
    for i in range(bin_count):
        gains[i] = gains[i] / column_sums[i] if gains[i] else 0
        column_sums[i] = 0
    for row in range(row_count):
        values = cells[row]
        for i in range(bin_count):
            values[i] *= gains[i]
            column_sums[i] += values[i] - np.float32(values[i] > 0)
        target = integral[row + 1, 1:]
        total = np.float32(0)
        for i in range(bin_count):
            total += column_sums[i]
            target[i] = total


@jit_without_refcounts
def find_box_peaks(
    integral: Float32, shape: tuple[int, int], delay_rows: int, row_step: int, threshold: float, peaks: Float64
) -> int:
    """Fill `peaks`, shape (n, 3), with the first row, first bin and sum of boxes above `threshold`. Return the count.

    The sum is that of two boxes of `shape`, `delay_rows` apart. Only maxima across frequency are listed.
    """
    box_rows, box_bins = shape
    column_count = integral.shape[1] - box_bins
    threshold32 = np.float32(threshold)
    peak_count = 0
    for step_index in range((len(integral) - box_rows - delay_rows + row_step - 1) // row_step):
        row = step_index * row_step
        a, b = integral[row], integral[row + box_rows]
        c, d = integral[row + delay_rows], integral[row + delay_rows + box_rows]
        high_a, high_b, high_c, high_d = a[box_bins:], b[box_bins:], c[box_bins:], d[box_bins:]
        above_count = np.int32(0)
        for i in range(column_count):
            total = high_b[i] - high_a[i] + high_d[i] - high_c[i] - (b[i] - a[i] + d[i] - c[i])
            above_count = np.int32(above_count + np.int32(total > threshold32))
        if above_count == 0:
            continue
        previous_bin = -box_bins
        for i in range(column_count):
            total = high_b[i] - high_a[i] + high_d[i] - high_c[i] - (b[i] - a[i] + d[i] - c[i])
            if total <= threshold32:
                continue
            if i - previous_bin >= box_bins:
                if peak_count == len(peaks):
                    return peak_count
                peak_count += 1
            elif total <= peaks[peak_count - 1, 2]:
                continue
            previous_bin = i
            peaks[peak_count - 1, 0] = row
            peaks[peak_count - 1, 1] = i
            peaks[peak_count - 1, 2] = total
    return peak_count


@jit_kernel
def find_local_maxima(peaks: Float64, row_radius: int, bin_radius: int) -> Array:
    """Return a mask of the `peaks`, which are in order of row, that have no higher peak within the radii."""
    is_maximum = np.ones(len(peaks), np.bool_)
    for i in range(len(peaks)):
        for j in range(i + 1, len(peaks)):
            if peaks[j, 0] - peaks[i, 0] > row_radius:
                break
            if abs(peaks[j, 1] - peaks[i, 1]) <= bin_radius:
                is_maximum[j if peaks[j, 2] <= peaks[i, 2] else i] = False
    return is_maximum


@jit_kernel
def fold_times(
    times: Float64, weights: Float64, periods: Float64, phase_count: int, radius: int
) -> tuple[float, float]:
    """Return the period, and the phase as a fraction of it, at which `times` have the most weight.

    Phases are counted in `phase_count` bins, and smoothed with a triangle that falls to zero `radius` bins away.
    """
    histogram = np.empty(phase_count)
    best_score, best_period, best_phase = -1.0, 0.0, 0.0
    for period in periods:
        for i in range(phase_count):
            histogram[i] = 0
        for i in range(len(times)):
            histogram[int(np.floor(times[i] / period * phase_count)) % phase_count] += weights[i]
        for i in range(phase_count):
            score = 0.0
            for shift in range(1 - radius, radius):
                score += (radius - abs(shift)) * histogram[(i + shift) % phase_count]
            if score > best_score:
                best_score, best_period, best_phase = score, period, (i + 0.5) / phase_count
    return best_period, best_phase


@jit_without_refcounts
def stack_patches(cells: Float32, first_rows: Array, first_bins: Array, stack: Float32) -> None:
    """Add patches of `cells` to `stack`, shape (2, rows, bins): their sums, and the counts of cells not blanked."""
    _, patch_rows, patch_bins = stack.shape
    for index in range(len(first_rows)):
        first_row, first_bin = first_rows[index], first_bins[index]
        skipped_bins = max(0, -first_bin)
        for row in range(max(0, -first_row), min(patch_rows, len(cells) - first_row)):
            values = cells[first_row + row, first_bin + skipped_bins : first_bin + patch_bins]
            sums, counts = stack[0, row, skipped_bins:], stack[1, row, skipped_bins:]
            for i in range(len(values)):
                sums[i] += values[i]
                counts[i] += np.float32(values[i] > 0)
