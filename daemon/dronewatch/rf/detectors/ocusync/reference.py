"""Recognition of a Zadoff-Chu symbol of any root and length.

Such a sequence is a chirp across the subcarriers, so the product of each subcarrier with the conjugate of an earlier
one is a tone, whatever the channel and the symbol timing. Its frequency is proportional to the root. The even and
the odd subcarriers, the two combs, are tested separately, because O3 has a different sequence on each.
"""

import math
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, jit_without_refcounts
from dronewatch.dsp.fft import get_fft_plan

# Data symbols exceed this score with a probability of about 1e-4.
MIN_SCORE = 12.0
MIN_STRONG_SCORE = 24.0  # no data symbol reaches it by chance
# A symbol whose power varies in time has a tone at zero frequency. A tone needs this many cycles across the band.
MIN_TONE_CYCLES = 1.5
# Subcarrier distances of the products. A root whose tone is near zero at the short one is found at the long one.
_SHORT_DISTANCE = 2
_MAX_LONG_DISTANCE = 14
_MIN_LONG_DISTANCE = 6
_MIN_CARRIERS_FOR_MAX_DISTANCE = 120
# The occupied band ends where the tone's amplitude stays below this fraction of its mean in the band.
_BAND_EDGE_FRACTION = 0.15
_BAND_ITERATIONS = 3
_EPSILON = 1e-30


class Tones(NamedTuple):
    """The strongest tone in the products of each comb."""

    score: float  # the sum of the two tones' power relative to the noise, less the logarithm of the frequencies tried
    distance: int  # between the subcarriers of a product
    frequencies: tuple[float, float]  # in cycles for each subcarrier of a comb


class ReferenceBand(NamedTuple):
    """The subcarriers over which the tones are coherent."""

    carriers: slice
    comb_powers: tuple[float, float]  # of the sequence in one subcarrier, without noise
    # Amplitudes on the same scale, all of which are near 0 for a Zadoff-Chu sequence.
    zero_tone: float  # in the products, at zero frequency
    power_tone: float  # in the subcarriers' powers, at the tones' frequencies

    @property
    def carrier_count(self) -> int:
        return int(self.carriers.stop - self.carriers.start)

    @property
    def power(self) -> float:
        return sum(self.comb_powers) / 2


def find_tones(carriers: Complex64, fft_size: int) -> Tones:
    """Return the tones of one symbol's `carriers`, shape (n,), where n is at most `fft_size`."""
    is_wide = len(carriers) >= _MIN_CARRIERS_FOR_MAX_DISTANCE
    distances = (_SHORT_DISTANCE, _MAX_LONG_DISTANCE if is_wide else _MIN_LONG_DISTANCE)
    plan = get_fft_plan("forward", 2, fft_size)
    guard_bins = math.ceil(MIN_TONE_CYCLES * fft_size / (len(carriers) / 2))
    search_penalty = math.log(len(carriers))
    results = []
    for distance in distances:
        products = _multiply_combs(carriers, distance)
        plan.input_buffer[:, : products.shape[1]] = products
        plan.input_buffer[:, products.shape[1] :] = 0
        powers = np.abs(plan.run()) ** 2
        powers /= powers.mean(axis=1, keepdims=True) + _EPSILON
        searched = powers[:, guard_bins:-guard_bins]
        even_bin, odd_bin = (searched.argmax(axis=1) + guard_bins).tolist()
        score = powers[0, even_bin] + powers[1, odd_bin] - 2 * search_penalty
        common_bin = int((searched[0] + searched[1]).argmax()) + guard_bins
        if (common_score := powers[:, common_bin].sum() - search_penalty) > score:
            score, even_bin, odd_bin = common_score, common_bin, common_bin
        frequencies = (_interpolate_peak(powers[0], even_bin), _interpolate_peak(powers[1], odd_bin))
        results.append(Tones(float(score), distance, frequencies))
    return max(results)


def measure_band(carriers: Complex64, tones: Tones) -> ReferenceBand:
    """Return the band that the sequence occupies. Unlike a band of power, it excludes distortion and other signals."""
    products = _multiply_combs(carriers, tones.distance)
    mixers = np.exp(-2j * np.pi * np.outer(tones.frequencies, np.arange(products.shape[1])))
    shifted = products * mixers
    start, stop = 0, products.shape[1]
    for _ in range(_BAND_ITERATIONS):
        means = shifted[:, start:stop].mean(axis=1)
        amplitudes = (np.exp(-1j * np.angle(means)) @ shifted).real.astype(np.float32)
        start, stop = find_largest_sum(amplitudes - np.float32(_BAND_EDGE_FRACTION * np.abs(means).sum()))
    even_power, odd_power = np.abs(shifted[:, start:stop].mean(axis=1)).tolist()
    zero_tone = float(abs(products[:, start:stop].mean()))
    powers = np.abs(carriers[2 * start : 2 * stop].reshape(-1, 2).T) ** 2
    power_tone = float(np.abs(((powers - powers.mean()) * mixers[:, start:stop]).mean(axis=1)).mean())
    return ReferenceBand(slice(2 * start, 2 * stop + tones.distance), (even_power, odd_power), zero_tone, power_tone)


def measure_adjacent_tone(carriers: Complex64, fft_size: int) -> float:
    """Return the amplitude of the strongest tone in the products of adjacent `carriers`.

    It equals the power in one subcarrier if both combs carry one sequence.
    """
    plan = get_fft_plan("forward", 2, fft_size)
    products = _multiply_combs(carriers, 1)
    plan.input_buffer[:] = 0
    plan.input_buffer[:, : products.shape[1]] = products
    return float(np.abs(plan.run()).sum(axis=0).max() / products.size)


def measure_comb_leakage(carriers: Complex64) -> float:
    """Return the alternating part of the products of adjacent `carriers`.

    A sequence on one comb, half a subcarrier off frequency, fills both combs and gives 0.64 of their mean power.
    """
    even_mean, odd_mean = _multiply_combs(carriers, 1).mean(axis=1).tolist()
    return float(abs(even_mean - odd_mean) / 2)


def _multiply_combs(carriers: Complex64, distance: int) -> Array:
    """Return the products of subcarriers `distance` apart, shape (2, n): those from even indices, and from odd ones."""
    products = carriers[distance:] * carriers[:-distance].conj()
    return products[: len(products) // 2 * 2].reshape(-1, 2).T


def _interpolate_peak(powers: Float32, peak_bin: int) -> float:
    """Return the frequency, in cycles for each sample, of the parabola through a peak's three magnitudes."""
    lower, peak, upper = np.sqrt(powers[peak_bin - 1 : peak_bin + 2]).tolist()
    shift = 0.5 * (upper - lower) / max(2 * peak - lower - upper, _EPSILON)
    return float(peak_bin + min(max(shift, -0.5), 0.5)) / len(powers)


@jit_without_refcounts
def find_largest_sum(values: Float32) -> tuple[int, int]:
    """Return the start and the stop of the non-empty run of `values` that has the largest sum."""
    best_start, best_stop, best_sum = 0, 1, 0.0
    start, total = 0, 0.0
    for i in range(len(values)):
        if total <= 0:
            start, total = i, 0.0
        total += values[i]
        if total > best_sum:
            best_start, best_stop, best_sum = start, i + 1, total
    return best_start, best_stop
