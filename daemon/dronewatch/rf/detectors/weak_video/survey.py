"""The inexpensive first stage: the line rate's fundamental in the power of each sub-band of a spectrogram."""

import math
from functools import lru_cache

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, jit_without_refcounts
from dronewatch.dsp.fft import get_fft_plan
from dronewatch.dsp.stft import ENVELOPE_SAMPLES, FRAMES_PER_ROW, Spectrogram
from dronewatch.rf.detectors.line_rate import LINE_RATE_RANGE_HZ

_SUB_BAND_BINS = 4  # about 300 kHz, which holds a sync pulse
_WINDOW_SUB_BANDS = 8  # their scores are summed
# A longer frame than this loses most of the fundamental, because a row has two of them.
_MAX_FRAME_S = 18e-6
_SHORT_FRAME_SAMPLES = ENVELOPE_SAMPLES
# Rows are mixed down by the middle of the range of line rates, and summed in blocks, whose spectrum is oversampled.
_BLOCK_ROWS = 16
_MAX_BLOCK_COUNT = 64
_FFT_SIZE = 2 * _MAX_BLOCK_COUNT
_CENTER_RATE_HZ = sum(LINE_RATE_RANGE_HZ) / 2
_LEVEL_ROW_STEP = 31  # a sub-band's level is the median of rows this far apart
# A cell of noise exceeds this multiple of its level with a probability of 1e-3. A stronger one is ignored as a burst.
_MAX_CELL_RATIO = 3.5
_INTEGRATED_COUNT = 4  # spectrograms
# A sum of n scores of noise has a mean and a variance of about n. About one survey in 300 exceeds this many deviations.
_MIN_DEVIATIONS = 7.0


class LineRateSurvey:
    """Integrates the most recent spectrograms of one tuning."""

    def __init__(self, sample_rate: float, bin_count: int) -> None:
        """`bin_count` is that of the shared spectrogram."""
        self._sample_rate = sample_rate
        self._has_own_spectrogram = bin_count / sample_rate > _MAX_FRAME_S
        self._bin_count = _SHORT_FRAME_SAMPLES if self._has_own_spectrogram else bin_count
        self._row_s = FRAMES_PER_ROW * self._bin_count / sample_rate
        self._rates_hz = _CENTER_RATE_HZ + np.fft.fftfreq(_FFT_SIZE, _BLOCK_ROWS * self._row_s)
        self._is_searched = (self._rates_hz >= LINE_RATE_RANGE_HZ[0]) & (self._rates_hz <= LINE_RATE_RANGE_HZ[1])
        self._scores: list[Float32] = []

    def find_line_rates(self, samples: Array, power: Float32) -> list[tuple[float, float]]:
        """Add `samples`, whose spectrogram is `power`. Return pairs of line rate and offset in Hz, the best first."""
        if self._has_own_spectrogram:
            power = _compute_short_spectrogram(samples)
        power = power[-_BLOCK_ROWS * _MAX_BLOCK_COUNT :]
        level_rows = power[::_LEVEL_ROW_STEP]
        cells = sum(level_rows[:, index::_SUB_BAND_BINS] for index in range(_SUB_BAND_BINS))
        levels = np.sort(cells, axis=0)[len(level_rows) // 2] + np.float32(1e-30)

        blocks = np.zeros((_MAX_BLOCK_COUNT, 2, len(levels)), np.float32)
        _mix_sub_bands(power, 1 / levels, _create_mixer(self._row_s), np.empty_like(levels), blocks)
        plan = get_fft_plan("forward", len(levels), _FFT_SIZE)
        plan.input_buffer[:, _MAX_BLOCK_COUNT:] = 0
        plan.input_buffer.view(np.float32).reshape(len(levels), -1, 2)[:, :_MAX_BLOCK_COUNT] = blocks.transpose(2, 0, 1)
        spectra = np.abs(plan.run()) ** 2
        searched = spectra[:, self._is_searched]
        backgrounds = (spectra.sum(axis=1) - searched.sum(axis=1)) / (_FFT_SIZE - searched.shape[1]) + 1e-12
        self._scores = [*self._scores[1 - _INTEGRATED_COUNT :], searched / backgrounds[:, None]]

        sums = _sum_windows(np.sum(self._scores, axis=0))
        term_count = len(self._scores) * _WINDOW_SUB_BANDS
        is_significant = sums > term_count + _MIN_DEVIATIONS * math.sqrt(term_count)
        if not is_significant.any():
            return []
        # The IQ image and the sidebands of a strong signal have its line rate too, so the highest power decides.
        window_indices = np.argmax(is_significant * _sum_windows(searched * levels[:, None].astype(float) ** 2), axis=0)
        offsets_hz = ((window_indices + _WINDOW_SUB_BANDS / 2) / len(levels) - 0.5) * self._sample_rate
        rates_hz = self._rates_hz[self._is_searched]
        order = np.argsort(-sums.max(axis=0))[: is_significant.any(axis=0).sum()]
        return [(float(rates_hz[index]), float(offsets_hz[index])) for index in order]


def _sum_windows(values: Array) -> Array:
    """Return the sums of each _WINDOW_SUB_BANDS consecutive rows of `values`."""
    totals = np.cumsum(values, axis=0)
    sums: Array = totals[_WINDOW_SUB_BANDS - 1 :].copy()
    sums[1:] -= totals[:-_WINDOW_SUB_BANDS]
    return sums


def _compute_short_spectrogram(samples: Array) -> Float32:
    row_samples = FRAMES_PER_ROW * _SHORT_FRAME_SAMPLES
    row_count = len(samples) // row_samples
    power = np.empty((row_count, _SHORT_FRAME_SAMPLES), np.float32)
    envelope = np.empty(len(samples) // ENVELOPE_SAMPLES, np.float32)
    _create_short_spectrogram().compute_power(samples[: row_count * row_samples], power, envelope)
    return power


@lru_cache(1)
def _create_short_spectrogram() -> Spectrogram:
    return Spectrogram(_SHORT_FRAME_SAMPLES)


@lru_cache(8)
def _create_mixer(row_s: float) -> Complex64:
    mixer: Array = np.exp(-2j * np.pi * _CENTER_RATE_HZ * row_s * np.arange(_BLOCK_ROWS * _MAX_BLOCK_COUNT))
    return mixer.astype(np.complex64)


@jit_without_refcounts
def _mix_sub_bands(power: Float32, gains: Float32, mixer: Complex64, cells: Float32, out: Float32) -> None:
    """Add each row's relative sub-band powers, times `mixer`, to its block of `out`, shape (blocks, 2, sub-bands)."""
    for row in range(len(power)):
        source = power[row]
        for i in range(len(cells)):
            total = np.float32(0)
            for j in range(_SUB_BAND_BINS):
                total += source[_SUB_BAND_BINS * i + j]
            ratio = total * gains[i]
            cells[i] = ratio - np.float32(1) if ratio < np.float32(_MAX_CELL_RATIO) else np.float32(0)
        for part in range(2):
            factor = mixer[row].imag if part else mixer[row].real
            target = out[row // _BLOCK_ROWS, part]
            for i in range(len(cells)):
                target[i] += factor * cells[i]
