"""Identify OFDM, and its symbol length, from the autocorrelation that its cyclic prefix causes."""

import math
from typing import Literal, NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.dsp.baseband import compute_band_power
from dronewatch.dsp.fft import compute_padded_fft
from dronewatch.rf.detectors.unknown_link.symbol_rate import has_other_symbol_rate
from dronewatch.rf.snippet import IqSnippet

MIN_DURATION_S = 0.4e-3
_MAX_DURATION_S = 3e-3
# The symbol lengths that are searched. Echoes cause peaks at shorter lags.
_LAG_RANGE_S = (2.5e-6, 300e-6)
_MIN_SYMBOL_COUNT = 4
# The spectrum is flattened in blocks of this many bins, which removes carriers and narrow signals.
_WHITENING_BINS = 16
_MAX_BLOCK_TO_MEDIAN = 3.0
_MAX_BIN_TO_MEDIAN = 8.0
# A peak is compared with the mean power of the lags in its block, so that a broad correlation is not a peak.
_BACKGROUND_LAGS = 128
# The power of a lag in noise is exponential. This ratio to the mean occurs at one of 6000 lags once in 100,000 checks.
_MIN_PEAK_RATIO = 20.0
# A known lag is a single trial, so a lower ratio suffices: once in 3000 checks.
_MIN_KNOWN_PEAK_RATIO = 8.0
# A prefix is at most a quarter of a symbol, for a correlation of 0.2. More is a repeated waveform or a pilot pattern.
_MAX_PREFIX_CORRELATION = 0.3
# The power at twice a prefix's lag is that of noise, which exceeds this fraction of the lowest peak in 1% of checks.
_MAX_DOUBLE_LAG_FRACTION = 0.3
_DOUBLE_LAG_TOLERANCE_STEPS = 2

_WIFI_LAGS_S = (3.2e-6, 6.4e-6, 12.8e-6)  # 802.11 a/g/n/ac; half rate; 802.11ax and quarter rate
# Wi-Fi is the signal, and not a collision with it, if its peak has this fraction of the power of the highest.
_MIN_WIFI_PEAK_FRACTION = 0.25
# 802.11b repeats one spreading code, so it has a random correlation at every multiple of its symbol. The median ratio
# at those lags is 0.7 in noise, with a standard deviation of 0.1.
_BARKER_SYMBOL_S = 1e-6
_BARKER_LAG_COUNT = 90
_MIN_BARKER_RATIO = 1.5
_CELLULAR_LAGS_S = (1 / 15e3, 1 / 30e3, 1 / 60e3)
# Reference signals on every second to twelfth subcarrier repeat at multiples of a twelfth of these symbols.
_PILOT_SYMBOLS_S = _CELLULAR_LAGS_S[:2]
_MAX_PILOT_SPACING = 12
_VIDEO_LINE_LAGS_S = (1 / 15_625, 1 / 15_734.3)
_LAG_TOLERANCE_STEPS = 1.5


class PrefixCheck(NamedTuple):
    waveform: Literal["wifi", "cellular", "other_ofdm", "not_ofdm"]
    symbol_s: float = 0.0  # without the prefix; set for "other_ofdm"


def get_fft_size(sample_rate: float) -> int:
    """Return the size of the first transform of a check, which is also the most samples that it uses."""
    return 1 << int(np.log2(_MAX_DURATION_S * sample_rate) + 0.5)


