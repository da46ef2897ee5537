"""Non-drone signals with a link's timing or numerology, in the drone bands. tools/evaluate_links.py runs many more."""

import pytest

import false_alerts
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.sim.catalogue import make_scene
from dronewatch.sources.recording import Recording
from dronewatch.training.trials import generate_new_alerts
from recordings import LoopedRecording, list_lookalike_recordings
from support import filter_new_alerts, needs_data, replay_source

# Limits the samples of a wideband trial. Narrowband trials last long enough for `unknown_link`.
MAX_SAMPLE_COUNT = 6e6
MAX_DURATION_S = 2.5


def list_alert_reasons(source):
    return [alert.reason for alert in filter_new_alerts(replay_source(source))]


@pytest.mark.parametrize(
    ("signal_name", "center_hz", "sample_rate"),
    [
        ("lte-uplink", 2395e6, 10e6),
        ("lte-volte", 915e6, 2.4e6),
        ("lte-tdd", 2437e6, 10e6),
        ("nr-uplink", 5800e6, 10e6),
        ("nr-tdd", 2437e6, 10e6),
        ("mouse", 2438e6, 2.4e6),
        ("keyboard", 2438e6, 2.4e6),
        ("gamepad-dongle", 2438e6, 2.4e6),
        ("gamepad-bluetooth", 2437e6, 5e6),
        ("gamepad-hopping", 2437e6, 5e6),
        ("cordless-phone", 2437e6, 5e6),
        ("dect", 1890.4e6, 2.4e6),
        ("smart-meters", 866e6, 2.4e6),
        ("analog-tv", 1280e6, 2.4e6),
        ("radar-pulsed", 5625e6, 2.4e6),
        ("radar-chirped", 1300e6, 2.4e6),
    ],
)
def test_simulated_signal_raises_no_alert(signal_name, center_hz, sample_rate):
    duration_s = min(MAX_DURATION_S, MAX_SAMPLE_COUNT / sample_rate)
    scene = make_scene([(signal_name, 20)], center_hz=center_hz, sample_rate=sample_rate, duration_s=duration_s, seed=3)
    assert list_alert_reasons(scene) == []


@pytest.mark.parametrize(
    ("seed", "scene_index", "expected_signals", "duration_s"),
    [
        pytest.param(31_000, 46, "radar-chirped:13, lte:13", 0.3, id="chirp at the start of an LTE burst"),
        pytest.param(31_000, 178, "meshtastic:13, lte:21", 1.3, id="LoRa packet cut by LTE frames"),
        pytest.param(32_000, 83, "cordless-phone:16", 2.2, id="cordless phone on a 2 ms grid", marks=needs_data),
        pytest.param(32_000, 89, "lte:15", 8.0, id="resource blocks of an LTE downlink", marks=needs_data),
        pytest.param(32_000, 119, "lte-uplink:11", 0.5, id="LTE uplink control channel", marks=needs_data),
        pytest.param(32_000, 129, "real 802154:2", 8.3, id="fragments of a weak wide signal", marks=needs_data),
        pytest.param(33_000, 6, "microwave:23", 3.5, id="fragments of an oven's bursts"),
        pytest.param(33_000, 156, "zigbee:23", 6.8, id="802.15.4 preambles"),
        pytest.param(36_000, 38, "radar-pulsed:3, lte:4", 1.2, id="resource blocks on a 2 ms grid"),
        pytest.param(35_000, 89, "radar-chirped:13, analog-tv:4", 1.4, id="television under radar", marks=needs_data),
        pytest.param(34_000, 308, "lte-uplink:22, nr-tdd:21", 1.3, id="NR burst after an LTE uplink's reference"),
    ],
)
def test_mixture_of_signals_raises_no_alert(seed, scene_index, expected_signals, duration_s):
    scene, description = false_alerts.draw_iq_scene(seed, scene_index)
    assert expected_signals in description
    assert list(generate_new_alerts(scene, ModelRegistry(), until_s=duration_s)) == []


@needs_data
@pytest.mark.parametrize("path", list_lookalike_recordings(), ids=lambda path: path.stem)
def test_looped_lookalike_recording_raises_no_alert(path):
    sample_rate = Recording(path).sample_rate
    center_hz = 2437e6 if sample_rate > 2e6 else 915e6
    duration_s = min(MAX_DURATION_S, MAX_SAMPLE_COUNT / sample_rate)
    assert list_alert_reasons(LoopedRecording(path, center_hz=center_hz, duration_s=duration_s)) == []
