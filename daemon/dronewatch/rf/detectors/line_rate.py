"""FM demodulation, and estimation of the line rate of the composite video in the result."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, Float64, jit_kernel
from dronewatch.dsp.baseband import extract_channel
from dronewatch.dsp.fft import compute_padded_fft, get_fast_fft_size
from dronewatch.rf.snippet import IqSnippet

# The median ratio of a harmonic to the strongest spectral lines between harmonics. Other signals stay below 1.
MIN_CONTRAST = 2.5
BLOCK_SAMPLES = 8192  # the FFT size of the channel filter
HARMONICS = np.arange(1, 8)
# PAL and NTSC, and cheap cameras that are up to half a percent off.
LINE_RATE_RANGE_HZ = (15_540.0, 15_820.0)

_MIN_DEMODULATED_RATE = 400e3
_LINE_RATES_HZ = np.arange(*LINE_RATE_RANGE_HZ, 3.0)
# The picture content puts sidebands within this distance of each harmonic.
_SIDEBAND_HZ = 1000.0
# The harmonics must have this fraction of their mean amplitude in all but one of these parts of the signal.
# A Wi-Fi packet may mask that one.
_PART_COUNT = 8
_MIN_RELATIVE_AMPLITUDE = 0.3


class LineRateEstimate(NamedTuple):
    line_rate_hz: float
    contrast: float


def extract_baseband(snippet: IqSnippet) -> tuple[Iterator[Complex64], float]:
    """Return the snippet's band as consecutive blocks of baseband samples, and their sample rate."""
    bin_count = min(BLOCK_SAMPLES, snippet.to_bins(snippet.width_hz, BLOCK_SAMPLES))
    center_bin = snippet.to_bins(snippet.offset_hz, BLOCK_SAMPLES)
    sample_count = get_fast_fft_size(bin_count)
    blocks = (
        extract_channel(spectrum, center_bin=center_bin, bin_count=bin_count, sample_count=sample_count)
        for spectrum in compute_block_spectra(snippet)
    )
    return blocks, snippet.sample_rate * sample_count / BLOCK_SAMPLES


def compute_block_spectra(snippet: IqSnippet) -> Iterator[Complex64]:
    """Yield the spectrum of each BLOCK_SAMPLES of the snippet. It is valid until the next is requested."""
    for start in range(0, len(snippet.samples) - BLOCK_SAMPLES + 1, BLOCK_SAMPLES):
        yield snippet.compute_spectrum(BLOCK_SAMPLES, start=start)


def choose_decimation(baseband_rate: float) -> int:
    """Return the largest power of two by which a demodulated signal can be decimated and keep its harmonics."""
    return 1 << int(np.log2(baseband_rate / _MIN_DEMODULATED_RATE))


def demodulate_fm(snippet: IqSnippet) -> tuple[Float32, float]:
    """Return the instantaneous frequency of the snippet's band, and the sample rate of that result.

    The frequency is in Hz, relative to its mean, and averaged over about 2 us.
    """
    blocks, baseband_rate = extract_baseband(snippet)
    decimation = choose_decimation(baseband_rate)
    phasors = np.concatenate([sum_lag_products(block, decimation) for block in blocks])
    phasors /= np.abs(phasors) + np.float32(1e-35)
    frequencies_hz = np.angle(phasors * phasors.mean().conj()) * np.float32(baseband_rate / (2 * np.pi))
    return frequencies_hz, baseband_rate / decimation


def estimate_line_rate(video: Float32, sample_rate: float) -> LineRateEstimate | None:
    """Return the line rate, if its harmonics are prominent from the start of `video` to the end."""
    video = video - video.mean()
    fft_size = get_fast_fft_size(2 * len(video))
    power = np.abs(compute_padded_fft(video * np.hanning(len(video)), fft_size)[: fft_size // 2]) ** 2 + 1e-20
    harmonic_powers = power[np.rint(np.outer(_LINE_RATES_HZ, HARMONICS) * fft_size / sample_rate).astype(int)]
    best_index = int(np.argmax(np.log(harmonic_powers).sum(axis=1)))
    line_rate_hz = float(_LINE_RATES_HZ[best_index])

    # One gap lies below each harmonic, and one above the last.
    gaps_hz = np.arange(len(HARMONICS) + 1)[:, None] * line_rate_hz + (_SIDEBAND_HZ, line_rate_hz - _SIDEBAND_HZ)
    gap_peaks = np.array([power[int(low) : int(high)].max() for low, high in gaps_hz * fft_size / sample_rate])
    contrast = float(np.median(harmonic_powers[best_index] / np.sqrt(gap_peaks[:-1] * gap_peaks[1:])))
    if contrast < MIN_CONTRAST:
        return None
    second_lowest_amplitude = np.sort(_compute_part_amplitudes(video, line_rate_hz / sample_rate))[1]
    if second_lowest_amplitude < _MIN_RELATIVE_AMPLITUDE:
        return None
    return LineRateEstimate(line_rate_hz, contrast)


def mix_harmonics(values: Array, cycles_per_sample: float) -> Array:
    """Return `values` with each harmonic of `cycles_per_sample` shifted to 0 Hz, shape (harmonics, n)."""
    fundamental = np.exp(-2j * np.pi * cycles_per_sample * np.arange(len(values)))
    mixed: Array = np.cumprod(np.broadcast_to(fundamental, (len(HARMONICS), len(values))), axis=0) * values
    return mixed


def _compute_part_amplitudes(video: Float32, cycles_per_sample: float) -> Float64:
    """Return, for each part of `video`, the in-phase amplitude of the harmonics relative to their mean over all parts.

    It is the median over the harmonics, since the sync pulses are in the higher ones.
    """
    sample_count = len(video) // _PART_COUNT * _PART_COUNT
    mixed = mix_harmonics(video[:sample_count], cycles_per_sample)
    phasors = mixed.reshape(len(HARMONICS), _PART_COUNT, -1).sum(axis=2)
    amplitudes: Float64 = np.median((phasors / phasors.mean(axis=1, keepdims=True)).real, axis=0)
    return amplitudes


@jit_kernel
def sum_lag_products(iq: Complex64, decimation: int) -> Complex64:
    """Return the sum, over each `decimation` samples, of a sample times the conjugate of the previous one."""
    real = np.zeros(len(iq), np.float32)
    imag = np.zeros(len(iq), np.float32)
    for i in range(len(iq) - 1):
        product = iq[i + 1] * iq[i].conjugate()
        real[i + 1] = product.real
        imag[i + 1] = product.imag
    sums = np.empty(len(iq) // decimation, np.complex64)
    for block in range(len(sums)):
        real_sum = imag_sum = np.float32(0)
        for i in range(np.uint64(block * decimation), np.uint64((block + 1) * decimation)):
            real_sum += real[i]
            imag_sum += imag[i]
        sums[block] = complex(real_sum, imag_sum)
    return sums
