"""The contract of every registered detector. Each runs alone, so that no other detector can mask a violation."""

import json
import os
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

import dronewatch
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.rf.detectors import registry
from dronewatch.sim import remote_id_frames
from dronewatch.sim.ble import create_ble_waveform
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.ofdm import create_droneid_waveform
from dronewatch.sim.scene import Transmitter
from dronewatch.sim.scene_writer import write_scene
from support import ROOT, TEST_TIMEOUT_S, filter_new_alerts, make_noise, replay_labels, write_sigmf
from training_data import make_link_scene

CUSTOM_BUNDLE = ROOT / "tests/fixtures/release_0a69f7c/bundles/lesson"
VOLATILE_FIELDS = {"id", "boot_id", "time", "expires", "related"}
# Replays argv[3] with only the detector argv[1], and prints the labels and the work that warm-up had not done.
REPLAY_AFTER_WARM_UP = """
import json, sys
from pathlib import Path
from unittest.mock import patch

from numba.core.dispatcher import Dispatcher

from dronewatch.dsp.fft import FftPlan
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.replay_runner import ReplayRunner
from dronewatch.node.warm_up import warm_up_source
from dronewatch.rf.detectors import registry
from dronewatch.sources.base import SourceSpec
from dronewatch.sources.recording import Recording

module_name, bundle, path = sys.argv[1:]
registry.DETECTOR_MODULES[:] = [module_name]
models = ModelRegistry([Path(bundle)])
source = Recording(path)
with (
    patch.object(Dispatcher, "compile", autospec=True, side_effect=Dispatcher.compile) as compile_kernel,
    patch.object(FftPlan, "__init__", autospec=True, side_effect=FftPlan.__init__) as plan_fft,
):
    warm_up_source(SourceSpec(path, "rf", "replay", source.sample_rate, lambda: source, dtype=source.dtype), models)
    report = {"warm_up_count": min(compile_kernel.call_count, plan_fft.call_count)}
    compile_kernel.reset_mock()
    plan_fft.reset_mock()
    report["labels"] = [alert.label for alert in ReplayRunner(models).create_run(source, origin="replay")]
    report["late_work"] = [str(call) for call in compile_kernel.call_args_list + plan_fft.call_args_list]
print(json.dumps(report))
"""


def make_signal_scene(signal_name, center_hz, duration_s):
    signals = [(signal_name, 15), ("wifi", 10), ("bluetooth", 12)]
    return make_scene(
        signals, center_hz=center_hz, sample_rate=20e6, duration_s=duration_s, seed=1, sample_format="cs8"
    )


def make_ble_scene():
    """Return a packet of each physical layer on channel 38, among other traffic. The longest spans two epochs."""
    scene = make_signal_scene("ble-adverts", 2431e6, 0.06)
    messages = remote_id_frames.encode_messages(remote_id_frames.AircraftState())
    extended_pdu = remote_id_frames.create_aux_adv_ind(remote_id_frames.encode_pack(messages))
    waveforms = [create_ble_waveform(remote_id_frames.create_legacy_pdu(messages[0]), 38)]
    waveforms += [create_ble_waveform(extended_pdu, 38, phy) for phy in ("Coded S=8", "Coded S=2")]
    advertiser = Transmitter(
        "remote_id", waveforms, np.array([0.01, 0.024, 0.04]), np.full(3, 2426e6), np.arange(3), 15
    )
    scene.transmitters = [*scene.transmitters, advertiser]
    return scene


def make_weak_droneid_scene():
    scene = make_scene([], center_hz=2444.5e6, sample_rate=10e6, duration_s=0.06, seed=1, sample_format="cs8")
    starts_s, centers_hz = np.array([0.01, 0.04]), np.full(2, 2444.5e6)
    scene.transmitters = [Transmitter("x", [create_droneid_waveform()], starts_s, centers_hz, np.zeros(2, int), -9)]
    return scene


