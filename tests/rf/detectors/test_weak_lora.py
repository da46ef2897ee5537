"""LoRa links under the noise, and the chirps that must not be taken for one."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import gammaincc

from dronewatch.errors import ConfigError
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.rf.detectors import registry
from dronewatch.rf.detectors.links.definition import load_link_definitions
from dronewatch.rf.detectors.weak_lora.trains import compute_log_gamma_tail
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.scene import Transmitter
from dronewatch.sim.single_carrier import create_lora_waveform
from dronewatch.sim.waveform import Waveform
from dronewatch.training import trials
from evaluate_lora_noise import measure_noise_tails
from recordings import DATA_DIRECTORY
from weak_link_scenes import create_scene

WEAK_MODULE = "dronewatch.rf.detectors.weak_lora.detector"
BURST_MODULE = "dronewatch.rf.detectors.links.detector"
CENTER_HZ = 915e6
CHANNELS_HZ = CENTER_HZ + np.array([-0.64e6, 0.56e6, -0.04e6, 4e6])  # the last is outside the passband
MODELS = ModelRegistry()


@pytest.fixture(autouse=True)
def _run_only_the_weak_detector(monkeypatch):
    monkeypatch.setattr(registry, "DETECTOR_MODULES", [WEAK_MODULE])


def create_hopper(waveform, interval_ms, packets_per_hop, snr_db, *, span_s=(0.003, 5), channels_hz=CHANNELS_HZ):
    starts_s = np.arange(*span_s, interval_ms / 1e3 * (1 + 30e-6))
    centers_hz = np.resize(np.repeat(channels_hz, packets_per_hop), len(starts_s))
    return Transmitter("lora", [waveform], starts_s, centers_hz, np.zeros(len(starts_s), int), snr_db)


def create_packet(spreading_factor, duration_ms, preamble_symbols=8, **options):
    return create_lora_waveform(
        500e3, spreading_factor, duration_ms / 1e3, preamble_symbols=preamble_symbols, **options
    )


def list_new_alerts(scene, models=MODELS):
    return [alert for alert in trials.generate_new_alerts(scene, models, until_s=np.inf) if alert.state == "new"]


def list_alerts(transmitters, duration_s, center_hz=CENTER_HZ):
    scene = make_scene([], center_hz=center_hz, sample_rate=2.4e6, duration_s=duration_s, seed=1, sample_format="cu8")
    scene.transmitters = transmitters
    return list_new_alerts(scene)


@pytest.mark.parametrize(
    ("packet", "interval_ms", "packets_per_hop", "snr_db", "label", "mode_name"),
    [
        (create_packet(5, 3.216), 4, 4, -9, "expresslrs", "sub-GHz, 250 Hz"),
        (create_packet(6, 4.38, is_inverted=True), 5, 4, -12, "expresslrs", "sub-GHz, 200 Hz or repeated 50 Hz"),
        (create_packet(6, 6.69), 10, 4, -12, "expresslrs", "sub-GHz, 100 Hz full"),
        (create_packet(9, 29.95, 10), 40, 2, -15, "expresslrs", "sub-GHz, 25 Hz"),
        (create_packet(6, 7.9, 9), 20, 1, -10, "frsky", "R9"),
        (create_packet(6, 22.6, 12), 53, 1, -10, "mlrs", "sub-GHz, 19 Hz"),
        # An aircraft's replies at a telemetry ratio of 1:8 differ from mLRS at 31 Hz only in their duration.
        (create_packet(5, 3.216), 32, 1, -6, "expresslrs", "sub-GHz, 250 Hz"),
    ],
)
def test_a_link_under_the_noise_alerts_once_with_its_mode_and_snr(
    packet, interval_ms, packets_per_hop, snr_db, label, mode_name
):
    (alert,) = list_alerts([create_hopper(packet, interval_ms, packets_per_hop, snr_db)], 0.4 + interval_ms / 50)
    assert alert.label == label
    assert alert.reason.endswith(f"({mode_name})")
    assert "under the noise" in alert.reason
    assert alert.rf.snr_db == pytest.approx(snr_db, abs=2.5)


def test_telemetry_in_every_second_slot_does_not_change_the_mode():
    (alert,) = list_alerts([create_hopper(create_packet(6, 4.38), 10, 2, -9)], duration_s=0.5)
    assert "200 Hz" in alert.reason


def test_chirps_that_an_echo_breaks_apart_alert():
    hopper = create_hopper(create_packet(8, 18.56, 10), 20, 4, 15)
    echo = replace(hopper.multipath, delays_s=np.array([0, 3e-6]), gains=np.array([1, -0.95]))
    assert [alert.label for alert in list_alerts([replace(hopper, multipath=echo)], 1.6)] == ["expresslrs"]


def test_a_link_that_fades_in_and_out_is_one_alert(monkeypatch):
    monkeypatch.setattr(registry, "DETECTOR_MODULES", [BURST_MODULE, WEAK_MODULE])
    stages = [((0, 0.6), -11), ((0.6, 1), 15), ((1, 3.8), -11)]
    hoppers = [create_hopper(create_packet(7, 8.77), 10, 4, snr_db, span_s=span_s) for span_s, snr_db in stages]
    (alert,) = list_alerts(hoppers, duration_s=3.8)
    assert "under the noise" in alert.reason


def test_an_unknown_tuning_is_searched():
    hopper = create_hopper(create_packet(7, 8.77), 10, 4, -10, channels_hz=CHANNELS_HZ - CENTER_HZ)
    assert [alert.label for alert in list_alerts([hopper], 1, center_hz=0.0)] == ["expresslrs"]


def create_sawtooth(spreading_factor, symbol_count):
    """Return a preamble with no delimiter, as a swept radar sends."""
    times = np.arange(symbol_count * 2 << spreading_factor) / (2 << spreading_factor) % 1 - 0.5
    samples = np.exp(1j * np.pi * 2**spreading_factor * times**2)
    return Waveform("lora", 500e3, len(samples) / 1e6, 1e6, lambda _: samples)


def create_random_traffic(packet, snr_db):
    rng = np.random.default_rng(0)
    starts_s = np.cumsum(packet.duration_s + rng.exponential(0.02, 60))
    return Transmitter("lorawan", [packet], starts_s, rng.choice(CHANNELS_HZ[:3], 60), np.zeros(60, int), snr_db)


LOOKALIKES = {
    "random-times": lambda snr_db: create_random_traffic(create_packet(7, 11.6), snr_db),
    "long-preambles": lambda snr_db: create_random_traffic(create_packet(6, 60, 400), snr_db),
    "one-channel": lambda snr_db: create_hopper(create_packet(7, 8.77), 10, 1, snr_db, channels_hz=CHANNELS_HZ[:1]),
    "other-interval": lambda snr_db: create_hopper(create_packet(7, 8.77), 11.3, 4, snr_db),
    "no-delimiter": lambda snr_db: create_hopper(create_sawtooth(7, 8), 10, 4, snr_db),
    "longer-than-r9": lambda snr_db: create_hopper(create_packet(6, 13, 9), 20, 1, snr_db),
}


@pytest.mark.parametrize("snr_db", [-9, 15])
@pytest.mark.parametrize("name", LOOKALIKES)
def test_other_chirps_do_not_alert(name, snr_db):
    assert list_alerts([LOOKALIKES[name](snr_db)], duration_s=0.5 if snr_db < 0 else 1.2) == []


@pytest.mark.skipif(not (DATA_DIRECTORY / "links/expresslrs").is_dir(), reason="the recordings are not available")
@pytest.mark.parametrize(("snr_db", "condition", "duration_s"), [(-10, "quiet", 0.6), (-7, "all", 1.2)])
def test_real_packets_alert(snr_db, condition, duration_s):
    scene = create_scene("real-expresslrs-250", snr_db, condition, seed=2, sample_rate=10e6, duration_s=duration_s)
    assert [alert.label for alert in list_new_alerts(scene)] == ["expresslrs"]


def test_the_tails_on_noise_are_below_the_assumed_bounds():
    searched, predicted = measure_noise_tails(sample_rate=2.4e6, center_hz=CENTER_HZ, duration_s=1.5, seed=1)
    assert predicted[0][1] > 0
    assert all(count <= bound + 3 * np.sqrt(bound) + 1 for _, count, bound in searched + predicted)


@pytest.mark.parametrize(("term_count", "total"), [(1, 20), (4, 80), (30, 400)])
def test_gamma_tail_equals_scipy(term_count, total):
    assert compute_log_gamma_tail(term_count, total) == pytest.approx(np.log(gammaincc(term_count, total)))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('family = "lora"\nspreading_factor = 7', "both spreading_factor and chirp_bandwidth"),
        ('family = "fsk"\nspreading_factor = 7\nchirp_bandwidth = "500k"', 'family = "lora"'),
        ('family = "lora"\nspreading_factor = 13\nchirp_bandwidth = "500k"', "spreading_factor"),
    ],
)
def test_an_invalid_chirp_in_a_definition_is_refused(tmp_path, keys, cause):
    path = tmp_path / "link.toml"
    path.write_text(f'label = "mine"\nbandwidth = "500k"\nduration_ms = 8\ninterval_ms = 12\n{keys}\n')
    with pytest.raises(ConfigError, match=cause):
        load_link_definitions([path], MODELS.rf_models.family_model.families)
