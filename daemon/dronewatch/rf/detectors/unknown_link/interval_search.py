"""Find the repetition interval of a group of bursts, when most are missing and some belong to other transmitters.

The gap between two bursts is a whole number of intervals, so each divisor of a few short gaps is a candidate. A
candidate's grid is extended outwards from its two bursts, and each further burst multiplies a likelihood ratio: near
the predicted slot, against a uniformly random phase. Under random arrival that ratio has a mean of 1, so by Markov's
inequality the log-odds, less the logarithm of the number of candidates, exceed x with a probability below exp(-x).
"""

from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Float64, Records, jit_kernel, jit_without_refcounts

# Below Bluetooth's slot, so that its grid is among the candidates.
_MIN_SEARCH_INTERVAL_S = 0.6e-3
_MAX_GAP_SLOTS = 64
# The shortest gaps that are tried: between any two bursts, between two hops, and from a hop to the second after it.
_GAPS_PER_KIND = 2
_GAP_KIND_COUNT = 3
# Each divisor of a gap is tested on this many bursts, and the best of them on all.
_SCREENING_BURST_COUNT = 16
_ABANDON_LOG_ODDS = -6.0
# The prior probability that a burst of the group is off the grid: a reply, or other traffic.
_OUTLIER_PROBABILITY = 0.5
_LOG_OUTLIER_PROBABILITY = float(np.log(_OUTLIER_PROBABILITY))
_MAX_ERROR_SIGMAS = 3.5
_SQRT_TWO_PI = float(np.sqrt(2 * np.pi))
# A prediction with a larger standard deviation than this fraction of the interval identifies no slot.
_MAX_PREDICTION_ERROR = 0.25
# Grid coherence uses gaps up to this long, over which a clock error of 50 ppm is a tenth of Bluetooth's slot.
_MAX_COHERENCE_GAP_S = 1.25
# Replies, images and fragments are on their link's grid with a coherence near 1, and other hoppers near 0.
_MIN_GRID_COHERENCE = 0.5


class IntervalFit(NamedTuple):
    interval_s: float  # 0 if there is no candidate
    interval_error_s: float  # one standard deviation
    log_odds: float
    # From the first burst of each hop alone. Packets in a row at a constant spacing say nothing about the next hop.
    hop_log_odds: float
    is_on_grid: Array  # for each burst
    is_hop_start: Array  # for each burst, whether it is on another channel than the one before


def fit_interval(bursts: Records, *, duration_s: float, separation_hz: float, timing_error_s: float) -> IntervalFit:
    """Return the best grid for `bursts`, which are in order of start time, with errors of `timing_error_s`."""
    return IntervalFit._make(_search_intervals(bursts, duration_s, separation_hz, timing_error_s))


def is_multiple(fit: IntervalFit, period_s: float, clock_error: float) -> bool:
    """Return whether the interval is a whole number of `period_s`, within its error and a relative `clock_error`."""
    tolerance_s = _MAX_ERROR_SIGMAS * fit.interval_error_s + clock_error * fit.interval_s
    return abs(fit.interval_s - max(1, round(fit.interval_s / period_s)) * period_s) <= tolerance_s


def is_on_grid(bursts: Records, interval_s: float) -> bool:
    """Return whether the gaps between `bursts` are multiples of `interval_s`."""
    starts_s: Float64 = bursts["start_s"].copy()
    return compute_grid_coherence(starts_s, interval_s) > _MIN_GRID_COHERENCE


@jit_kernel
def compute_grid_coherence(starts_s: Float64, period_s: float) -> float:
    """Return the mean cosine of the gaps between pairs of ascending `starts_s`, as phases of `period_s`."""
    phasors = np.empty(len(starts_s), np.complex128)
    window_sum = 0j
    cosine_sum = 0.0
    first = pair_count = 0
    for i in range(len(starts_s)):
        phasors[i] = np.exp(2j * np.pi * (starts_s[i] - starts_s[0]) / period_s)
        while first < i - 1 and starts_s[i] - starts_s[first] > _MAX_COHERENCE_GAP_S:
            window_sum -= phasors[first]
            first += 1
        cosine_sum += (phasors[i] * window_sum.conjugate()).real
        pair_count += i - first
        window_sum += phasors[i]
    return cosine_sum / max(pair_count, 1)


