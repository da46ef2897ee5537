"""FSK hoppers under the noise. Sample rates are low, because rendering is most of the cost."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest

from dronewatch.node.model_registry import ModelRegistry
from dronewatch.rf.detectors.links import detector as links
from dronewatch.rf.detectors.links.definition import LinkDefinition
from dronewatch.rf.detectors.weak_fsk import detector, kernels
from dronewatch.rf.detectors.weak_fsk.templates import list_searchable_modes
from dronewatch.rf.detectors.weak_fsk.validation import Rejection, validate_track
from dronewatch.sim.driver import SimulatedTuner
from dronewatch.sim.receiver import ReceiverModel
from dronewatch.sim.scene import SceneSource, Transmitter
from dronewatch.sim.single_carrier import create_fsk_waveform, create_lora_waveform
from dronewatch.sources.sweep import SweepSource
from dronewatch.training.trials import generate_new_alerts
from evaluate_weak_fsk import measure_noise_evidence

SUB_GHZ_HZ = 910e6
CHANNEL_OFFSETS_HZ = np.array([-0.8e6, -0.3e6, 0.2e6, 0.7e6])
CROSSFIRE_PACKET = create_fsk_waveform(85e3, 42.3e3, 2.5e-3, bt=None)
CROSSFIRE_INTERVAL_S = 1 / 150
FLRC_PACKET = create_fsk_waveform(650e3, 162.5e3, 389e-6, bt=1.0)
FLYSKY_PACKET = create_fsk_waveform(500e3, 200e3, 1.3e-3)
SPEKTRUM_PACKET = create_fsk_waveform(1e6, 250e3, 1.4e-3, code_chips=64)
WIDE_CHANNELS_HZ = np.array([2435e6, 2436e6, 2437e6, 2438e6])


@cache
def load_models():
    return ModelRegistry()


def make_hopper(
    waveform=CROSSFIRE_PACKET,
    interval_s=CROSSFIRE_INTERVAL_S,
    *,
    channels_hz=SUB_GHZ_HZ + CHANNEL_OFFSETS_HZ,
    packets_per_hop=1,
    is_cyclic=False,
    snr_db=-3,
    span_s=(0.001, 1.0),
):
    """Return a transmitter that hops at random or in a cycle, and never to the same channel."""
    rng = np.random.default_rng(0)
    starts_s = np.arange(*span_s, interval_s)
    steps = np.ones(len(starts_s), int) if is_cyclic else rng.integers(1, max(2, len(channels_hz)), len(starts_s))
    centers_hz = np.repeat(np.asarray(channels_hz)[np.cumsum(steps) % len(channels_hz)], packets_per_hop)
    waveform_indices = rng.integers(4, size=len(starts_s))
    return Transmitter("", [waveform] * 4, starts_s, centers_hz[: len(starts_s)], waveform_indices, snr_db)


def make_test_scene(*transmitters, duration_s=1.0):
    """Return a scene at 910 MHz and 2.4 MS/s, or at 2436.7 MHz and 5 MS/s, whichever the transmitters use."""
    center_hz, sample_rate = (SUB_GHZ_HZ, 2.4e6) if transmitters[0].centers_hz[0] < 1e9 else (2436.7e6, 5e6)
    return SceneSource(transmitters, ReceiverModel(sample_rate), center_hz=center_hz, duration_s=duration_s)


def run_detectors(source, specs=(detector.SPEC,), *, until_s=np.inf):
    """Return the new alerts, and the set of tests that rejected a track."""
    results = []

    def record_result(*arguments):
        results.append(validate_track(*arguments))
        return results[-1]

    with (
        patch("dronewatch.rf.processor.load_detector_specs", lambda: specs),
        patch.object(detector, "validate_track", record_result),
    ):
        alerts = [
            alert for alert in generate_new_alerts(source, load_models(), until_s=until_s) if alert.state == "new"
        ]
    return alerts, {result for result in results if isinstance(result, Rejection)}


def test_link_that_has_no_visible_bursts_is_detected_and_measured():
    scene = make_test_scene(make_hopper(snr_db=-6))
    assert run_detectors(scene, [links.SPEC])[0] == []
    (alert,), _ = run_detectors(scene)
    assert (alert.label, alert.kind) == ("crossfire", "controller")
    assert "under the noise" in alert.reason
    assert "6.67 ms grid over 4 channels" in alert.reason
    assert alert.rf.snr_db == pytest.approx(-6, abs=1)
    assert alert.rf.bandwidth_hz == pytest.approx(170e3, rel=0.25)


FLRC_CHANNELS_HZ = WIDE_CHANNELS_HZ + 0.4e6
FLYSKY_CYCLE_HZ = np.r_[WIDE_CHANNELS_HZ, WIDE_CHANNELS_HZ[[2, 0, 3]], 2450e6 + 3e6 * np.arange(9)]
SPEKTRUM_HOPPER = make_hopper(SPEKTRUM_PACKET, 11e-3, channels_hz=WIDE_CHANNELS_HZ, is_cyclic=True, snr_db=-5)
SPEKTRUM_SECOND_PACKETS = replace(
    SPEKTRUM_HOPPER, starts_s=SPEKTRUM_HOPPER.starts_s + 4.01e-3, centers_hz=np.roll(SPEKTRUM_HOPPER.centers_hz, 2)
)
LINKS = {
    "FLRC, 500 Hz": [make_hopper(FLRC_PACKET, 2e-3, channels_hz=FLRC_CHANNELS_HZ, packets_per_hop=2)],
    "AFHDS 2A": [make_hopper(FLYSKY_PACKET, 3.846e-3, channels_hz=FLYSKY_CYCLE_HZ, is_cyclic=True)],
    "DSMX": [SPEKTRUM_HOPPER, SPEKTRUM_SECOND_PACKETS],
}


@pytest.mark.parametrize("mode_name", LINKS)
def test_mode_is_identified(mode_name):
    (alert,), _ = run_detectors(make_test_scene(*LINKS[mode_name], duration_s=0.7))
    assert mode_name in alert.reason


# Each differs from a link above in one respect.
LOOKALIKES = {
    "LoRa": (make_hopper(create_lora_waveform(500e3, 6, 2.5e-3), snr_db=-4), Rejection.WIDTH),
    "longer packets": (make_hopper(create_fsk_waveform(85e3, 42.3e3, 4.5e-3, bt=None)), Rejection.DURATION),
    "shorter packets": (make_hopper(create_fsk_waveform(85e3, 42.3e3, 0.8e-3, bt=None), snr_db=0), Rejection.DURATION),
    "20 ms frames": (make_hopper(interval_s=3 * CROSSFIRE_INTERVAL_S), Rejection.MULTIPLE),
    "half the interval": (make_hopper(interval_s=CROSSFIRE_INTERVAL_S / 2), Rejection.DIVISOR),
    "two channels": (make_hopper(channels_hz=SUB_GHZ_HZ + CHANNEL_OFFSETS_HZ[:2]), Rejection.HOPPING),
    "slow hops": (make_hopper(packets_per_hop=6), Rejection.HOPPING),
    "whole megahertz": (
        make_hopper(FLRC_PACKET, 2e-3, channels_hz=WIDE_CHANNELS_HZ + 0.1e6, packets_per_hop=2),
        Rejection.CHANNELS,
    ),
    "no hop cycle": (make_hopper(FLYSKY_PACKET, 3.846e-3, channels_hz=WIDE_CHANNELS_HZ), Rejection.CHANNELS),
    "no second packet": (SPEKTRUM_HOPPER, Rejection.SECOND_PACKET),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalike_is_rejected_for_its_difference(name):
    transmitter, expected_rejection = LOOKALIKES[name]
    alerts, rejections = run_detectors(make_test_scene(transmitter))
    assert alerts == []
    assert expected_rejection in rejections


def test_repeated_samples_are_not_evidence():
    scene = make_test_scene(make_hopper(snr_db=-6))
    loop = scene.render_samples(0, round(0.1 * scene.sample_rate), SUB_GHZ_HZ)
    scene.render_samples = lambda first, count, _: loop.take(np.arange(first, first + count), axis=0, mode="wrap")
    alerts, rejections = run_detectors(scene)
    assert alerts == []
    assert Rejection.REPEATED in rejections


def test_link_that_fades_in_and_out_has_one_alert():
    phases = [(-6, (0.001, 1.0)), (12, (1.001, 1.5)), (-6, (1.501, 6.0))]
    scene = make_test_scene(*(make_hopper(snr_db=snr_db, span_s=span_s) for snr_db, span_s in phases), duration_s=6)
    (alert,), _ = run_detectors(scene, [links.SPEC, detector.SPEC])
    assert "under the noise" in alert.reason


def test_evidence_accumulates_over_the_visits_of_a_sweep():
    scene = make_test_scene(make_hopper(span_s=(0.001, 3.0)), duration_s=3)
    bands = [
        (SUB_GHZ_HZ + offset_hz - 0.5e6, SUB_GHZ_HZ + offset_hz + 0.5e6)
        for offset_hz in range(0, 20_000_000, 4_000_000)
    ]
    sweep = SweepSource(SimulatedTuner(scene), bands, settle_s=0.005, dwell_requirements=())
    alerts, _ = run_detectors(sweep, until_s=3)
    assert [alert.label for alert in alerts] == ["crossfire"]


def test_tuning_outside_every_band_is_not_searched():
    scene = make_test_scene(make_hopper(), duration_s=0.1)
    scene.center_hz = 1280e6
    with patch.object(kernels, "pool_rows") as pool_rows:
        run_detectors(scene)
    pool_rows.assert_not_called()


@pytest.mark.parametrize(
    ("interval_ms", "is_searched"),
    [(7.2, True), (7.5, False), (8, False), ([7.0, 7.4], False), (52, False)],
    ids=["exact", "Bluetooth", "USB", "approximate", "slow"],
)
def test_user_defined_mode_is_searched_only_if_its_interval_is_distinctive(interval_ms, is_searched):
    table = {"label": "x", "bands": "2.4GHz", "family": "fsk", "bandwidth": "300k", "duration_ms": 2}
    link = LinkDefinition.model_validate(table | {"interval_ms": interval_ms, "packets_per_hop": 1})
    assert len(list(list_searchable_modes([link]))) == is_searched


def test_strong_cells_are_blanked_with_their_neighbours():
    cells = np.ones((6, 32), np.float32)
    cells[2:4, 10:13] = 100
    expected = np.ones_like(cells)
    expected[1:5, 5:18] = 0
    kernels.blank_strong_cells(cells)
    np.testing.assert_array_equal(cells, expected)


def test_tail_on_noise_is_below_the_assumed_probability():
    evidences = measure_noise_evidence(2.4e6, track_count=1, grid_count=600, seed=1)
    for level in (1, 2, 4):
        assert np.exp(-level) / 30 < np.mean(evidences >= level) < np.exp(-level)
