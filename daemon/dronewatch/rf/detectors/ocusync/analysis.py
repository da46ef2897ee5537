"""The test of one burst for OcuSync's structure: silence, a Zadoff-Chu symbol on every subcarrier, and OFDM data.

Cellular signals have the same numerology and also use Zadoff-Chu sequences, but in other positions:

- An uplink's or a sidelink's demodulation reference, and LTE's synchronisation signal, follow other symbols.
- A sounding reference, and an NR reference that opens a transmission, occupy one comb.
- A random access preamble repeats its sequence, and has no data.
A radar's chirp resembles the reference, but is followed by no data, or by data in another band.

DroneID's references are its fourth and sixth symbols.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32
from dronewatch.dsp.baseband import extract_channel
from dronewatch.dsp.fft import get_fft_plan
from dronewatch.rf.detectors.ocusync import reference
from dronewatch.rf.detectors.ocusync.prefixes import PREFIX_FRACTION, SUBCARRIER_SPACINGS_HZ, estimate_timing
from dronewatch.rf.snippet import IqSnippet

# A snippet lasts SNIPPET_S, of which LEAD_S precedes the segmenter's start of the burst.
SNIPPET_S = 1e-3
LEAD_S = 320e-6
# The narrowest control link has 73 subcarriers of 15 kHz.
MIN_WIDTH_HZ = 0.7e6
# The baseband's sample rate is one of these multiples of 15 kHz.
FFT_SIZES = (128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096)
# The channel is wider than the segmenter's band, whose edges a weak signal or a fade moves inwards.
_CHANNEL_WIDTH_FACTOR = 1.1
_CHANNEL_MARGIN_HZ = 0.15e6
# The first symbol starts this close to the segmenter's start, which may omit a preamble.
_MAX_ADVANCE_S = 160e-6
_MAX_DELAY_S = 110e-6
_ONSET_COUNT = 3  # the symbols tested, in order of their rise in power
# O4's preamble precedes the grid of the other symbols by this time.
PREAMBLE_GAP_S = 272 / 30.72e6
# The silence before the first symbol, which is twice as long for a band of few subcarriers, and the data after it.
_SILENCE_S = 70e-6
_MIN_WIDE_CARRIER_COUNT = 200
_DATA_S = 290e-6
_TESTED_DATA_SYMBOLS = 4
# An uplink's demodulation reference is this many symbols after a sounding reference.
_UPLINK_REFERENCE_INDEX = 4
_SAME_TONE_CYCLES = 2.0  # across the band

# A short periodic signal, such as Wi-Fi's training field, also gives a tone. If other signal fills the rest of the
# symbol, the tone has a small fraction of the power; if not, a tone at zero frequency is at least as strong.
_MIN_PURITY = 0.4
_MAX_ZERO_TONE = 0.5
# A sequence with more power than the symbol has above the noise floor belongs to a signal that the floor includes.
_MAX_PURITY = 2.0
# Leakage from evenly spaced pilots, such as those of an LTE downlink, gives a tone that is stronger in the subcarriers'
# powers. An echo gives a Zadoff-Chu symbol up to 0.5.
_MAX_POWER_TONE = 0.7
# Above this SNR, even 73 subcarriers give a strong score. The line spectrum of 802.15.4's preamble gives a weak one.
_MAX_WEAK_SCORE_SNR = 5.0
# Powers relative to the reference symbol's. Leakage gives an empty comb up to 0.15, and both combs of OcuSync have 1.
_MIN_COMB_BALANCE = 0.35
# A frequency error fills an empty comb. The few roots that look the same have a slow tone, with fewer cycles
# across the band than this for each subcarrier of the products' distance.
_MAX_COMB_LEAKAGE = 0.3
_MIN_LEAKAGE_TONE_CYCLES = 1.0
# Before an uplink's reference the power above the noise floor is 1, and before OcuSync's it is 0. Clipping raises
# the weak preamble of O3 video to 0.55, which only a band of many subcarriers can tell from 1.
_MAX_NARROW_SILENCE_POWER = 0.35
_MAX_WIDE_SILENCE_POWER = 0.7
# Data has about 1, but a preamble can be over 10 dB stronger or weaker. Much less is leakage after a lone reference.
_MIN_DATA_POWER = 0.03
# The rise in power from the silence to the data, in standard deviations for a signal of constant power.
_MIN_RISE_DEVIATIONS = 4.0
# Data is wider than the reference if this many times its subcarriers rise by this fraction of its own rise. The aliased
# part of a signal has fewer subcarriers, and clipping gives a fraction of up to 0.16.
_MIN_OUTSIDE_CARRIER_RATIO = 1.2
_MAX_OUTSIDE_RISE = 0.4
# A data symbol has at least this fraction of the data's mean power. An idle cell leaves most symbols empty.
_MIN_SYMBOL_POWER_FRACTION = 0.4
# The prefixes of the data have at least this fraction of the correlation that its SNR allows.
_MIN_PREFIX_CORRELATION_FRACTION = 0.3
# Prefixes before the reference, with this significance, are those of a signal that the noise floor includes.
_MAX_SILENCE_PREFIX_SIGNIFICANCE = 8.0
# A later symbol is also a reference if its score is this fraction of the first one's.
_REPEATED_SCORE_FRACTION = 0.4
# Adjacent subcarriers give a tone of relative amplitude 1 for one sequence, and none for two interleaved ones.
_MIN_SINGLE_SEQUENCE_TONE = 0.6

Rejection = Literal["no_reference", "other_structure"]


class BurstStructure(NamedTuple):
    """The measurements of a burst that has OcuSync's structure."""

    start_s: float  # in the snippet
    offset_hz: float  # from the tuning
    width_hz: float
    snr: float
    spacing_hz: float
    score: float  # of the reference symbol
    has_preamble_gap: bool
    is_interleaved: bool  # the reference has a different sequence on each comb