@jit_kernel
def _search_intervals(
    bursts: Records, duration_s: float, separation_hz: float, timing_error_s: float
) -> tuple[float, float, float, float, Array, Array]:
    # Of simultaneous bursts, such as a signal and its image, only the strongest counts.
    indices = np.empty(len(bursts), np.int64)
    count = 0
    for i in range(len(bursts)):
        if not count or bursts[i]["start_s"] - bursts[indices[count - 1]]["start_s"] > duration_s / 2:
            indices[count] = i
            count += 1
        elif bursts[i]["snr"] > bursts[indices[count - 1]]["snr"]:
            indices[count - 1] = i
    starts_s = np.empty(count)
    is_hop = np.ones(count, np.bool_)
    for i in range(count):
        starts_s[i] = bursts[indices[i]]["start_s"]
        if i:
            is_hop[i] = abs(bursts[indices[i]]["center_hz"] - bursts[indices[i - 1]]["center_hz"]) >= separation_hz

    min_interval_s = max(_MIN_SEARCH_INTERVAL_S, duration_s)
    is_inlier = np.zeros(count, np.bool_)
    is_on_grid = np.zeros(len(bursts), np.bool_)
    is_hop_start = np.zeros(len(bursts), np.bool_)
    best = (0.0, 0.0, 0.0, 0.0)
    best_score = -1e9
    candidate_count = 1
    for first, second in _select_gaps(starts_s, is_hop, min_interval_s):
        best_slot_count = 0
        best_screening_score = -1e9
        for slot_count in range(1, min(_MAX_GAP_SLOTS, int((starts_s[second] - starts_s[first]) / min_interval_s)) + 1):
            candidate_count += 1
            fit = _extend_grid(
                starts_s, is_hop, (first, second, slot_count), timing_error_s, _SCREENING_BURST_COUNT, is_inlier
            )
            if fit[2] > best_screening_score:
                best_screening_score = fit[2]
                best_slot_count = slot_count
        is_inlier[:] = False
        fit = _extend_grid(starts_s, is_hop, (first, second, best_slot_count), timing_error_s, count, is_inlier)
        if fit[2] + fit[3] > best_score:
            best_score = fit[2] + fit[3]
            best = fit
            for i in range(count):
                is_on_grid[indices[i]] = is_inlier[i]
                is_hop_start[indices[i]] = is_hop[i]
    penalty = np.log(candidate_count)
    return best[0], best[1], best[2] - penalty, best[3] - penalty, is_on_grid, is_hop_start


@jit_kernel
def _select_gaps(starts_s: Float64, is_hop: Array, min_gap_s: float) -> Array:
    """Return pairs of burst indices, shape (n, 2): for each kind of gap, the shortest in each part of the bursts."""
    pairs = np.empty((_GAP_KIND_COUNT * _GAPS_PER_KIND, 2), np.int64)
    pair_count = 0
    indices = np.empty(len(starts_s), np.int64)
    for kind in range(_GAP_KIND_COUNT):
        count = 0
        for i in range(len(starts_s)):
            indices[count] = i
            count += kind == 0 or is_hop[i]
        lag = max(1, kind)
        for part in range(_GAPS_PER_KIND):
            shortest_s = 1e9
            for i in range(max(lag, part * count // _GAPS_PER_KIND), (part + 1) * count // _GAPS_PER_KIND):
                gap_s = starts_s[indices[i]] - starts_s[indices[i - lag]]
                if min_gap_s < gap_s < shortest_s:
                    shortest_s = gap_s
                    pairs[pair_count, 0] = indices[i - lag]
                    pairs[pair_count, 1] = indices[i]
            pair_count += shortest_s < 1e9
    return pairs[:pair_count]


@jit_without_refcounts
def _extend_grid(
    starts_s: Float64,
    is_hop: Array,
    candidate: tuple[int, int, int],
    timing_error_s: float,
    max_burst_count: int,
    is_inlier: Array,
) -> tuple[float, float, float, float]:
    """Fit a grid by recursive least squares, nearest bursts first. Return the first four fields of `IntervalFit`.

    `candidate` is the indices of two bursts and the number of slots from one to the other.
    """
    first, second, slot_count = candidate
    interval_s = (starts_s[second] - starts_s[first]) / slot_count
    inlier_count = 2
    mean_slot = slot_count / 2
    mean_start_s = middle_s = (starts_s[first] + starts_s[second]) / 2
    slot_variation = slot_count**2 / 2
    covariation_s = slot_variation * interval_s
    is_inlier[first] = is_inlier[second] = True
    log_odds = hop_log_odds = 0.0
    earlier, later = first - 1, first + 1
    for _ in range(min(max_burst_count, len(starts_s) - 1)):
        if earlier < 0 or (later < len(starts_s) and starts_s[later] - middle_s < middle_s - starts_s[earlier]):
            index = later
            later += 1
        else:
            index = earlier
            earlier -= 1
        if index == second:
            continue
        slot = np.rint(mean_slot + (starts_s[index] - mean_start_s) / interval_s)
        slot_offset = slot - mean_slot
        start_offset_s = starts_s[index] - mean_start_s
        variance = timing_error_s**2 * (1 + 1 / inlier_count + slot_offset**2 / slot_variation)
        if variance > (_MAX_PREDICTION_ERROR * interval_s) ** 2:
            continue
        squared_sigmas = (start_offset_s - slot_offset * interval_s) ** 2 / variance
        gain = _LOG_OUTLIER_PROBABILITY
        if squared_sigmas < _MAX_ERROR_SIGMAS**2:
            density_ratio = interval_s * np.exp(-squared_sigmas / 2) / (_SQRT_TWO_PI * np.sqrt(variance))
            gain = np.log(_OUTLIER_PROBABILITY + (1 - _OUTLIER_PROBABILITY) * density_ratio)
            is_inlier[index] = True
            inlier_count += 1
            mean_slot += slot_offset / inlier_count
            mean_start_s += start_offset_s / inlier_count
            slot_variation += slot_offset * (slot - mean_slot)
            covariation_s += slot_offset * (starts_s[index] - mean_start_s)
            interval_s = covariation_s / slot_variation
        log_odds += gain
        hop_log_odds += gain * is_hop[index]
        if log_odds < _ABANDON_LOG_ODDS:
            break
    return interval_s, timing_error_s / np.sqrt(slot_variation), log_odds, hop_log_odds