# For each detector, a label that it reports and a function that creates a scene with that signal.
POSITIVE_CASES = {
    "ble.detector": ("remote_id", make_ble_scene),
    "droneid.detector": ("dji_droneid", lambda: make_signal_scene("droneid", 2429.5e6, 0.7)),
    "droneid.stream_detector": ("dji_droneid", make_weak_droneid_scene),
    "wifi.detector": ("remote_id", lambda: make_signal_scene("remote-id-dji", 2437e6, 0.5)),
    "ocusync.detector": ("dji_ocusync", lambda: make_signal_scene("ocusync-o4-video-10", 2437e6, 0.1)),
    "weak_ocusync.detector": (
        "dji_ocusync",
        lambda: make_scene([("ocusync-o4-video-10", -3)], center_hz=2437.5e6, sample_rate=10e6, duration_s=0.2, seed=1),
    ),
    "analog_video": ("analog_video", lambda: make_signal_scene("analog-video", 5843e6, 0.1)),
    "weak_video.detector": (
        "analog_video",
        lambda: make_scene([("analog-video", -8)], center_hz=5843e6, sample_rate=10e6, duration_s=0.15, seed=1),
    ),
    "custom_waveform": (
        "irregular",
        lambda: make_link_scene("irregular", 20, sample_rate=10e6, interferers=[], duration_s=1.0),
    ),
    "unknown_link.detector": (
        "unknown_link",
        lambda: make_scene(
            [("unlisted-video", 10), ("bluetooth", 12)], center_hz=2437e6, sample_rate=20e6, duration_s=1.5, seed=3
        ),
    ),
    "weak_fsk.detector": (
        "expresslrs",
        lambda: make_scene(
            [("expresslrs-900-fsk-1000", -3)], center_hz=866e6, sample_rate=2.4e6, duration_s=0.8, seed=1
        ),
    ),
    "weak_lora.detector": (
        "expresslrs",
        lambda: make_scene([("expresslrs-900-200", -7)], center_hz=866e6, sample_rate=2.4e6, duration_s=0.6, seed=1),
    ),
    "links.detector": ("expresslrs", lambda: make_signal_scene("expresslrs-2g4-250", 2437e6, 0.7)),
}


def get_short_name(module_name):
    return module_name.removeprefix("dronewatch.rf.detectors.")


@pytest.fixture(scope="module", params=registry.DETECTOR_MODULES.copy(), ids=get_short_name)
def module_name(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(registry, "DETECTOR_MODULES", [request.param])
        yield request.param


@pytest.fixture(scope="module")
def positive_case(module_name, tmp_path_factory):
    label, create_scene = POSITIVE_CASES[get_short_name(module_name)]
    return label, write_scene(create_scene(), tmp_path_factory.mktemp("contract") / "scene")


@pytest.fixture(scope="module")
def expected_messages(positive_case):
    _, path = positive_case
    return list(dronewatch.replay(path, model=CUSTOM_BUNDLE, detail=True))


@pytest.mark.parametrize(("sample_rate", "center_hz"), [(2.4e6, 915e6), (20e6, 2437e6), (20e6, 5776.5e6)])
def test_detector_is_silent_on_noise(module_name, tmp_path, sample_rate, center_hz):
    path = write_sigmf(tmp_path / "noise", 0.03 * make_noise(1 << 22), sample_rate, center_hz)
    assert replay_labels(path, model=CUSTOM_BUNDLE) == []


def test_detector_declares_its_label(module_name, positive_case):
    label, _ = positive_case
    coverages = import_module(module_name).SPEC.list_coverage(ModelRegistry([CUSTOM_BUNDLE]).rf_models)
    assert label in {coverage.label for coverage in coverages}


@pytest.mark.parametrize(("block_size", "worker_count"), [(10_007, 1), (3_000_000, 1), (None, 4), (65_537, 2)])
def test_output_does_not_depend_on_block_size_or_worker_count(
    positive_case, expected_messages, block_size, worker_count
):
    label, path = positive_case
    actual = dronewatch.replay(path, model=CUSTOM_BUNDLE, detail=True, block_size=block_size, workers=worker_count)
    assert [alert.label for alert in filter_new_alerts(expected_messages)] == [label]
    assert [message.model_dump(exclude=VOLATILE_FIELDS) for message in actual] == [
        message.model_dump(exclude=VOLATILE_FIELDS) for message in expected_messages
    ]


def test_nothing_is_compiled_or_planned_after_warm_up(module_name, positive_case):
    label, path = positive_case
    command = [sys.executable, "-c", REPLAY_AFTER_WARM_UP, module_name, os.fspath(CUSTOM_BUNDLE), os.fspath(path)]
    report = json.loads(subprocess.check_output(command, timeout=TEST_TIMEOUT_S))
    assert report["warm_up_count"] > 0
    assert label in report["labels"]
    assert report["late_work"] == []
