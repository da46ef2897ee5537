"""The test of a predicted sequence on fresh symbols: it must be exact, wide, and open bursts of data.

- An uplink's, a sidelink's and DroneID's references follow other symbols, so they open no burst.
- A sounding reference, which may open one, is on one comb and has another length, and so another chirp rate.
- A control link's reference is too narrow.
"""

import math
from statistics import median
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32
from dronewatch.rf.detectors.ocusync.links import MIN_VIDEO_WIDTH_HZ, reaches_passband_edge
from dronewatch.rf.detectors.ocusync.prefixes import SUBCARRIER_SPACINGS_HZ
from dronewatch.rf.detectors.ocusync.reference import find_largest_sum
from dronewatch.rf.detectors.weak_ocusync.sequences import ReferenceSequence, match_sequence
from dronewatch.rf.detectors.weak_ocusync.symbols import BATCH_SYMBOLS, TILE_HZ, SymbolGrid

_MIN_REFERENCE_COUNT = 2
_MAX_MEASURED_REFERENCES = 2 * BATCH_SYMBOLS  # for the band and the chirp rate
# The band ends where the sequence's amplitude stays below this fraction of its mean in the band.
_BAND_EDGE_FRACTION = 0.35
_BAND_ITERATIONS = 3
# The band's width relative to that of the whole sequence. A fade can mask a part, and the passband's edge any part.
_MIN_WIDTH_RATIO = 0.55
_MAX_WIDTH_RATIO = 1.25
# The fraction of the sequence's power that the matched filter's peak collects. It is 1 for the exact chirp rate, and
# about 1 / n with n equal paths. A sequence of another length has less, as do 96% of an LTE uplink's references.
_MIN_PEAK_FRACTION = 0.22

# Times are in symbols of 15 kHz. Power is compared in windows of this length: a sidelink's first reference follows two.
_WINDOW_SYMBOLS = 2
# Other traffic starts as often at these times after a reference as at the reference, and OcuSync never does.
CONTROL_DELAYS = (2, 3, 4)
# A rise in power is a burst's start if it exceeds this many standard deviations, and belongs to another signal if it
# exceeds this multiple of the sequence's power in the strongest path, or if the two windows of data differ by as much.
_MIN_RISE_DEVIATIONS = 3.0
_MAX_RISE = 4.0
_MIN_REFERENCE_RISE = 0.5  # of the sequence's power: 1 after silence, and 0 after data
_MEDIAN_DEVIATION_RATIO = math.sqrt(math.pi / 2)  # of a median's standard deviation to a mean's


class Opening(NamedTuple):
    """A burst whose first symbol is a reference."""

    start_s: float  # in the samples
    duration_s: float
    snr: float  # of its data


class Confirmation(NamedTuple):
    reference_count: int
    openings: list[Opening]
    control_count: int  # rises in power at CONTROL_DELAYS
    offset_hz: float  # from the tuning
    width_hz: float


def confirm_sequence(grid: SymbolGrid, sequence: ReferenceSequence) -> Confirmation | None:
    """Return the measurements of the references in `grid`, or None if they are not those of a video link."""
    matches = match_sequence(grid.carriers, sequence)
    indices = matches.find_references()
    # One comb of a 15 kHz symbol resembles two consecutive references at 30 kHz.
    indices = indices[~np.isin(indices, np.r_[indices - 1, indices + 1])]
    if len(indices) < _MIN_REFERENCE_COUNT:
        return None
    strongest = indices[np.argsort(-matches.scores[indices].sum(axis=1))[:_MAX_MEASURED_REFERENCES]]
    combs = _remove_sequence(grid, sequence, strongest, matches.delays[strongest])
    tiles, reference_width_hz = _measure_band(combs)
    width_hz = (tiles.stop - tiles.start) * TILE_HZ
    offset_hz = (tiles.start + tiles.stop - grid.levels.shape[1]) / 2 * TILE_HZ
    width_ratio = width_hz / (sequence.carrier_count * grid.spacing_hz)
    is_complete = width_ratio > _MIN_WIDTH_RATIO or reaches_passband_edge(offset_hz, width_hz, grid.sample_rate)
    if reference_width_hz < MIN_VIDEO_WIDTH_HZ or width_ratio > _MAX_WIDTH_RATIO or not is_complete:
        return None
    if not _has_exact_rate(combs[:, tiles].reshape(len(combs), -1, 2)):
        return None

    # The median over the tiles ignores narrow signals, such as Bluetooth.
    levels = np.median(grid.levels[:, tiles], axis=1)
    carrier_count = round(width_hz / grid.spacing_hz)
    band = grid.carriers[indices]
    band[:, : tiles.start * grid.tile_carriers] = band[:, tiles.stop * grid.tile_carriers :] = 0
    sequence_levels = levels[indices] * match_sequence(band, sequence).scores.sum(axis=1) / carrier_count
    openings, control_count = find_openings(grid, levels, indices, sequence_levels, carrier_count)
    return Confirmation(len(indices), openings, control_count, offset_hz, width_hz)


