"""The measurement of one LoRa packet's preamble and start-of-frame delimiter, with their matched filters.

A chirp that is n lines higher and n chips later lies on the same line in time and frequency. The band that the
preamble occupies resolves that ambiguity roughly, and the reversed chirps of the delimiter resolve it exactly.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32
from dronewatch.dsp.fft import compute_padded_fft
from dronewatch.rf.channeliser import Channeliser, plan_channel
from dronewatch.rf.detectors.weak_lora.kernels import dechirp_symbols
from dronewatch.rf.detectors.weak_lora.modes import SYNC_SYMBOLS, Modulation

# A chirp is summed in parts, so that its band can be moved by up to a quarter of its width in either direction.
_PARTS_PER_SYMBOL = 16
_SPAN_PARTS = 24
_SPAN_SYMBOLS = _SPAN_PARTS / _PARTS_PER_SYMBOL  # and the width of the extracted channel, in bandwidths
_DELAYS_CHIPS = np.array([-1 / 3, 0, 1 / 3])
_SHIFTS_SYMBOLS = np.linspace(-1, 1, _SPAN_PARTS - _PARTS_PER_SYMBOL + 1) * (_SPAN_SYMBOLS - 1) / 2
_FREQUENCY_STEPS_PER_BIN = 3  # in a bin of the whole preamble's spectrum
# The power at neighbouring lags replaces the channel's mean power if it is higher by this ratio: 3 standard errors.
_LAG_LEVEL_MARGIN = 1.3
# The effective number of equal symbols. A preamble at its threshold has about 5, and a strong payload has 1 or 2.
_MIN_COHERENT_SYMBOLS = 3.5
# The symbols after a preamble have none of its amplitude. Those of a longer preamble or a periodic signal have all.
_TRAILING_SYMBOLS = 8
_MAX_TRAILING_AMPLITUDE = 0.5
# The delimiter chooses among the ends at which the preamble's statistic is within this ratio of its maximum.
_END_STATISTIC_RATIO = 0.6
MAX_SHIFT_SYMBOLS = 1 / 8  # the correction that the delimiter can make: two parts
# An error of one line moves the tone of two reversed chirps by this many bins. Those between are searched too, because
# a modulator with discrete frequency steps can offset its reversed chirps by a fraction of a line.
_DELIMITER_BINS_PER_LINE = 4
# Strong bursts keep this power relative to the noise, so that the noise beside a strong preamble does not outweigh it.
_MIN_BURST_POWER = 0.1
_MIN_POWER = 1e-30
_MAX_SNR = 100.0  # above this, the estimate is limited by the mismatch of the filter


class PreambleProbe(NamedTuple):
    """Where a preamble may be. Times are in the segment."""

    modulation: Modulation
    direction: int
    offset_hz: float  # a spectral line near the channel's centre
    max_frequency_error: float  # in line spacings
    last_chirp_s: float  # the earliest time at which the last chirp may pass through `offset_hz`
    end_count: int  # the number of consecutive symbols that may be the last
    max_time_error_s: float  # 0 if the chirp's phase has been measured
    min_statistic: float

    @property
    def start_s(self) -> float:
        return self.last_chirp_s - (self.modulation.min_preamble_symbols + 1) * self.modulation.symbol_s

    @property
    def stop_s(self) -> float:
        return self.last_chirp_s + (self.end_count + _TRAILING_SYMBOLS + 1) * self.modulation.symbol_s


class Preamble(NamedTuple):
    offset_hz: float  # the carrier
    end_s: float  # in the segment
    statistic: float  # the matched filter's output power, relative to its mean on noise
    delimiter_statistic: float  # the same for the delimiter, less the logarithm of the number of its hypotheses
    snr: float  # in-band, linear


class _Dechirper:
    """The baseband of one probe."""

    def __init__(self, channeliser: Channeliser, probe: PreambleProbe) -> None:
        input_rate = channeliser.geometry.sample_rate
        self._modulation = probe.modulation
        width_hz = _SPAN_SYMBOLS * probe.modulation.bandwidth_hz
        offset_hz = min(max(probe.offset_hz, -input_rate / 2), input_rate / 2)
        self._channel = plan_channel(
            channeliser.geometry,
            offset_hz=offset_hz,
            width_hz=width_hz,
            min_sample_rate=width_hz + channeliser.geometry.bin_hz,  # with room for the filter's edges
        )
        start, stop = int(probe.start_s * input_rate), int(probe.stop_s * input_rate)
        # Excision would attenuate a strong chirp, which is narrow within a block, and distort its SNR.
        baseband = channeliser.extract_channel(self._channel, start, stop, is_excised=False)
        self._samples = baseband.samples
        if baseband.weights.min(initial=1) < _MIN_BURST_POWER:
            # A burst's weight is also its power after weighting.
            gains = np.sqrt(np.maximum(np.float32(_MIN_BURST_POWER) / baseband.weights, 1))
            self._samples *= np.repeat(gains, baseband.group_samples)[: len(self._samples)]
        self._start_s = baseband.start / input_rate
        noise_width_hz = min(width_hz, (width_hz + input_rate) / 2 - abs(offset_hz))  # the part in the passband
        self._oversampling = self._channel.sample_rate / noise_width_hz

    def sum_chirps(
        self, time_s: float, offset_hz: float, direction: int, *, shape: tuple[int, int], span_symbols: float
    ) -> tuple[Complex64, Float32]:
        """Dechirp consecutive symbols from the one that passes through `offset_hz` at `time_s`.

        Return their partial sums, of `shape` (symbols, parts), and the variance of each symbol's sum on noise.
        """
        sample_rate = self._channel.sample_rate
        symbol_samples = self._modulation.symbol_s * sample_rate
        sums = np.zeros(shape, np.complex64)
        energies = np.empty(len(sums), np.float32)
        dechirp_symbols(
            self._samples,
            (time_s - self._start_s) * sample_rate,
            symbol_samples,
            span_symbols * symbol_samples,
            (offset_hz - self._channel.offset_hz) / sample_rate,
            direction * self._modulation.bandwidth_hz / sample_rate / symbol_samples,
            sums,
            energies,
        )
        return sums, energies * np.float32(self._oversampling) + np.float32(_MIN_POWER)


def measure_preamble(channeliser: Channeliser, probe: PreambleProbe) -> Preamble | None:
    """Return the preamble at `probe`, or None if there is none that reaches its `min_statistic` and then ends."""
    modulation = probe.modulation
    symbol_s, chip_count, length = modulation.symbol_s, modulation.chip_count, modulation.min_preamble_symbols
    dechirper = _Dechirper(channeliser, probe)
    first_chirp_s = probe.last_chirp_s - (length - 1) * symbol_s
    if probe.max_time_error_s:
        first_chirp_s += _measure_delay_s(dechirper, probe, first_chirp_s + probe.end_count // 2 * symbol_s)
    row_count = length + probe.end_count - 1 + _TRAILING_SYMBOLS
    parts, variances = dechirper.sum_chirps(
        first_chirp_s, probe.offset_hz, probe.direction, shape=(row_count, _SPAN_PARTS), span_symbols=_SPAN_SYMBOLS
    )
    frequencies, symbol_weights, end_masks = _create_symbol_weights(length, probe.end_count, probe.max_frequency_error)
    symbols = parts @ _create_part_weights()  # shape (symbols, shifts x delays)
    powers = _compute_power(symbol_weights @ symbols).reshape(probe.end_count, -1)
    end_powers = powers.max(axis=1)
    end_variances = end_masks @ variances
    # The parts' own power is that of the lags within 8 chips. The peak's share of it is removed.
    part_count = length * _PARTS_PER_SYMBOL
    part_energies = end_masks @ _compute_power(parts).sum(axis=1)
    lag_variances = (part_energies - end_powers / part_count) / _SPAN_SYMBOLS
    statistics = end_powers / np.maximum(end_variances, lag_variances / _LAG_LEVEL_MARGIN)
    best_end = int(statistics.argmax())
    if statistics[best_end] < probe.min_statistic:
        return None

    frequency_index, column = divmod(int(powers[best_end].argmax()), symbols.shape[1])
    shift_index, delay_index = divmod(column, len(_DELAYS_CHIPS))
    line_shift = float(frequencies[frequency_index] + probe.direction * _SHIFTS_SYMBOLS[shift_index] * chip_count)
    offset_hz = probe.offset_hz + line_shift / symbol_s
    first_chirp_s += probe.direction * (line_shift + float(_DELAYS_CHIPS[delay_index])) / modulation.bandwidth_hz
    ends = (statistics >= _END_STATISTIC_RATIO * statistics[best_end]).nonzero()[0]
    delimiter_statistics, line_errors = _measure_delimiters(
        dechirper, probe, first_chirp_s + (length + SYNC_SYMBOLS) * symbol_s, offset_hz, ends
    )
    choice = int((statistics[ends] + delimiter_statistics).argmax())
    end = int(ends[choice])

    amplitudes = symbols[:, column] * np.exp(-2j * np.pi * frequencies[frequency_index] * np.arange(row_count))
    preamble, trailing = amplitudes[end : end + length], amplitudes[end + length :][:_TRAILING_SYMBOLS]
    is_coherent = abs(preamble.sum()) ** 2 >= _MIN_COHERENT_SYMBOLS * _compute_power(preamble).sum()
    if not is_coherent or abs(trailing.mean()) > _MAX_TRAILING_AMPLITUDE * abs(preamble.mean()):
        return None
    hypothesis_count = len(ends) * (2 * _get_max_delimiter_bin(chip_count) + 1)
    # The ratio of the signal's spectral density to the channel's mean. Symbols that Wi-Fi masks do not lower it.
    signal_ratio = max(float(_compute_power(preamble).sum() / end_variances[end]) - 1, 1.0) / (chip_count - 1)
    line_error = line_errors[choice]
    return Preamble(
        offset_hz=offset_hz + line_error / symbol_s,
        end_s=first_chirp_s + (end + length - 0.5 + probe.direction * line_error / chip_count) * symbol_s,
        statistic=float(statistics[end]),
        delimiter_statistic=float(delimiter_statistics[choice]) - math.log(hypothesis_count),
        snr=signal_ratio / max(1 - signal_ratio / _SPAN_SYMBOLS, _SPAN_SYMBOLS / _MAX_SNR),
    )


def _measure_delay_s(dechirper: _Dechirper, probe: PreambleProbe, first_chirp_s: float) -> float:
    """Return the delay of the chirps from `first_chirp_s`: at most half a symbol, and `probe.max_time_error_s`."""
    modulation = probe.modulation
    chip_count = modulation.chip_count
    shape = (modulation.min_preamble_symbols, round(2 * _SPAN_SYMBOLS * chip_count))
    parts, _ = dechirper.sum_chirps(
        first_chirp_s, probe.offset_hz, probe.direction, shape=shape, span_symbols=_SPAN_SYMBOLS
    )
    # A delay of half a chip moves the tone by one bin.
    max_bin = min(chip_count, math.ceil(2 * probe.max_time_error_s * modulation.bandwidth_hz))
    spectrum = compute_padded_fft(parts.sum(axis=0), 4 * chip_count)
    peak_bin = int(np.abs(spectrum[np.arange(-max_bin, max_bin + 1)]).argmax()) - max_bin
    return -probe.direction * peak_bin / 2 / modulation.bandwidth_hz


def _measure_delimiters(
    dechirper: _Dechirper, probe: PreambleProbe, first_chirp_s: float, offset_hz: float, ends: Array
) -> tuple[Array, list[int]]:
    """Return, for each of `ends`, the statistic of the delimiter and the carrier's distance from `offset_hz` in lines.

    `first_chirp_s` is the time of the first reversed chirp if the end has index 0.
    """
    chip_count = probe.modulation.chip_count
    first_end = int(ends[0])
    parts, variances = dechirper.sum_chirps(
        first_chirp_s + first_end * probe.modulation.symbol_s,
        offset_hz,
        -probe.direction,
        shape=(int(ends[-1]) - first_end + 2, 2 * chip_count),
        span_symbols=1.0,
    )
    max_bin = _get_max_delimiter_bin(chip_count)
    bins = np.arange(-max_bin, max_bin + 1)
    statistics, line_errors = [], []
    for row in (ends - first_end).tolist():
        powers = _compute_power(compute_padded_fft(parts[row : row + 2].reshape(-1), 4 * chip_count)[bins])
        statistics.append(powers.max() / (variances[row] + variances[row + 1]))
        line_errors.append(round((int(powers.argmax()) - max_bin) / _DELIMITER_BINS_PER_LINE))
    return np.array(statistics), line_errors


def _get_max_delimiter_bin(chip_count: int) -> int:
    return int(_DELIMITER_BINS_PER_LINE * MAX_SHIFT_SYMBOLS * chip_count)


def _compute_power(values: Array) -> Array:
    power: Array = values.real**2 + values.imag**2
    return power


@lru_cache(1)
def _create_part_weights() -> Complex64:
    """Return the matrix that sums a symbol's parts for every shift of its band, and for every residual delay."""
    times = (np.arange(_SPAN_PARTS)[:, None, None] + 0.5 - _SPAN_PARTS / 2) / _PARTS_PER_SYMBOL  # in symbols
    weights = (np.abs(times - _SHIFTS_SYMBOLS[:, None]) < 0.5) * np.exp(2j * np.pi * _DELAYS_CHIPS * times)
    matrix: Complex64 = weights.reshape(_SPAN_PARTS, -1).astype(np.complex64)
    return matrix


@lru_cache(64)
def _create_symbol_weights(length: int, end_count: int, max_frequency_error: float) -> tuple[Array, Complex64, Float32]:
    """Return the frequency errors that are tried, in line spacings, and two matrices with a column for each symbol.

    The first sums a preamble of `length` symbols for every end and frequency. The second selects it for every end.
    """
    step = 1 / (_FREQUENCY_STEPS_PER_BIN * length)
    step_count = math.ceil(max_frequency_error / step)
    frequencies = step * np.arange(-step_count, step_count + 1)
    rows = np.arange(length + end_count - 1 + _TRAILING_SYMBOLS)
    positions = rows - np.arange(end_count)[:, None]
    end_masks = (positions >= 0) & (positions < length)
    weights = end_masks[:, None] * np.exp(-2j * np.pi * frequencies[:, None] * rows)
    return frequencies, weights.reshape(-1, len(rows)).astype(np.complex64), end_masks.astype(np.float32)
