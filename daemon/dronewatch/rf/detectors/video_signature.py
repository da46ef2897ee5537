"""The features of a raster that FM video has, and that other signals at its line rate lack.

FM video is one tone at a time. In each line the tone is at the sync frequency for 4.7 us, then at the blanking
frequency for the back porch, and then beyond that for the picture. Each statistic is a difference between phases of
the line, normalised by its own variation between groups of lines, so no noise level is assumed.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Float32
from dronewatch.rf.detectors.video_raster import PHASE_COUNT, RATE_CORRECTIONS_HZ, Raster, align_gaps

# Significances are in standard deviations of a normal variable. At this one, noise passes one of the 560,000
# hypotheses of a raster of 12 MHz with a probability below 2e-4.
_MIN_SIGNIFICANCE = 6.5
_MIN_SECONDARY_SIGNIFICANCE = 4.0  # of the features that are tested at the phase that the first one gives
# A slice has 7,200 hypotheses, and must pass three tests. Noise passes them all with a probability below 1e-5.
_MIN_GAP_SIGNIFICANCE = 4.5
_MIN_EXCLUSION_SIGNIFICANCE = 3.0

# A position is 1/64 of a line, or 1 us. Delays are in positions, from the centre of the sync pulse.
_POSITION_COUNT = 64
_WINDOW_RADIUS = 2.2  # of the triangular window that averages the frames around a position
_PORCH_DELAY = 5
_MAX_PROPOSAL_COUNT = 3  # the back porch and the edge of the picture are pulses too

# Sync and blanking are 0.3 of the swing from sync tip to white apart, and swings are 2 to 10 MHz.
_SYNC_FRACTION = 0.3
_SYNC_STEP_RANGE_HZ = (0.55e6, 3.1e6)
_MEAN_LEVEL = 0.55  # of a typical picture, as a fraction of the swing
_WIDTH_TO_SWING = 1.15
# The largest variation of any bin over the power of the weaker of the two tones. Multipath raises it from 1.
# Television's colour burst is 20 dB below its sync pulse.
_MAX_TONE_RATIO = 7.0
# The following are relative to the sync pulse's power. Outside the pulse, FM video leaves this many bins on each side
# of the sync frequency empty; a slow chirp crosses them, and television's vision carrier stays on.
_GUARD_BINS = 2
_MAX_GUARD_POWER = 0.35
_MAX_CARRIER_POWER = 0.5
# A tone has under 0.1 of its power just beyond the guard bins. A wideband pulse has 1.
_MAX_SIDEBAND_POWER = 0.35
_MAX_PORCH_SIDEBAND_POWER = 0.5  # relative to the back porch's power
# The change in the balance of the adjacent bins during the pulse: 0 for a tone, and over 1 for a fast chirp.
_MAX_TILT = 0.45
_MAX_PORCH_TILT = 0.6  # relative to the back porch's power; a chirp that reverses has no tilt at its apex
# The power halfway between the two tones, relative to the back porch's. Video steps over it, and a chirp has about 1.
_MAX_TRANSITION_POWER = 0.65
# The pulse's area over its height, in positions: 4.6 for a sync pulse, and about 3.3 for an impulse.
_PULSE_WIDTH_RANGE = (3.7, 6.5)
_PULSE_CAPTURE = 0.8  # the fraction of the carrier's power that the window at the sync pulse's centre measures

# The following are relative to the mean power of the picture in a slice.
_GAP_DELAYS = range(6)  # with the window's own width, most of the 11 us of horizontal blanking
_VERTICAL_GAP_GROUPS = 4  # vertical blanking lasts at least 20 lines
_MAX_GAP_POWER = 0.4
# Television's vision carrier has nearly all of a slice's variation in this many bins. A picture is spread over more.
_CARRIER_BINS = 3
_MAX_CARRIER_FRACTION = 0.75
# Bins this far apart share neither noise nor a tone.
_MIN_EXCLUSIVE_BINS = 4
# The negative covariance of such bins over the product of their means. It is up to 1 for one tone that follows a
# picture, and at most 0 for amplitude modulation and for a signal that is the same in every line.
_EXCLUSION_RANGE = (0.15, 1.2)
_NOISE_PERCENTILE = 25  # of the bins' lowest levels
_DEVIATION_TO_MEDIAN_STEP = 1.05  # a normal variable's, over the median absolute difference of two of its values


class VideoMatch(NamedTuple):
    line_rate_hz: float
    offset_hz: float
    width_hz: float
    snr: float  # linear, in `width_hz`
    significance: float
    noise_probability: float  # an upper bound on the probability that a raster of noise has this significance
    has_sync: bool  # False for a slice, whose offset, width and SNR are those of the part in the passband


def match_sync_pulses(raster: Raster) -> VideoMatch | None:
    """Return the video whose sync pulses and back porches are both in `raster`, if any. Its edges must be aligned."""
    levels = _create_windows() @ raster.powers.mean(axis=0)  # shape (positions, bins)
    for position, sync_bin, porch_bin in _propose_sync_pulses(levels, raster.offsets_hz):
        significance = measure_step_significance(raster, position, sync_bin)
        porch_significance = -measure_step_significance(raster, position, porch_bin)
        if significance >= _MIN_SIGNIFICANCE and porch_significance >= _MIN_SECONDARY_SIGNIFICANCE:
            line = np.roll(levels, -position, axis=0)
            if _is_sync_pulse(line, sync_bin, porch_bin):
                return _measure_video(raster, line, sync_bin, porch_bin, significance)
    return None


def has_fm_picture(raster: Raster) -> bool:
    """Return whether the differences between the lines of a strong signal are those of one tone that moves.

    The edges of `raster` must be aligned, since an error in the line rate makes the lines of a chirp differ too.
    """
    fold = raster.powers.mean(axis=0)
    noise = np.percentile(fold.min(axis=0), _NOISE_PERCENTILE)
    return _has_exclusive_frequencies(raster.powers - fold, fold.mean(axis=0) - noise)


def match_picture_slice(raster: Raster) -> VideoMatch | None:
    """Return the video of which `raster`, a whole narrow passband, has part of the picture but no sync pulses.

    The picture must vanish in horizontal and in vertical blanking, and its frequencies must exclude each other.
    """
    raster = align_gaps(raster)
    windows = _create_windows()
    bin_levels = raster.powers.mean(axis=(0, 1)) + np.float32(1e-12)
    powers = raster.powers / bin_levels
    fold = powers.mean(axis=0)
    levels = windows @ fold
    position = int(np.argmin(levels.sum(axis=1)))  # only noise is left here
    noise = levels[position]
    excess = 1 - noise

    # The blanking frequency, if it is in the slice, is occupied in both gaps.
    porch_position = (position + _PORCH_DELAY) % _POSITION_COUNT
    porch_bin = int(np.argmax(levels[porch_position] - noise))
    is_picture = np.ones(len(noise), bool)
    if np.argmax(levels[:, porch_bin]) in (porch_position + np.arange(-2, 3)) % _POSITION_COUNT:
        is_picture[np.arange(porch_bin - _GUARD_BINS, porch_bin + _GUARD_BINS + 1) % len(noise)] = False
    totals = powers @ is_picture.astype(np.float32)
    gap_windows = np.mean([np.roll(windows, delay, axis=0) for delay in _GAP_DELAYS], axis=0)
    gap_window = gap_windows[np.argmin(gap_windows @ totals.mean(axis=0))]
    significance = _compute_significance(totals.mean(axis=1) - totals @ gap_window)
    weights = np.maximum(excess, 0) * is_picture
    if significance < _MIN_GAP_SIGNIFICANCE or not weights.any():
        return None
    picture = (powers @ weights - noise @ weights) / (excess @ weights)  # shape (groups, phases), with a mean of 1
    has_gaps = picture.mean(axis=0) @ gap_window < _MAX_GAP_POWER and _has_vertical_gap(picture.mean(axis=1))
    if not (has_gaps and _has_exclusive_frequencies(powers - fold, excess)):
        return None

    spectrum = np.maximum(excess, 0) * bin_levels
    if np.convolve(spectrum, np.ones(_CARRIER_BINS)).max() > _MAX_CARRIER_FRACTION * spectrum.sum():
        return None
    offset_hz = float(np.average(raster.offsets_hz, weights=spectrum))
    snr = float(spectrum.mean() / np.median(noise * bin_levels))
    probability = _compute_noise_probability(raster, significance)
    return VideoMatch(raster.line_rate_hz, offset_hz, len(noise) * raster.bin_hz, snr, significance, probability, False)


def measure_step_significance(raster: Raster, position: int, bin_index: int) -> float:
    """Return the significance of the fall in a bin's power from `position` to the back porch's delay after it."""
    windows = _create_windows()
    window = windows[position] - windows[(position + _PORCH_DELAY) % _POSITION_COUNT]
    return _compute_significance(raster.powers[:, :, bin_index] @ window)


def _compute_significance(values: Array) -> float:
    """Return the normal deviate that is equivalent to Student's t for a positive mean of `values`.

    For independent normal values with a mean of 0, it exceeds z > 0 with a probability below exp(-z**2 / 2) / 2.
    """
    mean = float(values.mean())
    return math.copysign(math.sqrt((len(values) - 1) * math.log1p(mean**2 / (float(values.var()) + 1e-30))), mean)


def _compute_noise_probability(raster: Raster, significance: float) -> float:
    hypothesis_count = len(RATE_CORRECTIONS_HZ) * _POSITION_COUNT * len(raster.offsets_hz)
    return min(1.0, hypothesis_count * math.exp(-(significance**2) / 2) / 2)


@cache
def _create_windows() -> Float32:
    """Return the weights of the phases at each position, shape (positions, phases). Each row sums to 1."""
    delays = np.arange(_POSITION_COUNT)[:, None] - np.arange(PHASE_COUNT) * _POSITION_COUNT / PHASE_COUNT
    distances = np.abs((delays + _POSITION_COUNT / 2) % _POSITION_COUNT - _POSITION_COUNT / 2)
    weights = np.maximum(1 - distances / _WINDOW_RADIUS, 0)
    windows: Float32 = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    return windows


def _propose_sync_pulses(levels: Float32, offsets_hz: Array) -> Iterator[tuple[int, int, int]]:
    """Yield the position and the bin of each of the strongest pulses, and the bin of the tone that follows it."""
    # The noise in a bin that has a carrier grows with the carrier's amplitude.
    min_levels = levels.min(axis=0)
    scaled = levels / np.sqrt(min_levels + (levels - min_levels).max() + np.float32(1e-12))
    rises = np.roll(scaled, -_PORCH_DELAY, axis=0) - scaled
    pulses = np.minimum(-rises, scaled - np.roll(scaled, _PORCH_DELAY, axis=0))
    distances_hz = np.abs(offsets_hz[:, None] - offsets_hz)
    is_step = (distances_hz >= _SYNC_STEP_RANGE_HZ[0]) & (distances_hz <= _SYNC_STEP_RANGE_HZ[1])
    step_rises = rises[:, None] * is_step  # shape (positions, sync bins, porch bins)
    scores = pulses * step_rises.max(axis=2)
    for _ in range(_MAX_PROPOSAL_COUNT):
        position, sync_bin = divmod(int(np.argmax(scores)), len(offsets_hz))
        if scores[position, sync_bin] <= 0:
            return
        yield position, sync_bin, int(np.argmax(step_rises[position, sync_bin]))
        scores[:, max(0, sync_bin - _GUARD_BINS) : sync_bin + _GUARD_BINS + 1] = 0


def _is_sync_pulse(levels: Float32, sync_bin: int, porch_bin: int) -> bool:
    """Return whether `levels`, shape (positions, bins), has an isolated tone at position 0, and then another tone."""
    bin_count = levels.shape[1]
    if not (_GUARD_BINS <= sync_bin < bin_count - _GUARD_BINS and 0 < porch_bin < bin_count - 1):
        return False  # a chirp that enters or leaves the passband is a pulse at its edge
    margin = _GUARD_BINS + 1
    floors = np.median(levels, axis=0)
    near = np.pad(levels - floors, ((0, 0), (margin, margin)))[:, sync_bin : sync_bin + 2 * margin + 1]
    height = near[0, margin]
    porch = np.pad(levels - levels[0], ((0, 0), (margin, margin)))[:, porch_bin : porch_bin + 2 * margin + 1]
    porch_height = porch[_PORCH_DELAY, margin]
    if min(height, porch_height) * _MAX_TONE_RATIO <= np.ptp(levels, axis=0).max():
        return False
    balances = near[:, margin + 1] - near[:, margin - 1]
    porch_balances = porch[:, margin + 1] - porch[:, margin - 1]
    middle_bin = (sync_bin + porch_bin) // 2
    transition_power = levels[1:_PORCH_DELAY, middle_bin].max() - floors[middle_bin]
    width = (near[: _PORCH_DELAY + 1, margin].sum() + near[-_PORCH_DELAY:, margin].sum()) / height
    return bool(
        near[_PORCH_DELAY : 1 - _PORCH_DELAY, 1:-1].max() < _MAX_GUARD_POWER * height
        and floors[sync_bin] - np.median(levels.min(axis=0)) < _MAX_CARRIER_POWER * height
        and near[0, [0, -1]].max() < _MAX_SIDEBAND_POWER * height
        and porch[_PORCH_DELAY, [0, -1]].max() < _MAX_PORCH_SIDEBAND_POWER * porch_height
        and abs(balances[1:3].mean() - balances[-2:].mean()) < _MAX_TILT * height
        and abs(porch_balances[_PORCH_DELAY + 1] - porch_balances[_PORCH_DELAY - 1]) < _MAX_PORCH_TILT * porch_height
        and transition_power < _MAX_TRANSITION_POWER * porch_height
        and _PULSE_WIDTH_RANGE[0] < width < _PULSE_WIDTH_RANGE[1]
    )


def _measure_video(raster: Raster, levels: Float32, sync_bin: int, porch_bin: int, significance: float) -> VideoMatch:
    """`levels` has the sync pulse at position 0."""
    sync_hz, porch_hz = raster.offsets_hz[[sync_bin, porch_bin]].tolist()
    swing_hz = (porch_hz - sync_hz) / _SYNC_FRACTION
    width_hz = _WIDTH_TO_SWING * abs(swing_hz)
    pulse_levels = levels[:, max(0, sync_bin - _GUARD_BINS) : sync_bin + _GUARD_BINS + 1]
    floors = np.median(pulse_levels, axis=0)
    pulse_snr = float((pulse_levels[0] - floors).sum() / (floors.min() + 1e-12))  # in one bin
    snr = pulse_snr / _PULSE_CAPTURE * raster.bin_hz / width_hz
    probability = _compute_noise_probability(raster, significance)
    return VideoMatch(
        raster.line_rate_hz, sync_hz + _MEAN_LEVEL * swing_hz, width_hz, snr, significance, probability, True
    )


def _has_vertical_gap(group_powers: Float32) -> bool:
    """Return whether `group_powers`, whose mean is 1, is near 0 for the length of vertical blanking."""
    vertical_gap = np.convolve(group_powers, np.ones(_VERTICAL_GAP_GROUPS), "valid").min() / _VERTICAL_GAP_GROUPS
    deviation = _DEVIATION_TO_MEDIAN_STEP * np.median(np.abs(np.diff(group_powers))) / math.sqrt(_VERTICAL_GAP_GROUPS)
    return bool(
        -_MAX_GAP_POWER - deviation < vertical_gap < min(_MAX_GAP_POWER, 1 - _MIN_SECONDARY_SIGNIFICANCE * deviation)
    )


def _has_exclusive_frequencies(residuals: Float32, excess: Float32) -> bool:
    """Return whether distant bins of `residuals`, the differences from the mean line, vary in anti-phase."""
    bin_count = len(excess)
    distances = np.abs(np.arange(bin_count)[:, None] - np.arange(bin_count))
    weights = np.maximum(excess, 0)
    pairs = (np.minimum(distances, bin_count - distances) >= _MIN_EXCLUSIVE_BINS) * np.outer(weights, weights)
    covariances = ((residuals @ pairs) * residuals).sum(axis=2).mean(axis=1)
    exclusion = -covariances.mean() / (weights @ pairs @ weights + 1e-30)
    is_significant = _compute_significance(-covariances) >= _MIN_EXCLUSION_SIGNIFICANCE
    return bool(is_significant and _EXCLUSION_RANGE[0] < exclusion < _EXCLUSION_RANGE[1])
