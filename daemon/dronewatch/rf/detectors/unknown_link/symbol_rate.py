"""Tell OFDM that only shares a subcarrier spacing with LTE and 5G NR from those, by the rate of its symbols.

Every cellular signal, in either direction and at any load, fits a whole number of symbols into half a millisecond. The
products of samples one symbol body apart peak at each cyclic prefix, so their spectrum has lines at that symbol rate.
"""

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.dsp.fft import compute_padded_fft
from dronewatch.dsp.sample_formats import to_complex
from dronewatch.rf.snippet import IqSnippet

# Symbol rates, as fractions of the subcarrier spacing: with the normal and the extended prefix, and the searched ones.
_CELLULAR_RATES = np.array([14 / 15, 12 / 15])
_SEARCHED_RATES = np.linspace(0.78, 0.98, 201)
_HARMONICS = np.array([-4, -3, -2, -1, 1, 2, 3, 4])
_BLOCKS_PER_BODY = 16  # products are summed in blocks, which keeps those harmonics
# The lines' total power relative to one bin of noise. Noise reaches this at one of the rates once in 10,000 checks.
_MIN_LINE_POWER = 32.0
# At a cellular rate, a cellular signal has all of the strongest rate's power, or over 0.4 of it if its timing jumps, as
# it does between a cell and a handset. A prefix of 1/16 leaves 0.2 there in 3 ms.
_MAX_CELLULAR_POWER_FRACTION = 0.3


def has_other_symbol_rate(snippet: IqSnippet, body_s: float, spacing_hz: float, fft_size: int) -> bool:
    """Return whether the prefixes of symbols of `body_s` recur at a rate that cellular signals of `spacing_hz` lack."""
    iq = to_complex(snippet.samples[-fft_size:])
    lag = round(body_s * snippet.sample_rate)
    block_samples = max(1, lag // _BLOCKS_PER_BODY)
    count = (len(iq) - lag) // block_samples * block_samples
    products = (iq[:count] * iq[lag : lag + count].conj()).reshape(-1, block_samples).sum(axis=1)
    spectrum = compute_padded_fft(products - products.mean(), fft_size)
    spacing_bins = spacing_hz * block_samples / snippet.sample_rate * fft_size

    def get_line_powers(rates: Array) -> Array:
        powers: Array = np.abs(spectrum[np.rint(spacing_bins * rates[:, None] * _HARMONICS).astype(int)]) ** 2
        return powers

    line_powers = get_line_powers(_SEARCHED_RATES)
    noise_power = np.median(line_powers) / np.log(2)  # the median of an exponential is log(2) of its mean
    best_power = line_powers.sum(axis=1).max()
    cellular_power = get_line_powers(_CELLULAR_RATES).sum(axis=1).max()
    return bool(best_power > max(_MIN_LINE_POWER * noise_power, cellular_power / _MAX_CELLULAR_POWER_FRACTION))
