"""Detect a DroneID burst and its timing by its two Zadoff-Chu reference symbols.

A frequency error of a whole number of subcarriers only moves a Zadoff-Chu correlation peak in time. Root 600 is a
linear chirp, whose peak hardly moves and survives any error, so it gives the timing. Root 147 is then correlated at
four fractional frequency shifts, at every cyclic delay.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Complex64, Float32, jit_kernel
from dronewatch.dsp.baseband import extract_channel, normalise_power
from dronewatch.dsp.fft import compute_padded_fft, get_fft_plan
from dronewatch.rf.detectors.droneid import frame
from dronewatch.rf.snippet import IqSnippet

WINDOW_S = 1e-3
WINDOW_SAMPLES = round(WINDOW_S * frame.SAMPLE_RATE)
CHANNEL_FILTER_HZ = 1.02 * frame.WIDTH_HZ
# Both squared correlations must reach this. Noise averages 1/600, and a burst at 3 dB SNR gives about 0.6. Where a
# video link has one of the two roots, its data passes for the other once in 10^9 trials.
MIN_CORRELATION = 0.046
# Row k shifts a symbol down by k/4 of the subcarrier spacing.
FRACTIONAL_SHIFTS = np.exp(-2j * np.pi * np.outer(np.arange(4) / 4, np.arange(frame.FFT_SIZE)) / frame.FFT_SIZE).astype(
    np.complex64
)

REFERENCE_DISTANCE = frame.get_body_start(frame.SECOND_REFERENCE) - frame.get_body_start(frame.FIRST_REFERENCE)
# Each block of this many bins (about 100 kHz) is limited to this multiple of the band's median block power.
_LIMITER_BLOCK_BINS = 96
_LIMITER_RATIO = 2
# This fraction of the mean energy is added to each lag's, so that the correlation stays small over zero padding.
_ENERGY_FLOOR_FRACTION = 0.02


class SyncResult(NamedTuple):
    correlation: float  # the lower of the two squared, normalised correlations
    position_s: float  # the start of the first reference symbol's body
    is_mirrored: bool  # the spectrum is inverted


def find_burst(snippet: IqSnippet) -> SyncResult | None:
    """Search the first WINDOW_S of `snippet` for a burst, with a normal or an inverted spectrum."""
    input_size = round(WINDOW_S * snippet.sample_rate)
    bin_count = round(CHANNEL_FILTER_HZ * WINDOW_S)
    baseband = extract_channel(
        snippet.compute_spectrum(input_size),
        center_bin=snippet.to_bins(snippet.offset_hz, input_size),
        bin_count=bin_count,
        sample_count=WINDOW_SAMPLES,
    )
    spectrum = compute_padded_fft(normalise_power(baseband), WINDOW_SAMPLES).copy()
    _limit_narrowband_interference(spectrum, bin_count)
    inverse = get_fft_plan("inverse", WINDOW_SAMPLES)
    inverse.input_buffer[:] = spectrum
    baseband = np.divide(inverse.run(), WINDOW_SAMPLES, dtype=np.complex64)
    for is_mirrored, matched_filter in zip((False, True), _get_chirp_filters(), strict=True):
        np.multiply(spectrum, matched_filter, out=inverse.input_buffer)
        position, first_correlation = _find_best_lag(inverse.run(), baseband)
        if first_correlation >= MIN_CORRELATION:
            body = baseband[position + REFERENCE_DISTANCE :][: frame.FFT_SIZE]
            second_correlation = _correlate_second_reference(body.conj() if is_mirrored else body)
            if second_correlation >= MIN_CORRELATION:
                return SyncResult(min(first_correlation, second_correlation), position / frame.SAMPLE_RATE, is_mirrored)
    return None


@cache
def get_reference_spectrum(symbol_index: int) -> Complex64:
    """Return a reference symbol's spectrum, in FFT order, scaled so that the symbol has unit energy."""
    spectrum = np.zeros(frame.FFT_SIZE, np.complex64)
    scale = np.sqrt(frame.FFT_SIZE / frame.ACTIVE_SUBCARRIER_COUNT)
    spectrum[frame.SUBCARRIERS] = frame.create_zadoff_chu(frame.REFERENCE_ROOTS[symbol_index]) * scale
    return spectrum


@cache
def _get_chirp_filters() -> Complex64:
    """Return the frequency responses that match the first reference symbol and its mirror image."""
    chirp = np.fft.ifft(get_reference_spectrum(frame.FIRST_REFERENCE))
    return (np.fft.fft([chirp, chirp.conj()], WINDOW_SAMPLES).conj() / WINDOW_SAMPLES).astype(np.complex64)


def _correlate_second_reference(body: Complex64) -> float:
    """Return the highest squared, normalised correlation over all fractional shifts and cyclic delays."""
    forward = get_fft_plan("forward", *FRACTIONAL_SHIFTS.shape)
    inverse = get_fft_plan("inverse", *FRACTIONAL_SHIFTS.shape)
    np.multiply(FRACTIONAL_SHIFTS, body, out=forward.input_buffer)
    np.multiply(forward.run(), get_reference_spectrum(frame.SECOND_REFERENCE).conj(), out=inverse.input_buffer)
    peak = float(np.abs(inverse.run()).max()) / frame.FFT_SIZE
    return peak**2 / (float(np.vdot(body, body).real) + 1e-3)


@jit_kernel
def _limit_narrowband_interference(spectrum: Complex64, bin_count: int) -> None:
    """Attenuate, in place, the blocks that are far above the median of the `bin_count` occupied bins."""
    block_powers = np.empty(len(spectrum) // _LIMITER_BLOCK_BINS, np.float32)
    for block in range(len(block_powers)):
        power = np.float32(0)
        for value in spectrum[block * _LIMITER_BLOCK_BINS : (block + 1) * _LIMITER_BLOCK_BINS]:
            power += value.real**2 + value.imag**2
        block_powers[block] = power
    max_power = _LIMITER_RATIO * np.sort(block_powers)[len(block_powers) - bin_count // _LIMITER_BLOCK_BINS // 2]
    for block in range(len(block_powers)):
        if block_powers[block] > max_power > 0:
            for i in range(block * _LIMITER_BLOCK_BINS, (block + 1) * _LIMITER_BLOCK_BINS):
                spectrum[i] *= np.sqrt(max_power / block_powers[block])


@jit_kernel
def _find_best_lag(correlation: Complex64, baseband: Complex64) -> tuple[int, float]:
    """Return the lag at which the squared `correlation`, over the energy of one symbol, is highest, and that ratio."""
    power: Float32 = baseband.real**2 + baseband.imag**2
    energy = power[: frame.FFT_SIZE].sum() + _ENERGY_FLOOR_FRACTION * power.mean() * frame.FFT_SIZE + 1e-3
    best_lag = 0
    best_ratio = 0.0
    for lag in range(len(baseband) - REFERENCE_DISTANCE - frame.FFT_SIZE):
        matched_energy = correlation[lag].real ** 2 + correlation[lag].imag ** 2
        if matched_energy > best_ratio * energy:
            best_lag = lag
            best_ratio = matched_energy / energy
        energy += power[lag + frame.FFT_SIZE] - power[lag]
    return best_lag, best_ratio
