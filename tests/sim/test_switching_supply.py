"""Simulated switching supplies."""

import numpy as np
import pytest

from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.switching_supply import SWITCHING_SUPPLIES


def create_supply(name, seed):
    (transmitter,) = SWITCHING_SUPPLIES[name](SceneContext(np.random.default_rng(seed), 10, 915e6, 2.4e6), 0)
    return transmitter


@pytest.mark.parametrize("name", ["supply-comb", "supply-noise", "supply-carrier"])
@pytest.mark.parametrize("seed", range(3))
def test_supply_is_modulated_near_line_rate(name, seed):
    waveform = create_supply(name, seed).waveforms[0]
    samples = waveform.generate(np.random.default_rng(0))
    assert len(samples) == pytest.approx(waveform.duration_s * waveform.sample_rate)
    # The lag product follows both the amplitude and the frequency. Its lines are harmonics of the switching rate.
    products = np.abs(samples) ** 2 if name == "supply-noise" else samples * np.roll(samples, 1).conj()
    spectrum = np.abs(np.fft.fft(products))[1 : len(samples) // 2]
    rate_hz = np.gcd.reduce(1 + np.flatnonzero(spectrum > 0.3 * spectrum.max())) / waveform.duration_s
    assert 15.4e3 <= rate_hz <= 16e3


@pytest.mark.parametrize("name", SWITCHING_SUPPLIES)
def test_supply_is_continuous_and_drifts_only_if_named_so(name):
    supply = create_supply(name, seed=1)
    ends_s = supply.starts_s + supply.durations_s
    assert supply.starts_s[1:] == pytest.approx(ends_s[:-1], abs=1e-9)
    assert ends_s[-1] >= 10
    assert (np.ptp(supply.durations_s) > 0) == name.endswith("drifting")