class _Channel:
    """A snippet's band at baseband, with its symbol timing. Positions are the first samples of cyclic prefixes."""

    def __init__(self, snippet: IqSnippet, spacing_hz: float, duration_s: float) -> None:
        width_hz = get_channel_width_hz(snippet.width_hz, snippet.sample_rate)
        self.sample_rate = get_fft_size(width_hz) * SUBCARRIER_SPACINGS_HZ[0]
        self.fft_size = round(self.sample_rate / spacing_hz)
        self.period = self.fft_size * (1 + PREFIX_FRACTION)
        self.prefix_length = round(self.fft_size * PREFIX_FRACTION)
        self.carrier_count = min(int(width_hz / spacing_hz), self.fft_size) // 2 * 2

        input_size = round(SNIPPET_S * snippet.sample_rate)
        self.iq = extract_channel(
            snippet.compute_spectrum(input_size),
            center_bin=snippet.to_bins(snippet.offset_hz, input_size),
            bin_count=snippet.to_bins(width_hz, input_size),
            sample_count=round(SNIPPET_S * self.sample_rate),
        )
        # White noise of power p in the snippet now gives each subcarrier the power p, as in the spectrogram.
        self.iq *= np.float32(math.sqrt(snippet.sample_rate / spacing_hz) / (input_size * self.fft_size))

        self._burst_start = round(LEAD_S * self.sample_rate)
        burst = self.iq[self._burst_start : self._burst_start + round(duration_s * self.sample_rate)]
        timing = estimate_timing(burst, self.sample_rate, spacing_hz)
        self._grid_start = self._burst_start + timing.start_s * self.sample_rate
        self._mixer = np.exp(-1j * timing.phase / self.fft_size * np.arange(self.fft_size)).astype(np.complex64)

    def find_onsets(self) -> list[float]:
        """Return the positions near the segmenter's start at which the power rises most."""
        first = self._burst_start - _MAX_ADVANCE_S * self.sample_rate
        first += (self._grid_start - first) % self.period
        positions = np.arange(first, self._burst_start + _MAX_DELAY_S * self.sample_rate, self.period).tolist()
        rises = [
            self._measure_energy(position, position + 2 * self.period)
            / self._measure_energy(position - 2 * self.period, position)
            for position in positions
        ]
        return [position for _, position in sorted(zip(rises, positions, strict=True), reverse=True)[:_ONSET_COUNT]]

    def demodulate_symbol(self, position: float) -> Complex64:
        """Return the subcarriers of the symbol at `position`, in ascending frequency."""
        start = round(position + self.prefix_length / 2)
        plan = get_fft_plan("forward", self.fft_size)
        np.multiply(self.iq[start : start + self.fft_size], self._mixer, out=plan.input_buffer)
        bins = plan.run()
        return np.concatenate((bins[-self.carrier_count // 2 :], bins[: self.carrier_count // 2]))

    def correlate_prefixes(self, positions: Array) -> float:
        """Return the normalised correlation of the prefixes at `positions` with the ends of their symbols."""
        indices = np.rint(positions).astype(np.int64)[:, None] + np.arange(self.prefix_length)
        early, late = self.iq[indices], self.iq[indices + self.fft_size]
        return float(2 * abs(np.vdot(early, late)) / (abs(np.vdot(early, early) + np.vdot(late, late)) + 1e-30))

    def _measure_energy(self, start: float, stop: float) -> float:
        part = self.iq[round(start) : round(stop)]
        return float(np.vdot(part, part).real) + 1e-30


class _Opening(NamedTuple):
    """A symbol that may be the first of a burst."""

    tones: reference.Tones
    grid_position: float
    gap_samples: float  # by which the symbol precedes `grid_position`
    carriers: Complex64


def get_channel_width_hz(burst_width_hz: float, sample_rate: float) -> float:
    """Return the width of the channel that is extracted for a burst."""
    max_width_hz = min(sample_rate, FFT_SIZES[-1] * SUBCARRIER_SPACINGS_HZ[0])
    return min(_CHANNEL_WIDTH_FACTOR * burst_width_hz + _CHANNEL_MARGIN_HZ, max_width_hz)


def get_fft_size(channel_width_hz: float) -> int:
    """Return the smallest of FFT_SIZES whose baseband holds a channel."""
    return next(size for size in FFT_SIZES if size * SUBCARRIER_SPACINGS_HZ[0] >= channel_width_hz)


def analyse_burst(
    snippet: IqSnippet, *, spacing_hz: float, duration_s: float, floor_powers: Float32
) -> BurstStructure | Rejection:
    """Test the burst that starts about LEAD_S into `snippet`. `floor_powers` is the spectrogram's noise floor."""
    channel = _Channel(snippet, spacing_hz, duration_s)
    opening = _find_opening(channel)
    if opening.tones.score < reference.MIN_SCORE:
        return "no_reference"
    band = reference.measure_band(opening.carriers, opening.tones)
    carrier_count = band.carrier_count
    width_hz = carrier_count * spacing_hz
    tone_cycles = min(min(frequency, 1 - frequency) for frequency in opening.tones.frequencies) * carrier_count / 2
    if width_hz < MIN_WIDTH_HZ or tone_cycles < reference.MIN_TONE_CYCLES:
        return "no_reference"

    offset_hz = snippet.offset_hz + (band.carriers.start + (carrier_count - channel.carrier_count) / 2) * spacing_hz
    offset_hz = math.remainder(offset_hz, snippet.sample_rate)
    frequencies_hz = offset_hz + width_hz * np.linspace(-0.5, 0.5, 33)
    floor_bins = np.rint((frequencies_hz / snippet.sample_rate + 0.5) * len(floor_powers)).astype(np.int64)
    noise_power = float(np.median(floor_powers.take(floor_bins, mode="wrap")))
    signal_power = float(np.mean(np.abs(opening.carriers[band.carriers]) ** 2)) - noise_power
    if band.power < max(_MIN_PURITY * signal_power, band.zero_tone / _MAX_ZERO_TONE, band.power_tone / _MAX_POWER_TONE):
        return "no_reference"
    if band.power > _MAX_PURITY * signal_power or _occupies_one_comb(opening, band, tone_cycles):
        return "other_structure"
    data_power = _validate_surroundings(channel, opening, band, noise_power)
    if data_power is None:
        return "other_structure"
    snr = data_power / noise_power - 1
    if snr > _MAX_WEAK_SCORE_SNR and opening.tones.score < reference.MIN_STRONG_SCORE:
        return "no_reference"
    adjacent_tone = reference.measure_adjacent_tone(opening.carriers[band.carriers], channel.fft_size)
    return BurstStructure(
        start_s=(opening.grid_position - opening.gap_samples) / channel.sample_rate,
        offset_hz=offset_hz,
        width_hz=width_hz,
        snr=snr,
        spacing_hz=spacing_hz,
        score=opening.tones.score,
        has_preamble_gap=opening.gap_samples > 0,
        is_interleaved=adjacent_tone < _MIN_SINGLE_SEQUENCE_TONE * band.power,
    )


def _find_opening(channel: _Channel) -> _Opening:
    """Return the most probable reference symbol among the onsets, with and without a preamble's gap."""
    openings = []
    for position in channel.find_onsets():
        for gap_samples in (0.0, PREAMBLE_GAP_S * channel.sample_rate):
            carriers = channel.demodulate_symbol(position - gap_samples)
            openings.append(_Opening(reference.find_tones(carriers, channel.fft_size), position, gap_samples, carriers))
    return max(openings, key=lambda opening: opening.tones.score)


def _occupies_one_comb(opening: _Opening, band: reference.ReferenceBand, tone_cycles: float) -> bool:
    if min(band.comb_powers) < _MIN_COMB_BALANCE * max(band.comb_powers):
        return True
    carriers = opening.carriers[band.carriers]
    noise_deviation = float(np.mean(np.abs(carriers) ** 2)) / math.sqrt(len(carriers))
    has_leakage = reference.measure_comb_leakage(carriers) > _MAX_COMB_LEAKAGE * band.power + noise_deviation
    return has_leakage and tone_cycles > _MIN_LEAKAGE_TONE_CYCLES * opening.tones.distance


def _validate_surroundings(
    channel: _Channel, opening: _Opening, band: reference.ReferenceBand, noise_power: float
) -> float | None:
    """Return the data's power in one subcarrier if silence precedes the reference and OFDM data follows it."""
    carrier_count = band.carrier_count
    symbol_s = channel.period / channel.sample_rate
    is_wide = carrier_count >= _MIN_WIDE_CARRIER_COUNT
    silence_s = _SILENCE_S if is_wide else 2 * _SILENCE_S
    max_silence_power = (_MAX_WIDE_SILENCE_POWER if is_wide else _MAX_NARROW_SILENCE_POWER) * band.power
    silence_indices = np.arange(1, round(silence_s / symbol_s) + 1)
    silence_positions = opening.grid_position - opening.gap_samples - channel.period * silence_indices
    data_positions = opening.grid_position + channel.period * np.arange(1, round(_DATA_S / symbol_s) + 1)
    silence = np.array([channel.demodulate_symbol(position) for position in silence_positions])
    data = np.array([channel.demodulate_symbol(position) for position in data_positions])
    if _is_data_wider(silence, data, band):
        return None
    silence = silence[:, band.carriers]
    data = data[:, band.carriers]
    silence_powers, data_powers = (np.mean(np.abs(symbols) ** 2, axis=1) for symbols in (silence, data))
    data_power = float(data_powers.mean())

    rise = data_power - silence_powers.mean()
    rise_deviation = data_power * math.sqrt(1 / silence.size + 1 / data.size)
    prefix_sample_count = len(silence) * channel.carrier_count * PREFIX_FRACTION
    silence_significance = channel.correlate_prefixes(silence_positions) ** 2 * prefix_sample_count
    is_after_silence = (
        silence_powers.max() - noise_power < max_silence_power
        and rise > _MIN_RISE_DEVIATIONS * rise_deviation
        and silence_significance < _MAX_SILENCE_PREFIX_SIGNIFICANCE
    )
    expected_correlation = rise * carrier_count / (rise * carrier_count + noise_power * channel.carrier_count)
    has_data = (
        rise > _MIN_DATA_POWER * band.power
        and data_powers.min() > _MIN_SYMBOL_POWER_FRACTION * data_power
        and channel.correlate_prefixes(data_positions) > _MIN_PREFIX_CORRELATION_FRACTION * expected_correlation
    )
    if is_after_silence and has_data and not _has_cellular_references(data, opening, channel.fft_size):
        return data_power
    return None


def _is_data_wider(silence: Complex64, data: Complex64, band: reference.ReferenceBand) -> bool:
    """Return whether `data`, shape (symbols, subcarriers), extends far beyond the reference's band.

    A radar's chirp at the start of a cellular burst has that form. Clipping spreads far less power.
    """
    outside_count = data.shape[1] - band.carrier_count
    if outside_count < _MIN_OUTSIDE_CARRIER_RATIO * band.carrier_count:
        return False
    rises = np.mean(np.abs(data) ** 2, axis=0) - np.mean(np.abs(silence) ** 2, axis=0)
    outside_rise = (rises.sum() - rises[band.carriers].sum()) / outside_count
    return bool(outside_rise > _MAX_OUTSIDE_RISE * rises[band.carriers].mean())


def _has_cellular_references(data: Complex64, opening: _Opening, fft_size: int) -> bool:
    """Return whether the symbols after the first are mostly references, or have an uplink's reference.

    The second case is an uplink that follows the sounding references of two handsets, which fill both combs.
    """
    min_score = max(reference.MIN_SCORE, _REPEATED_SCORE_FRACTION * opening.tones.score)
    later_tones = [reference.find_tones(carriers, fft_size) for carriers in data[:_TESTED_DATA_SYMBOLS]]
    if sum(tones.score > min_score for tones in later_tones) > _TESTED_DATA_SYMBOLS / 2:
        return True
    last_tones = later_tones[_UPLINK_REFERENCE_INDEX - 1]
    if opening.gap_samples or last_tones.score < min_score:
        return False
    # A tone's frequency is proportional to the distance of its products.
    difference = (
        last_tones.frequencies[0] * opening.tones.distance - opening.tones.frequencies[0] * last_tones.distance
    ) / 2
    tolerance = _SAME_TONE_CYCLES * max(last_tones.distance, opening.tones.distance) / data.shape[1]
    return bool(abs(math.remainder(difference, 1)) > tolerance)
