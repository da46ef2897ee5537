"""Interference from power supplies that switch near the line rate of analog video.

No recording of one was available: the three forms are the usual mechanisms, with assumed ranges of parameters.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Float64
from dronewatch.sim.analog import get_video_timing
from dronewatch.sim.scene import Transmitter
from dronewatch.sim.scene_context import SceneContext, TransmitterFactory
from dronewatch.sim.waveform import Rng, Waveform, draw_log_uniform, modulate_frequency

_RATE_RANGE_HZ = (15.4e3, 16e3)
_LINE_LOCKED_PROBABILITY = 0.3  # of a rate that equals a line rate, as in a cathode-ray display
_DRIFT_RANGE = (1e-4, 1e-2)  # the peak deviation, as a fraction of the rate
_DRIFT_PERIOD_RANGE_S = (0.5, 10)
# A transmitter is a sequence of segments, each of which has a constant rate.
_PERIODS_PER_SEGMENT = 200
_DRIFT_STEP_COUNT = 7


class _Emission(NamedTuple):
    family: str
    width_hz: float
    # Returns the samples, shape (periods, samples per period), given the fraction of the period of each column.
    generate_periods: Callable[[Rng, Float64], Array]


def _draw_harmonic_comb(rng: Rng) -> _Emission:
    """Both edges of the switch excite a damped resonance, which gives a line at every harmonic of the rate."""
    width_hz = draw_log_uniform(rng, 1e6, 10e6)
    duty_cycle = rng.uniform(0.07, 0.5)
    decay_samples = draw_log_uniform(rng, 1, 10)
    second_edge_gain = rng.uniform(0.2, 1) * np.exp(2j * np.pi * rng.random())

    def generate_periods(_: Rng, fractions: Float64) -> Array:
        pulse = np.exp(-np.arange(len(fractions)) / decay_samples)
        period = pulse + second_edge_gain * np.roll(pulse, round(duty_cycle * len(fractions)))
        return np.tile(period, (_PERIODS_PER_SEGMENT, 1))

    return _Emission("noise", width_hz, generate_periods)


def _draw_gated_noise(rng: Rng) -> _Emission:
    """Broadband noise that is stronger while the switch conducts."""
    width_hz = draw_log_uniform(rng, 0.5e6, 20e6)
    duty_cycle = draw_log_uniform(rng, 0.05, 0.5)
    off_amplitude = rng.uniform(0, 0.5)

    def generate_periods(payload_rng: Rng, fractions: Float64) -> Array:
        noise = payload_rng.standard_normal((_PERIODS_PER_SEGMENT, 2 * len(fractions)), np.float32).view(np.complex64)
        periods: Array = noise * np.where(fractions < duty_cycle, 1, off_amplitude)
        return periods

    return _Emission("noise", width_hz, generate_periods)


def _draw_modulated_carrier(rng: Rng) -> _Emission:
    """An oscillator whose amplitude, frequency or both follow the supply's triangular ripple."""
    width_hz = draw_log_uniform(rng, 0.2e6, 2e6)
    duty_cycle = rng.uniform(0.07, 0.5)
    has_am, has_fm = rng.choice([(True, False), (False, True), (True, True)])
    depth = has_am * rng.uniform(0.3, 1)
    deviation_cycles_per_sample = has_fm * rng.uniform(0.1, 0.35)

    def generate_periods(_: Rng, fractions: Float64) -> Array:
        ripple = np.interp(fractions, (0, duty_cycle, 1), (-1, 1, -1))
        period = (1 + depth * ripple) * modulate_frequency(deviation_cycles_per_sample * (ripple - ripple.mean()), 1)
        return np.tile(period, (_PERIODS_PER_SEGMENT, 1))

    return _Emission("carrier", width_hz, generate_periods)


def _create_segment_waveform(emission: _Emission, rate_hz: float) -> Waveform:
    period_samples = round(emission.width_hz / _RATE_RANGE_HZ[0])
    fractions = np.arange(period_samples) / period_samples
    return Waveform(
        emission.family,
        emission.width_hz,
        _PERIODS_PER_SEGMENT / rate_hz,
        period_samples * rate_hz,
        lambda rng: emission.generate_periods(rng, fractions).ravel(),
    )


def _create_supply_transmitters(
    context: SceneContext, snr_db: float, *, draw_emission: Callable[[Rng], _Emission], is_drifting: bool
) -> list[Transmitter]:
    """A continuous emission inside the passband, at any tuning. A drifting rate varies sinusoidally."""
    rng = context.rng
    emission = draw_emission(rng)
    rate_hz = rng.uniform(*_RATE_RANGE_HZ)
    if rng.random() < _LINE_LOCKED_PROBABILITY:
        rate_hz = 1 / get_video_timing(str(rng.choice(["NTSC", "PAL"])), line_count=1)[1]
    drift = is_drifting * draw_log_uniform(rng, *_DRIFT_RANGE)
    rates_hz = rate_hz * (1 + drift * np.linspace(-1, 1, _DRIFT_STEP_COUNT))
    waveforms = [_create_segment_waveform(emission, step_rate_hz) for step_rate_hz in rates_hz]

    nominal_starts_s = np.arange(0, context.duration_s, waveforms[-1].duration_s)
    if is_drifting:
        cycles = nominal_starts_s / draw_log_uniform(rng, *_DRIFT_PERIOD_RANGE_S) + rng.random()
        step_indices = np.rint((1 + np.sin(2 * np.pi * cycles)) / 2 * (_DRIFT_STEP_COUNT - 1)).astype(int)
    else:  # the steps then differ only in their noise
        step_indices = rng.integers(_DRIFT_STEP_COUNT, size=len(nominal_starts_s))
    durations_s = _PERIODS_PER_SEGMENT / rates_hz[step_indices]
    starts_s = np.cumsum(durations_s) - durations_s
    center_hz = context.center_hz + rng.uniform(-0.4, 0.4) * context.width_hz
    return [
        context.create_transmitter(
            "supply", waveforms, starts_s, center_hz, snr_db=snr_db, waveform_indices=step_indices, clock_ppm=0
        )
    ]


_EMISSIONS = {"comb": _draw_harmonic_comb, "noise": _draw_gated_noise, "carrier": _draw_modulated_carrier}
SWITCHING_SUPPLIES: dict[str, TransmitterFactory] = {
    f"supply-{name}{suffix}": partial(_create_supply_transmitters, draw_emission=draw, is_drifting=bool(suffix))
    for name, draw in _EMISSIONS.items()
    for suffix in ("", "-drifting")
}
