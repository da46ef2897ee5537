"""Search of the spectrogram for the starts of narrow signals on the 2 MHz channel grid.

The segmenter's bursts are not used: their starts are imprecise at the SNR at which Coded packets decode, and they merge
with signals that are beside them. A band is 0.8 MHz of the spectrogram; there is one on each channel, and one on either
side, which is a flank.
"""

import numpy as np

from dronewatch.dsp.arrays import Array, Float32, jit_kernel, jit_without_refcounts

BAND_WIDTH_HZ = 0.8e6
# An onset is a rise between the mean logarithms of the level in these two windows. The later one fits in the shortest
# Remote ID packet, and the earlier one in the space between two packets.
AFTER_WINDOW_S = 300e-6
BEFORE_WINDOW_S = 150e-6
# The kinds of onset: a narrow signal whose row is certain, one whose row is not, and one beside another signal.
SHARP, WEAK, BESIDE = range(3)

# In noise the rise has a standard deviation of 0.15. A packet at -1 dB gives 0.65.
_MIN_RISE = 0.4
_MIN_SHARP_RISE = 1.8  # 6 dB, at which noise no longer moves the onset to another row
# The last third of the later window must have this fraction of the rise, which excludes polls and acknowledgements.
_MIN_SUSTAINED_FRACTION = 0.4
# The weaker flank measures a wide signal on the channel, except for this fraction of the channel's power, which is the
# most that a packet with a carrier error leaks into it.
_FLANK_LEAKAGE = 0.04
# A narrow signal exceeds both flanks by the first ratio, which is three standard deviations of noise. Its excess over
# the noise is the second ratio times theirs, which the multipath ripple of a wide signal seldom is.
_MIN_FLANK_RATIO = 1.4
_MIN_FLANK_EXCESS_RATIO = 3.0
# A signal beside another must be narrow only on one side. To be more than the other's leakage, it must have this
# fraction of the stronger flank's power, raise the channel's power by this ratio, and start at a different time.
_MIN_STRONG_FLANK_FRACTION = 0.1
_MIN_POWER_STEP_RATIO = 2.0
_SIMULTANEOUS_ROWS = 3
_QUIET_FLANK_FRACTION = 0.2  # of its mean; a signal's own fluctuation is less
# A channel is searched only if the mean of this many rows, spread over the later window, exceeds the noise by this
# ratio somewhere. Noise does so in a few percent of the epochs. A packet that decodes does so at once or, if it is
# Coded and weak, within a small part of its length.
_PROBE_ROW_COUNT = 4
_MIN_PROBE_LEVEL = 1.75
_MIN_LEVEL = 0.25  # bounds the logarithm in silence
# The bits of a float32, as an integer, are its logarithm to within 0.06, which is much faster to compute.
_FLOAT_ONE_BITS = 0x3F800000
_LOG_PER_FLOAT_BIT = np.log(2) / (1 << 23)


