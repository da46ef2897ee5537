"""The search for OcuSync's Zadoff-Chu sequences, of any root, and their matched filter.

A sequence of length L and root u has the phase -pi u k^2 / L on subcarrier k, plus a term that is linear in k and that
the delay absorbs. The products of subcarriers two apart are then a tone of -2 u / L cycles per subcarrier, which is
called the chirp rate here. It depends neither on the channel nor on the centre frequency, so the products can be summed
over the frames. The lengths 601 and 1201 occur in no reference signal of LTE or NR.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32
from dronewatch.dsp.fft import get_fast_fft_size, get_fft_plan
from dronewatch.rf.detectors.ocusync.links import MIN_VIDEO_WIDTH_HZ
from dronewatch.rf.detectors.weak_ocusync import kernels
from dronewatch.rf.detectors.weak_ocusync.symbols import BATCH_SYMBOLS, SymbolGrid

# By subcarrier spacing: the lengths of one sequence on every subcarrier, and of two interleaved ones.
_SINGLE_LENGTHS = {15e3: (601, 1201), 30e3: (293, 601, 1201)}
_INTERLEAVED_LENGTHS = {15e3: (601, 1201), 30e3: ()}
# O2 and O3 repeat a reference on a grid of slots, and O4's frames are one or two of these fold periods.
_SLOT_S = 0.5e-3
_SLOTS_PER_FOLD = 5
_OVERSAMPLING = 1.5  # of tones and delays
# The folded tone's power relative to the mean. Noise exceeds it in about one search of five, and the
# matched filter rejects those.
_MIN_TONE_SCORE = 13.0
_MAX_CHIRP_RATE_ERROR = 1e-3  # of the tone, including the offset that two interleaved sequences give it
_MIN_SEARCH_REFERENCE_COUNT = 2  # among the BATCH_SYMBOLS that contribute most to the tone
# A comb's score is its matched filter's power relative to the mean over the delays: exponential, with mean 1, on noise.
# With n delays, noise reaches these in a fraction n (1 + 16) exp(-16) and (n exp(-10))^2 of the symbols: about 2e-3.
MIN_SINGLE_SCORE = 16.0  # of the sum of both combs at one delay
MIN_INTERLEAVED_SCORE = 10.0  # of each comb, at its own delay, because they are sent from different antennas
_MIN_COMB_FRACTION = 0.2  # of that sum; the empty comb of a cellular reference has less


class ReferenceSequence(NamedTuple):
    """A hypothesis for the reference symbol."""

    length: int
    chirp_rates: tuple[float, float]  # of the even and of the odd subcarriers

    @property
    def is_interleaved(self) -> bool:
        return self.chirp_rates[0] != self.chirp_rates[1]

    @property
    def carrier_count(self) -> int:
        return self.length * (2 if self.is_interleaved else 1)

    def create_template(self, carrier_count: int) -> Complex64:
        """Return the factors that remove the sequence's phase."""
        indices = np.arange(carrier_count).reshape(-1, 2)
        cycles = (np.array(self.chirp_rates) / 4 * indices**2).reshape(-1)
        phases = (2 * np.pi * (np.rint(cycles) - cycles)).astype(np.float32)
        template: Complex64 = np.cos(phases) + np.complex64(1j) * np.sin(phases)
        return template


class Matches(NamedTuple):
    """The matched filter's peaks. Both arrays have the shape (symbols, combs)."""

    scores: Float32
    delays: Array  # in cycles for each subcarrier of a comb
    is_interleaved: bool

    def find_references(self) -> Array:
        """Return the indices of the symbols that carry the sequence on both combs."""
        weaker_scores = self.scores.min(axis=1)
        if self.is_interleaved:
            return np.flatnonzero(weaker_scores > MIN_INTERLEAVED_SCORE)
        sums = self.scores.sum(axis=1)
        return np.flatnonzero((sums > MIN_SINGLE_SCORE) & (weaker_scores > _MIN_COMB_FRACTION * sums))


def get_delay_count(carrier_count: int) -> int:
    """Return the number of delays at which the matched filter is evaluated."""
    return get_fast_fft_size(_OVERSAMPLING * carrier_count / 2)


