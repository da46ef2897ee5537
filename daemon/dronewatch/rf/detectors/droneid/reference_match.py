"""Measure both reference symbols of a burst whose chirp has been located, and from them its carrier error.

A carrier error of m subcarriers delays the correlation peak of root u by -u m / 601 symbols. The first symbol, with
root 600, therefore gives one delay for every error, and each error predicts one delay of the second symbol's peak.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64
from dronewatch.dsp.baseband import extract_channel
from dronewatch.dsp.fft import compute_padded_fft, get_fft_plan
from dronewatch.rf.detectors.droneid import frame
from dronewatch.rf.detectors.droneid.synchronisation import FRACTIONAL_SHIFTS, REFERENCE_DISTANCE

# The input covers this duration, and the body of the first reference symbol starts this far into it.
SEGMENT_S = 0.3e-3
SEGMENT_LEAD_S = 50e-6
# 600 kHz. A clock error of 20 ppm is 116 kHz at 5.8 GHz, and real bursts have been recorded 530 kHz from a channel.
_MAX_ERROR_SUBCARRIERS = 40
_ERRORS = np.arange(-_MAX_ERROR_SUBCARRIERS, _MAX_ERROR_SUBCARRIERS + 1)
_FRACTIONS = np.arange(len(FRACTIONAL_SHIFTS)) / len(FRACTIONAL_SHIFTS)
ERROR_HYPOTHESIS_COUNT = len(_ERRORS) * len(_FRACTIONS)

_SEGMENT_SAMPLES = round(SEGMENT_S * frame.SAMPLE_RATE)
_SEQUENCE_LENGTH = len(frame.SUBCARRIERS)
_FFT_ADVANCE_SAMPLES = 16  # into the cyclic prefix
_MAX_TIMING_ERROR_SAMPLES = 6
_DELAY_OVERSAMPLING = 4
_MIN_ENERGY = 1e-20


class ReferenceMatch(NamedTuple):
    """A score is a squared correlation, scaled so that noise averages 1 and a symbol without noise gives 600."""

    first_score: float
    second_score: float
    error_hz: float  # the carrier's offset, as if the spectrum were not inverted

    @property
    def score(self) -> float:
        return min(self.first_score, self.second_score)


def match_references(samples: Complex64, sample_rate: float, *, is_mirrored: bool) -> ReferenceMatch:
    """Match the first SEGMENT_S of `samples`, a whole channel whose chirp is that of a body at SEGMENT_LEAD_S."""
    input_size = round(SEGMENT_S * sample_rate)
    spectrum = compute_padded_fft(samples, input_size)
    baseband = extract_channel(spectrum, center_bin=0, bin_count=input_size, sample_count=_SEGMENT_SAMPLES)
    start = round(SEGMENT_LEAD_S * frame.SAMPLE_RATE) - _FFT_ADVANCE_SAMPLES
    symbols = baseband[start:].conj() if is_mirrored else baseband[start:]
    first_score, delay_symbols = _match_first_reference(symbols)
    # The rounding of `input_size` stretches the distance between the symbols by a fraction of a sample.
    delay_symbols += (SEGMENT_S * sample_rate / input_size - 1) * REFERENCE_DISTANCE / frame.FFT_SIZE
    second_score, error_subcarriers = _match_second_reference(symbols[REFERENCE_DISTANCE:], delay_symbols)
    return ReferenceMatch(first_score, second_score, error_subcarriers * frame.SUBCARRIER_SPACING_HZ)


def _match_first_reference(samples: Complex64) -> tuple[float, float]:
    """Return the score of the symbol at the start of `samples`, and the delay of its peak in symbols."""
    values = compute_padded_fft(samples, frame.FFT_SIZE)[frame.SUBCARRIERS]
    size = _DELAY_OVERSAMPLING * frame.FFT_SIZE
    first_delay = _DELAY_OVERSAMPLING * (_FFT_ADVANCE_SAMPLES - _MAX_TIMING_ERROR_SAMPLES)
    last_delay = _DELAY_OVERSAMPLING * (_FFT_ADVANCE_SAMPLES + _MAX_TIMING_ERROR_SAMPLES)
    taps = np.abs(compute_padded_fft(values.conj() * _get_first_reference(), size)[first_delay : last_delay + 1])
    index = int(taps.argmax())
    return _compute_score(taps[index], values), (first_delay + index) / size


def _match_second_reference(samples: Complex64, delay_symbols: float) -> tuple[float, float]:
    """Return the best score of the symbol at the start of `samples`, and the carrier error for it, in subcarriers."""
    shifted = get_fft_plan("forward", *FRACTIONAL_SHIFTS.shape)
    np.multiply(FRACTIONAL_SHIFTS, samples[: frame.FFT_SIZE], out=shifted.input_buffer)
    values = shifted.run()[:, frame.SUBCARRIERS]
    correlator = get_fft_plan("forward", len(_FRACTIONS), _SEQUENCE_LENGTH)
    np.multiply(values, _get_second_filters(), out=correlator.input_buffer)
    correlator.input_buffer *= np.exp(2j * np.pi * delay_symbols * frame.SUBCARRIERS).astype(np.complex64)
    root_difference = frame.REFERENCE_ROOTS[frame.SECOND_REFERENCE] - frame.REFERENCE_ROOTS[frame.FIRST_REFERENCE]
    magnitudes = np.abs(correlator.run()[:, root_difference * _ERRORS % _SEQUENCE_LENGTH])
    row, column = divmod(int(magnitudes.argmax()), len(_ERRORS))
    return _compute_score(magnitudes[row, column], values[row]), float(_ERRORS[column] + _FRACTIONS[row])


def _compute_score(magnitude: float, values: Array) -> float:
    return float(magnitude) ** 2 / (float(np.vdot(values, values).real) + _MIN_ENERGY)


@cache
def _get_first_reference() -> Complex64:
    return frame.create_zadoff_chu(frame.REFERENCE_ROOTS[frame.FIRST_REFERENCE])


@cache
def _get_second_filters() -> Complex64:
    """Return the conjugate of the second symbol for each fractional shift, with the delay that the shift removes."""
    ramps = np.exp(-2j * np.pi * np.outer(_FRACTIONS, frame.SUBCARRIERS) / _SEQUENCE_LENGTH)
    filters: Array = ramps * frame.create_zadoff_chu(frame.REFERENCE_ROOTS[frame.SECOND_REFERENCE]).conj()
    return filters.astype(np.complex64)