def _remove_sequence(grid: SymbolGrid, sequence: ReferenceSequence, indices: Array, delays: Array) -> Complex64:
    """Return the symbols at `indices` without `sequence` and `delays`, shape (symbols, tiles, subcarriers, combs)."""
    carrier_count = grid.carriers.shape[1]
    combs: Complex64 = (grid.carriers[indices] * sequence.create_template(carrier_count)).reshape(len(indices), -1, 2)
    phases = (-2 * np.pi * delays[:, None] * np.arange(carrier_count // 2)[:, None]).astype(np.float32)
    combs *= np.cos(phases) + np.complex64(1j) * np.sin(phases)
    return combs.reshape(len(indices), grid.levels.shape[1], -1, 2)


def _measure_band(combs: Complex64) -> tuple[slice, float]:
    """Return the tiles in which `combs`, from `_remove_sequence`, are coherent.

    Also return the median width of one symbol's band, which is less if the symbols are those of a hopping link.
    """
    sums = combs.sum(axis=2)
    amplitudes = (sums * np.exp(-1j * np.angle(sums.sum(axis=1, keepdims=True)))).real.sum(axis=2)
    tiles = slice(0, amplitudes.shape[1])
    for _ in range(_BAND_ITERATIONS):
        tiles = _find_band(amplitudes.sum(axis=0), tiles)
    bands = [_find_band(symbol_amplitudes, tiles) for symbol_amplitudes in amplitudes]
    return tiles, TILE_HZ * median(band.stop - band.start for band in bands)


def _find_band(amplitudes: Array, estimate: slice) -> slice:
    """Return the run of `amplitudes` that exceeds _BAND_EDGE_FRACTION of their mean in `estimate`."""
    return slice(*find_largest_sum((amplitudes - _BAND_EDGE_FRACTION * amplitudes[estimate].mean()).astype(np.float32)))


def _has_exact_rate(combs: Complex64) -> bool:
    """Return whether the sum over the subcarriers of `combs`, shape (symbols, subcarriers, 2), collects their power.

    The products of adjacent subcarriers measure that power without the noise, whatever the error in the chirp rate.
    """
    peak_powers = (np.abs(combs.mean(axis=1)) ** 2).sum(axis=0)
    sequence_powers = np.abs((combs[:, 1:] * combs[:, :-1].conj()).mean(axis=1).sum(axis=0))
    return bool(np.all(peak_powers > _MIN_PEAK_FRACTION * sequence_powers))


def find_openings(
    grid: SymbolGrid, levels: Float32, indices: Array, sequence_levels: Float32, carrier_count: int
) -> tuple[list[Opening], int]:
    """Return the bursts that start at the references `indices`, and the number that start at CONTROL_DELAYS."""
    scale = round(grid.spacing_hz / SUBCARRIER_SPACINGS_HZ[0])
    window_length = scale * _WINDOW_SYMBOLS
    # Element i is the mean level of the window that starts at symbol i.
    means = np.convolve(levels, np.full(window_length, 1 / window_length), mode="valid")
    last_offset = 1 + max(scale * CONTROL_DELAYS[-1] + window_length, 2 * window_length)
    is_inside = (indices >= 2 * window_length) & (indices + last_offset < len(means))
    indices, sequence_levels = indices[is_inside], sequence_levels[is_inside]
    # Shape (references, delays). The first delay is 0. A window of silence precedes a start, and two of data follow it.
    positions = indices[:, None] + scale * np.array([0, *CONTROL_DELAYS])
    silence_levels = means[positions - window_length]
    first_levels, second_levels = means[positions + 1], means[positions + 1 + window_length]
    rises = (first_levels + second_levels) / 2 - silence_levels
    relative_deviation = _MEDIAN_DEVIATION_RATIO * math.sqrt(1.5 / (window_length * carrier_count))
    is_start = rises > _MIN_RISE_DEVIATIONS * relative_deviation * silence_levels
    is_start &= (rises < _MAX_RISE * sequence_levels[:, None]) & (np.abs(second_levels - first_levels) < rises)
    is_opening = is_start[:, 0] & (levels[indices] - silence_levels[:, 0] > _MIN_REFERENCE_RISE * sequence_levels)
    # A burst that started just before the window of silence has a larger rise there.
    is_opening &= silence_levels[:, 0] - means[indices - 2 * window_length] < rises[:, 0]
    openings = []
    for index, rise in zip(indices[is_opening].tolist(), rises[is_opening, 0].tolist(), strict=True):
        data_count = _count_data_symbols(levels[index + 1 :] - means[index - window_length], rise, window_length)
        # The windows that selected the burst would overestimate its SNR, so the adjacent ones are used.
        snr = float(means[index + 1 + 2 * window_length] / means[index - 2 * window_length]) - 1
        openings.append(Opening(grid.start_s + index * grid.period_s, (1 + data_count) * grid.period_s, snr))
    return openings, int(is_start[:, 1:].sum())


def _count_data_symbols(rises: Array, burst_rise: float, window_length: int) -> int:
    """Return the number of symbols before `rises`, each a level above the silence, falls for two windows."""
    sums = np.cumsum(np.minimum(rises, 2 * burst_rise) - burst_rise / 2)
    has_ended = np.maximum.accumulate(sums) - sums > window_length * burst_rise
    return 1 + int(sums[: has_ended.argmax() or None].argmax())
