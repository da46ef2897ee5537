"""Tell FM video from the other signals that repeat at its line rate: amplitude-modulated television, and chirps."""

import numpy as np

from dronewatch.dsp.arrays import Array, Float32
from dronewatch.dsp.sample_formats import estimate_clipped_fraction
from dronewatch.rf.detectors import line_rate
from dronewatch.rf.snippet import IqSnippet

# Television has over 0.6 of its power in its vision and sound carriers. FM video has under 0.45 in any two such
# bands, unless its picture is uniform. Each carrier is measured in two adjacent windows.
_MIN_CARRIER_FRACTION = 0.5
_CARRIER_COUNT = 2
_CARRIER_WINDOW_HZ = 60e3
_NOISE_PERCENTILE = 15
_NOISE_MARGIN = 1.3  # a window's power counts where it exceeds this multiple of the noise
# A frequency step of 2 MHz turns the product of two samples this far apart by half a cycle.
_LAG_S = 0.25e-6
# The line-rate harmonics of that product, over those of the power. Amplitude modulation gives 1, and FM of a uniform
# picture typically 2 to 40.
_MAX_AM_HARMONIC_RATIO = 1.25
# Clipping flattens the envelope, so above this fraction of clipped values the ratio does not show the modulation.
_MAX_CLIPPED_FRACTION = 0.01

# LoRa's chirps correlate with a sawtooth above 0.98. Video stays below 0.93, unless its picture is a horizontal ramp.
_MIN_SAWTOOTH_CORRELATION = 0.94
# LoRa's symbols last one line at bandwidths of up to 1 MHz. A ramp in a picture spans at least 2 MHz.
_MAX_CHIRP_WIDTH_HZ = 1.3e6
_SAWTOOTH_DELAY_COUNT = 512


def is_television(snippet: IqSnippet, line_rate_hz: float) -> bool:
    """Return whether the snippet's power is in fixed carriers, and its lines are in their amplitude."""
    if _measure_carrier_fraction(snippet) < _MIN_CARRIER_FRACTION:
        return False
    return is_clipped(snippet) or _measure_harmonic_ratio(snippet, line_rate_hz) < _MAX_AM_HARMONIC_RATIO


def is_clipped(snippet: IqSnippet) -> bool:
    """Return whether the snippet's envelope is too flat to show its modulation."""
    return estimate_clipped_fraction(snippet.samples) > _MAX_CLIPPED_FRACTION


def is_repeated_chirp(frequencies_hz: Float32, sample_rate: float, line_rate_hz: float) -> bool:
    """Return whether the instantaneous frequency `frequencies_hz` is a narrow sawtooth, which has no sync pulses."""
    # The harmonics of a sawtooth's derivative have equal amplitudes, and are in quadrature at one delay.
    slopes = _measure_harmonics(frequencies_hz, line_rate_hz / sample_rate) * line_rate.HARMONICS
    peak = np.abs(np.fft.fft(np.r_[0, slopes], _SAWTOOTH_DELAY_COUNT).imag).max()
    correlation = peak / (np.sqrt(len(slopes)) * np.linalg.norm(slopes))
    width_hz = 2 * np.pi * peak / len(slopes)
    return bool(correlation > _MIN_SAWTOOTH_CORRELATION and width_hz < _MAX_CHIRP_WIDTH_HZ)


def _measure_carrier_fraction(snippet: IqSnippet) -> float:
    """Return the fraction of the passband's steady power above the noise that is in its strongest carriers."""
    window_bins = max(1, snippet.to_bins(_CARRIER_WINDOW_HZ, line_rate.BLOCK_SAMPLES))
    block_powers = [
        _average_blocks(np.fft.fftshift(np.abs(spectrum) ** 2), window_bins)
        for spectrum in line_rate.compute_block_spectra(snippet)
    ]
    levels = np.median(block_powers, axis=0)
    excess = np.maximum(levels - _NOISE_MARGIN * np.percentile(levels, _NOISE_PERCENTILE), 0)
    total_excess = excess.sum() + 1e-35
    for _ in range(_CARRIER_COUNT):
        first_window = np.argmax(excess[:-1] + excess[1:])
        excess[first_window : first_window + 2] = 0
    return float(1 - excess.sum() / total_excess)


def _measure_harmonic_ratio(snippet: IqSnippet, line_rate_hz: float) -> float:
    """Return the amplitude of the line-rate harmonics of the band's lag product, relative to those of its power.

    Noise and unmodulated carriers add to neither.
    """
    blocks, baseband_rate = line_rate.extract_baseband(snippet)
    baseband = np.concatenate(list(blocks))
    lag = max(1, round(_LAG_S * baseband_rate))
    decimation = line_rate.choose_decimation(baseband_rate)
    products = baseband[lag:] * baseband[:-lag].conj()
    real_amplitude, imag_amplitude, power_amplitude = (
        np.linalg.norm(
            _measure_harmonics(_average_blocks(values, decimation), line_rate_hz * decimation / baseband_rate)
        )
        for values in (products.real, products.imag, np.abs(baseband) ** 2)
    )
    return float(np.hypot(real_amplitude, imag_amplitude) / (power_amplitude + 1e-35))


def _measure_harmonics(values: Array, cycles_per_sample: float) -> Array:
    """Return the Fourier coefficients of `values` at the line rate's harmonics."""
    window = np.hanning(len(values))
    mixed = line_rate.mix_harmonics((values - values.mean()) * window, cycles_per_sample)
    coefficients: Array = mixed.sum(axis=1) / window.sum()
    return coefficients


def _average_blocks(values: Array, block_size: int) -> Array:
    means: Array = values[: len(values) // block_size * block_size].reshape(-1, block_size).mean(axis=1)
    return means
