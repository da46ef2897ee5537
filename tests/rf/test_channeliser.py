"""The channeliser, against tones and noise whose baseband is known analytically."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dronewatch.dsp.sample_formats import FORMATS, from_complex
from dronewatch.dsp.stft import StftGeometry
from dronewatch.rf import channeliser as channeliser_module
from dronewatch.rf.channeliser import Channeliser, plan_channel, warm_up_channeliser
from dronewatch.rf.sample_history import SampleHistory
from dronewatch.rf.segmentation.noise_floor import NoiseFloor

GEOMETRY = StftGeometry.from_sample_rate(2.4e6)
NOISE_POWER = 1e-3
CHANNEL = plan_channel(GEOMETRY, offset_hz=301e3, width_hz=600e3)
UNPROTECTED = {"is_excised": False, "is_weighted": False}


def create_channelisers(iq, geometry=GEOMETRY, *, sample_format="cf32", bin_powers=NOISE_POWER):
    floor = NoiseFloor(np.full(geometry.bin_count, bin_powers, np.float32), NOISE_POWER, np.zeros((0, 2), int))
    history = SampleHistory(3 * geometry.epoch_samples)
    samples = from_complex(iq, FORMATS[sample_format])
    channelisers = []
    for start in range(0, len(samples), geometry.epoch_samples):
        history.append_samples(samples[start : start + geometry.epoch_samples])
        channelisers.append(Channeliser(geometry, history, floor, channelisers[-1] if channelisers else None))
    return channelisers


def create_noise(sample_count=GEOMETRY.epoch_samples, seed=0):
    return np.sqrt(NOISE_POWER / 2) * np.random.default_rng(seed).standard_normal(2 * sample_count).view(complex)


def create_tone(offset_hz, sample_count=GEOMETRY.epoch_samples, sample_rate=GEOMETRY.sample_rate):
    return np.exp(2j * np.pi * offset_hz / sample_rate * np.arange(sample_count))


def measure_power(samples):
    return np.mean(np.abs(samples) ** 2)


@pytest.mark.parametrize(
    ("sample_rate", "sample_format", "offset_hz", "min_sample_rate"),
    [
        (2.4e6, "cu8", 301e3, 0),
        (2.4e6, "cf32", -1.05e6, 3e6),
        (2.048e6, "cs16", 0.9e6, 1e6),
        (7.68e6, "cs8", -2.0123e6, 1.625e6),
    ],
)
def test_a_tone_is_continuous_across_blocks_and_epochs(sample_rate, sample_format, offset_hz, min_sample_rate):
    geometry = StftGeometry.from_sample_rate(sample_rate)
    tone_hz = offset_hz + 54_321
    iq = 0.5 * create_tone(tone_hz, 2 * geometry.epoch_samples + 5000, sample_rate)
    channel = plan_channel(geometry, offset_hz=offset_hz, width_hz=500e3, min_sample_rate=min_sample_rate)
    channelisers = create_channelisers(iq, geometry, sample_format=sample_format)
    parts = [channeliser.extract_channel(channel, **UNPROTECTED) for channeliser in channelisers]

    samples = np.concatenate([part.samples for part in parts])
    times_s = parts[0].start / sample_rate + np.arange(len(samples)) / channel.sample_rate
    expected = np.exp(2j * np.pi * (tone_hz - channel.offset_hz) * times_s)
    assert channel.sample_rate >= min_sample_rate
    assert len(iq) / sample_rate - times_s[-1] < 0.6e-3
    assert measure_power(samples / np.sqrt(measure_power(samples)) - expected) < 1e-3


def test_noise_has_unit_power_after_whitening():
    tilt = np.linspace(0.5, 3, GEOMETRY.epoch_samples)
    iq = np.fft.ifft(np.fft.fft(create_noise()) * np.fft.ifftshift(tilt))
    (channeliser,) = create_channelisers(iq, bin_powers=NOISE_POWER * tilt[:: len(tilt) // GEOMETRY.bin_count] ** 2)
    assert measure_power(channeliser.extract_channel(CHANNEL).samples) == pytest.approx(1, rel=0.03)
    assert measure_power(channeliser.extract_channel(CHANNEL, is_whitened=False, **UNPROTECTED).samples) > 4


def test_a_strong_carrier_is_excised_and_one_outside_the_channel_is_filtered():
    (inside,) = create_channelisers(create_noise() + 0.5 * create_tone(411e3))
    (outside,) = create_channelisers(create_noise() + 3 * create_tone(-411e3))
    assert measure_power(inside.extract_channel(CHANNEL, **UNPROTECTED).samples) > 500
    assert measure_power(inside.extract_channel(CHANNEL, is_weighted=False).samples) < 1.2
    assert measure_power(outside.extract_channel(CHANNEL, **UNPROTECTED).samples) < 1.05


def test_a_wide_burst_is_down_weighted_and_its_gaps_are_not():
    is_burst = np.arange(GEOMETRY.epoch_samples) % 5000 < 2500
    (channeliser,) = create_channelisers(create_noise() + 30 * is_burst * create_noise(seed=1))
    baseband = channeliser.extract_channel(CHANNEL)
    indices = baseband.start + np.arange(len(baseband.samples)) * GEOMETRY.sample_rate / baseband.sample_rate
    phases = indices % 5000
    assert measure_power(baseband.samples[(phases > 100) & (phases < 2400)]) < 0.01
    assert measure_power(baseband.samples[(phases > 2800) & (phases < 4700)]) == pytest.approx(1, rel=0.1)
    assert np.mean(baseband.weights < 0.5) == pytest.approx(0.55, abs=0.05)


def test_a_range_may_reach_into_earlier_epochs_and_is_clipped_to_those_retained():
    channelisers = create_channelisers(create_noise(5 * GEOMETRY.epoch_samples))
    baseband = channelisers[-1].extract_channel(CHANNEL, -5, 10**9, **UNPROTECTED)
    parts = [channeliser.extract_channel(CHANNEL, **UNPROTECTED).samples for channeliser in channelisers[1:]]
    assert baseband.start == channelisers[1].start
    np.testing.assert_allclose(baseband.samples, np.concatenate(parts), atol=1e-5)
    assert len(channelisers[-1].extract_channel(CHANNEL, 0, 1000).samples) == 0


def test_each_block_is_transformed_once_and_only_on_demand(monkeypatch):
    load_blocks = channeliser_module.load_blocks
    value_counts = []

    def count_values(values, *arguments):
        value_counts.append(len(values))
        load_blocks(values, *arguments)

    monkeypatch.setattr(channeliser_module, "load_blocks", count_values)
    (channeliser,) = create_channelisers(create_noise())
    channeliser.extract_channel(CHANNEL, 30_000, 30_100)
    assert len(value_counts) == 1
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(channeliser.extract_channel, [CHANNEL] * 8))
    assert sum(value_counts) / 2 == pytest.approx(GEOMETRY.epoch_samples, rel=0.03)
    assert all(np.array_equal(result.samples, results[0].samples) for result in results)


def test_a_segment_shorter_than_a_block_has_no_samples():
    (channeliser,) = create_channelisers(create_noise(100))
    assert len(channeliser.extract_channel(CHANNEL).samples) == 0


def test_warm_up_compiles_the_kernel_for_the_sample_format():
    warm_up_channeliser(GEOMETRY, FORMATS["cs16"])
    assert "int16" in {signature[0].dtype.name for signature in channeliser_module.load_blocks.signatures}


def test_a_channel_outside_the_passband_is_refused():
    with pytest.raises(ValueError, match="offset_hz=2000000"):
        plan_channel(GEOMETRY, offset_hz=2e6, width_hz=500e3)