@jit_kernel
def find_onsets(
    power: Float32, band_bins: Array, floor_powers: Float32, first_row: int, stop_row: int, before: int, after: int
) -> Array:
    """Return each onset's row, channel, kind and noise power per cell, shape (onsets, 4).

    `band_bins`, shape (2 channels + 1, bins), lists the bins of each band in order of frequency. `before` and `after`
    are the windows in rows. Rises from `first_row` to `stop_row` are reported; their windows must end within `power`.
    """
    row_count = len(power)
    channel_count = len(band_bins) // 2
    band_noises = np.empty((len(band_bins), 1), np.float32)
    _sum_bands(floor_powers.reshape(1, -1), 1, band_bins, np.ones(len(band_bins), np.bool_), band_noises)
    noises = np.empty(channel_count, np.float32)
    for channel in range(channel_count):
        # The median ignores a signal that has raised the floor of one band, and the edge of the passband.
        first, second, third = (
            band_noises[2 * channel, 0],
            band_noises[2 * channel + 1, 0],
            band_noises[2 * channel + 2, 0],
        )
        noises[channel] = max(min(first, second), min(max(first, second), third))
    is_active = _find_active_bands(power, band_bins, noises, (after + 1) // _PROBE_ROW_COUNT or 1)
    band_powers = np.empty((len(band_bins), row_count), np.float32)
    _sum_bands(power, 1, band_bins, is_active, band_powers)
    levels = np.empty(row_count, np.float32)
    level_bits = levels.view(np.int32)
    log_sums = np.zeros(before + row_count + 1, np.float32)  # cumulative, after `before` rows at the noise floor
    rises = np.empty(row_count - after + 1, np.float32)
    onsets = np.empty((channel_count * (row_count // before + 1), 4))
    onset_count = 0
    for channel in range(channel_count):
        if not is_active[2 * channel + 1]:
            continue
        lower, center, upper = band_powers[2 * channel], band_powers[2 * channel + 1], band_powers[2 * channel + 2]
        noise = noises[channel]
        for row in range(row_count):
            background = max(noise, min(lower[row], upper[row]) - np.float32(_FLANK_LEAKAGE) * center[row])
            levels[row] = max(center[row] / background, np.float32(_MIN_LEVEL))
        sums = log_sums[before:]
        total = 0
        for row in range(row_count):
            total += level_bits[row] - _FLOAT_ONE_BITS
            sums[row + 1] = total * _LOG_PER_FLOAT_BIT
        later_sums = sums[after:]
        for row in range(len(rises)):
            after_mean = (later_sums[row] - sums[row]) * np.float32(1 / after)
            rises[row] = after_mean - (sums[row] - log_sums[row]) * np.float32(1 / before)

        for peak in range(first_row, stop_row):
            if rises[np.uint64(peak)] < _MIN_RISE or not _is_peak(rises, peak, before):
                continue
            base = (sums[peak] - log_sums[peak]) / before
            start = _locate_step(sums, peak, before, after, base + rises[peak] / 2)
            stop = min(start + after, row_count)
            tail = max(1, after // 3)
            if (sums[stop] - sums[stop - tail]) / tail - base < _MIN_SUSTAINED_FRACTION * rises[peak]:
                continue
            center_mean = _compute_mean(center, start, stop)
            lower_mean, upper_mean = _compute_mean(lower, start, stop), _compute_mean(upper, start, stop)
            if _exceeds_flank(center_mean, max(lower_mean, upper_mean), noise):
                kind = SHARP if rises[peak] > _MIN_SHARP_RISE else WEAK
            elif _exceeds_flank(center_mean, min(lower_mean, upper_mean), noise) and _is_independent(
                center, lower if lower_mean > upper_mean else upper, start, stop, before
            ):
                kind = BESIDE
            else:
                continue
            onsets[onset_count, 0] = start
            onsets[onset_count, 1] = channel
            onsets[onset_count, 2] = kind
            onsets[onset_count, 3] = noise / band_bins.shape[1]
            onset_count += 1
    return onsets[:onset_count]


@jit_kernel
def _find_active_bands(power: Float32, band_bins: Array, noises: Float32, row_step: int) -> Array:
    """Return a mask of the channels in which every `row_step`-th row shows a signal, and of their flanks."""
    is_center = np.zeros(len(band_bins), np.bool_)
    is_center[1::2] = True
    band_powers = np.empty((len(band_bins), len(power) // row_step), np.float32)
    _sum_bands(power, row_step, band_bins, is_center, band_powers)
    is_active = np.zeros(len(band_bins), np.bool_)
    for channel in range(len(noises)):
        center = band_powers[2 * channel + 1]
        threshold = np.float32(_PROBE_ROW_COUNT * _MIN_PROBE_LEVEL) * noises[channel]
        hit_count = 0
        for row in range(len(center) - _PROBE_ROW_COUNT + 1):
            total = np.float32(0)
            for i in range(_PROBE_ROW_COUNT):
                total += center[row + i]
            hit_count += total > threshold
        if hit_count:
            is_active[2 * channel : 2 * channel + 3] = True
    return is_active


@jit_without_refcounts
def _sum_bands(power: Float32, row_step: int, band_bins: Array, is_selected: Array, sums: Float32) -> None:
    """Fill the selected rows of `sums`, shape (bands, rows), from every `row_step`-th row of `power`.

    Four rows share each loop, because a band has too few bins to vectorise.
    """
    last = sums.shape[1] - 1
    for first in range(0, last + 1, 4):
        index_1, index_2, index_3 = min(first + 1, last), min(first + 2, last), min(first + 3, last)
        row_0, row_1 = power[first * row_step], power[index_1 * row_step]
        row_2, row_3 = power[index_2 * row_step], power[index_3 * row_step]
        for band in range(len(band_bins)):
            if not is_selected[band]:
                continue
            sum_0 = sum_1 = sum_2 = sum_3 = np.float32(0)
            for i in range(band_bins.shape[1]):
                column = band_bins[band, i]
                sum_0 += row_0[column]
                sum_1 += row_1[column]
                sum_2 += row_2[column]
                sum_3 += row_3[column]
            out = sums[band]
            out[first], out[index_1], out[index_2], out[index_3] = sum_0, sum_1, sum_2, sum_3


@jit_without_refcounts
def _compute_mean(values: Float32, start: int, stop: int) -> float:
    """Return the mean from `start` to `stop`, of those that exist, or 0 if there are none."""
    part = values[max(start, 0) : max(stop, 0)]
    total = 0.0
    for value in part:
        total += value
    return total / max(len(part), 1)


@jit_without_refcounts
def _exceeds_flank(center: float, flank: float, noise: float) -> bool:
    return center > _MIN_FLANK_RATIO * flank and center - noise > _MIN_FLANK_EXCESS_RATIO * (flank - noise)


@jit_without_refcounts
def _is_independent(center: Float32, flank: Float32, start: int, stop: int, before: int) -> bool:
    """Return whether the signal in `center` from `start` to `stop` is more than the leakage of that in `flank`."""
    center_mean = _compute_mean(center, start, stop)
    flank_mean = _compute_mean(flank, start, stop)
    if center_mean < _MIN_POWER_STEP_RATIO * _compute_mean(center, start - before, start):
        return False
    if center_mean < _MIN_STRONG_FLANK_FRACTION * flank_mean:
        return False
    # Leakage is proportional to the flank, so it is absent in every row in which the flank is weak.
    quiet_before_count = quiet_after_count = 0
    quiet_after_sum = 0.0
    for row in range(max(0, start - _SIMULTANEOUS_ROWS), stop):
        if flank[row] < _QUIET_FLANK_FRACTION * flank_mean:
            quiet_before_count += row <= start
            quiet_after_count += row > start
            quiet_after_sum += center[row] * (row > start)
    if quiet_after_count:
        return quiet_after_sum / quiet_after_count > center_mean / _MIN_POWER_STEP_RATIO
    return quiet_before_count == 0


@jit_without_refcounts
def _is_peak(values: Float32, index: int, radius: int) -> bool:
    """Return whether `values[index]` is the first of the greatest values within `radius`."""
    for other in range(max(0, index - radius), min(len(values), index + radius + 1)):
        if values[other] > values[index] or (other < index and values[other] == values[index]):
            return False
    return True


@jit_without_refcounts
def _locate_step(sums: Float32, peak: int, before: int, after: int, midpoint: float) -> int:
    """Return the most likely row near `peak` at which values step across `midpoint`, given their cumulative `sums`."""
    best_row = peak
    for row in range(max(0, peak - before), peak + min(before + 1, after)):
        if sums[row] - midpoint * row < sums[best_row] - midpoint * best_row:
            best_row = row
    return best_row