def list_band_fft_sizes(sample_rate: float) -> list[int]:
    """Return the sizes that the second transform may have."""
    size = get_fft_size(sample_rate)
    return [size // 2, size]


def check_cyclic_prefix(snippet: IqSnippet) -> PrefixCheck:
    """Classify the band of `snippet` by the lags at which it correlates with itself."""
    size = get_fft_size(snippet.sample_rate)
    power = _compute_flattened_spectrum(snippet, size)
    lag_fft_size = next(fft_size for fft_size in list_band_fft_sizes(snippet.sample_rate) if fft_size >= len(power))
    step_s = size / snippet.sample_rate / lag_fft_size
    max_lag_s = min(_LAG_RANGE_S[1], len(snippet.samples) / snippet.sample_rate / _MIN_SYMBOL_COUNT)
    lag_count = max(1, int(max_lag_s / step_s) // _BACKGROUND_LAGS) * _BACKGROUND_LAGS
    correlation = compute_padded_fft(power, lag_fft_size)[: 2 * lag_count + _DOUBLE_LAG_TOLERANCE_STEPS]
    extended_lag_powers = np.abs(correlation / (abs(correlation[0]) + 1e-30)) ** 2
    lag_powers = extended_lag_powers[:lag_count]
    blocks = np.sort(lag_powers.reshape(-1, _BACKGROUND_LAGS))
    backgrounds = blocks[:, _BACKGROUND_LAGS // 2] / np.log(2)  # the median of an exponential is log(2) of its mean
    ratios = lag_powers / np.repeat(np.maximum(backgrounds, backgrounds.mean()) + 1e-30, _BACKGROUND_LAGS)
    ratios[: int(_LAG_RANGE_S[0] / step_s)] = 0
    peak_index = int(np.argmax(ratios))
    peak_lag_s = peak_index * step_s

    def get_known_peak(lags_s: tuple[float, ...]) -> float:
        return max(float(ratios[int(lag_s / step_s) : int(lag_s / step_s) + 2].max(initial=0)) for lag_s in lags_s)

    def is_peak_at_multiple(lag_s: float) -> bool:
        return abs(peak_lag_s - round(peak_lag_s / lag_s) * lag_s) < _LAG_TOLERANCE_STEPS * step_s

    is_prefix = ratios[peak_index] > _MIN_PEAK_RATIO and lag_powers[peak_index] < _MAX_PREFIX_CORRELATION**2
    if get_known_peak(_CELLULAR_LAGS_S) > _MIN_KNOWN_PEAK_RATIO:
        lag_s = min(_CELLULAR_LAGS_S, key=lambda lag_s: abs(lag_s - peak_lag_s))
        is_cellular_peak = is_prefix and abs(lag_s - peak_lag_s) < _LAG_TOLERANCE_STEPS * step_s
        if is_cellular_peak and has_other_symbol_rate(snippet, peak_lag_s, 1 / lag_s, size):
            return PrefixCheck("other_ofdm", lag_s)
        return PrefixCheck("cellular")
    if get_known_peak(_WIFI_LAGS_S) > max(_MIN_KNOWN_PEAK_RATIO, _MIN_WIFI_PEAK_FRACTION * ratios[peak_index]):
        return PrefixCheck("wifi")
    barker_lags_s = np.arange(math.ceil(_LAG_RANGE_S[0] / _BARKER_SYMBOL_S), _BARKER_LAG_COUNT) * _BARKER_SYMBOL_S
    if np.median(ratios.take(np.rint(barker_lags_s / step_s).astype(int), mode="clip")) > _MIN_BARKER_RATIO:
        return PrefixCheck("wifi")
    if (
        not is_prefix
        or _is_periodic(extended_lag_powers, peak_index)
        or any(map(is_peak_at_multiple, _VIDEO_LINE_LAGS_S))
    ):
        return PrefixCheck("not_ofdm")
    if any(peak_lag_s < body_s and is_peak_at_multiple(body_s / _MAX_PILOT_SPACING) for body_s in _PILOT_SYMBOLS_S):
        return PrefixCheck("cellular")
    return PrefixCheck("other_ofdm", peak_lag_s)


def _is_periodic(lag_powers: Array, peak_index: int) -> bool:
    """Return whether the peak recurs at twice its lag, as a switching supply's does and a prefix's does not."""
    first_index = max(0, 2 * peak_index - _DOUBLE_LAG_TOLERANCE_STEPS)
    double_lag_powers = lag_powers[first_index : 2 * peak_index + _DOUBLE_LAG_TOLERANCE_STEPS + 1]
    return bool(double_lag_powers.max(initial=0) > _MAX_DOUBLE_LAG_FRACTION * lag_powers[peak_index])


def _compute_flattened_spectrum(snippet: IqSnippet, size: int) -> Array:
    """Return the power of the bins in the band of `snippet`, with those of narrow signals limited."""
    bin_count = max(1, min(size, snippet.to_bins(snippet.width_hz, size)) // _WHITENING_BINS) * _WHITENING_BINS
    first_bin = snippet.to_bins(snippet.offset_hz, size) - bin_count // 2
    blocks = compute_band_power(snippet.compute_spectrum(size), first_bin, bin_count).reshape(-1, _WHITENING_BINS)
    block_powers = blocks.mean(axis=1) + np.float32(1e-30)
    median_power = np.median(block_powers)
    gains = np.where(block_powers > _MAX_BLOCK_TO_MEDIAN * median_power, median_power / block_powers, 1)
    flattened: Array = np.minimum(blocks * gains[:, None], _MAX_BIN_TO_MEDIAN * median_power).ravel()
    return flattened