def match_sequence(carriers: Complex64, sequence: ReferenceSequence) -> Matches:
    """Correlate each symbol of `carriers`, shape (symbols, subcarriers), with `sequence` at every delay."""
    symbol_count, carrier_count = carriers.shape
    template = sequence.create_template(carrier_count).view(np.float32)
    delay_count = get_delay_count(carrier_count)
    plan = get_fft_plan("forward", BATCH_SYMBOLS, 2, delay_count)
    inputs = plan.input_buffer.view(np.float32)
    spectra = plan.output_buffer.view(np.float32).reshape(2 * BATCH_SYMBOLS, -1)
    values = carriers.view(np.float32)
    powers = np.empty((2 * symbol_count, delay_count), np.float32)
    for first in range(0, symbol_count, BATCH_SYMBOLS):
        kernels.load_combs(values[first : first + BATCH_SYMBOLS], template, inputs)
        plan.run()
        kernels.compute_relative_power(spectra, powers[2 * first : 2 * (first + BATCH_SYMBOLS)])
    if sequence.is_interleaved:
        peak_bins = powers.argmax(axis=1)
    else:
        peak_bins = (powers[::2] + powers[1::2]).argmax(axis=1).repeat(2)
    scores = powers[np.arange(len(powers)), peak_bins]
    return Matches(scores.reshape(-1, 2), peak_bins.reshape(-1, 2) / delay_count, sequence.is_interleaved)


def search_sequence(grid: SymbolGrid) -> ReferenceSequence | None:
    """Return the sequence that best explains the strongest periodic tone in the products, if any does."""
    score, chirp_rate, symbol_indices = _find_folded_tone(grid)
    if score < _MIN_TONE_SCORE:
        return None
    symbols = grid.carriers[symbol_indices]
    products = symbols[:, 2:] * symbols[:, :-2].conj()
    tones = (products * np.exp(-2j * np.pi * chirp_rate * np.arange(products.shape[1])).astype(np.complex64)).sum(1)
    symbols = symbols[np.argsort(-(tones * tones.sum().conj()).real)[:BATCH_SYMBOLS]]
    best_sequence, best_score = None, 0.0
    for sequence in _list_sequences(chirp_rate, grid.spacing_hz):
        matches = match_sequence(symbols, sequence)
        indices = matches.find_references()
        total_score = float(matches.scores[indices].sum())
        if len(indices) >= _MIN_SEARCH_REFERENCE_COUNT and total_score > best_score:
            best_sequence, best_score = sequence, total_score
    return best_sequence


def _find_folded_tone(grid: SymbolGrid) -> tuple[float, float, Array]:
    """Return the score and the chirp rate of the strongest tone at either fold period, and its symbols' indices."""
    symbol_count, carrier_count = grid.carriers.shape
    slot_symbols = round(_SLOT_S / grid.period_s)
    fold_symbols = _SLOTS_PER_FOLD * slot_symbols
    fft_size = get_fast_fft_size(_OVERSAMPLING * carrier_count)
    plan = get_fft_plan("forward", fold_symbols, fft_size)
    plan.input_buffer[:] = 0
    kernels.fold_products(grid.carriers.view(np.float32), plan.input_buffer.view(np.float32))
    spectra = plan.run()
    powers = np.empty((fold_symbols + slot_symbols, fft_size), np.float32)
    slot_spectra = spectra.reshape(_SLOTS_PER_FOLD, slot_symbols, fft_size).sum(axis=0)
    kernels.compute_relative_power(spectra.view(np.float32), powers[:fold_symbols])
    kernels.compute_relative_power(slot_spectra.view(np.float32), powers[fold_symbols:])
    # A symbol whose power varies in time has a tone at zero frequency, and a radar's chirp that sweeps the width of
    # video in one symbol has a tone near it. This excludes 1.3% of the roots at 15 kHz, and 2.4% at 30 kHz.
    guard_bins = math.ceil((2 * grid.spacing_hz / MIN_VIDEO_WIDTH_HZ + _MAX_CHIRP_RATE_ERROR) * fft_size)
    powers[:, :guard_bins] = powers[:, 1 - guard_bins :] = 0
    row, peak_bin = divmod(int(powers.argmax()), fft_size)
    period = fold_symbols if row < fold_symbols else slot_symbols
    return float(powers[row, peak_bin]), peak_bin / fft_size, np.arange(row % period, symbol_count, period)


def _list_sequences(chirp_rate: float, spacing_hz: float) -> Iterator[ReferenceSequence]:
    """Yield OcuSync's sequences whose chirp rate is within _MAX_CHIRP_RATE_ERROR of `chirp_rate`."""
    low, high = chirp_rate - _MAX_CHIRP_RATE_ERROR, chirp_rate + _MAX_CHIRP_RATE_ERROR
    for length in _SINGLE_LENGTHS[spacing_hz]:
        for step in range(math.ceil(low * length), math.floor(high * length) + 1):
            yield ReferenceSequence(length, (step / length, step / length))
    # On every second subcarrier, a root is a step of 1 / (2 L). The roots of the two combs are consecutive.
    for length in _INTERLEAVED_LENGTHS[spacing_hz]:
        for step in range(math.ceil(2 * low * length - 0.5), math.floor(2 * high * length - 0.5) + 1):
            lower_rate, upper_rate = step / (2 * length), (step + 1) / (2 * length)
            yield ReferenceSequence(length, (lower_rate, upper_rate))
            yield ReferenceSequence(length, (upper_rate, lower_rate))
