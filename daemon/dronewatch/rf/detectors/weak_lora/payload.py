"""The duration of LoRa packets under the noise, from the peaks of their dechirped payload symbols."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.dsp.fft import compute_padded_fft
from dronewatch.rf.channeliser import Channeliser, plan_channel
from dronewatch.rf.detectors.weak_lora.modes import PAYLOAD_DELAY_SYMBOLS, LoraMode, Modulation

_OVERSAMPLING = 4  # enough for linear interpolation to the chips' times
_PEAK_VARIANCE = math.pi**2 / 6  # of the greatest of many exponential variables with a mean of 1
# One duration is preferred to another at this log-likelihood ratio.
_MIN_LOG_LIKELIHOOD_RATIO = 7.0
_FILLED_FRACTION = 0.7  # a packet is of a mode's duration only if the payload continues after this fraction of it
_MIN_POWER = 1e-30


class PayloadProbe(NamedTuple):
    """The payload after a measured preamble, for as long as any mode's may last. Times are in the segment."""

    modulation: Modulation
    direction: int
    offset_hz: float
    preamble_end_s: float

    @property
    def start_s(self) -> float:
        return self.preamble_end_s + PAYLOAD_DELAY_SYMBOLS * self.modulation.symbol_s

    @property
    def stop_s(self) -> float:
        return self.start_s + _count_profile_symbols(self.modulation) * self.modulation.symbol_s


def measure_payload_profile(channeliser: Channeliser, probe: PayloadProbe) -> Array:
    """Return each symbol's peak power after dechirping, relative to its mean power, less the expectation on noise."""
    modulation = probe.modulation
    input_rate = channeliser.geometry.sample_rate
    bandwidth_hz, chip_count = modulation.bandwidth_hz, modulation.chip_count
    channel = plan_channel(
        channeliser.geometry,
        offset_hz=min(max(probe.offset_hz, -input_rate / 2), input_rate / 2),
        width_hz=bandwidth_hz,
        min_sample_rate=_OVERSAMPLING * bandwidth_hz,
    )
    start, stop = int(probe.start_s * input_rate), int(probe.stop_s * input_rate)
    baseband = channeliser.extract_channel(channel, start, stop, is_excised=False)
    chips = np.arange(chip_count)
    chip_times_s = np.arange(_count_profile_symbols(modulation) * chip_count) / bandwidth_hz
    positions = (probe.start_s - baseband.start / input_rate + chip_times_s) * channel.sample_rate
    symbols = np.interp(positions, np.arange(len(baseband.samples)), baseband.samples).reshape(-1, chip_count)
    cycles = probe.direction * (chips - chip_count / 2) ** 2 / (2 * chip_count)
    symbols *= np.exp(-2j * np.pi * (cycles + (probe.offset_hz - channel.offset_hz) / bandwidth_hz * chips))
    powers = np.array([np.abs(compute_padded_fft(symbol, chip_count)) for symbol in symbols]) ** 2
    profile: Array = powers.max(axis=1) / (powers.mean(axis=1) + _MIN_POWER) - np.sum(1 / (chips + 1))
    return profile


def choose_mode_by_duration(
    modulation: Modulation, modes: Sequence[LoraMode], profiles: Sequence[Array]
) -> LoraMode | None:
    """Return the one of `modes` whose duration fits `profiles` clearly best, or None.

    The payload is modelled as a constant level, followed by zero.
    """
    lengths = np.array([_count_payload_symbols(modulation, mode) for mode in modes])
    profile = np.mean(profiles, axis=0)
    level = profile[: math.ceil(_FILLED_FRACTION * lengths.min())].mean()
    log_likelihoods = np.r_[0, np.cumsum(profile - level / 2)] * level * len(profiles) / _PEAK_VARIANCE
    best_index = int(log_likelihoods[lengths].argmax())
    best_length = lengths[best_index]
    other_lengths = [*np.delete(lengths, best_index), int(_FILLED_FRACTION * best_length)]
    margin = log_likelihoods[best_length] - log_likelihoods[other_lengths].max()
    return modes[best_index] if level > 0 and margin >= _MIN_LOG_LIKELIHOOD_RATIO else None


def _count_payload_symbols(modulation: Modulation, mode: LoraMode) -> int:
    """Return the payload's nominal length, or its shortest if the mode's modulation is not defined."""
    definition = mode.variant.mode
    duration_s = mode.duration_s if definition.spreading_factor else definition.duration_ms[0] / 1e3
    return max(1, round(duration_s / modulation.symbol_s - definition.preamble_symbols - PAYLOAD_DELAY_SYMBOLS))


def _count_profile_symbols(modulation: Modulation) -> int:
    return max(_count_payload_symbols(modulation, mode) for mode in (*modulation.modes, *modulation.unspecified_modes))
