"""Simulated drones through the whole pipeline, concurrent with a known aircraft, another drone or an ignored link."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile

import dronewatch
from dronewatch.config.ignore import IgnoreRule
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.pipeline import Pipeline
from dronewatch.node.processors import ProcessorSettings, create_stages
from dronewatch.node.result_router import SourceResult
from dronewatch.results import SourceContext
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.microphone import SimulatedMicrophone
from dronewatch.sim.scene import SceneSource
from dronewatch.sim.scene_writer import write_scene
from dronewatch.tracking.engine import AlertEngine
from dronewatch.tracking.tracker import AlertTracker
from dronewatch.training.custom.trainer import train_custom_model
from dronewatch.training.datasets import find_labelled_recordings
from dronewatch.training.training_log import TrainingLog
from support import filter_new_alerts, replay_labels, write_sigmf
from training_data import write_recording


def make_video_scene(center_hz, snr_db, *, seed, sample_rate=20e6, duration_s=0.1):
    signals = [("ocusync-video-10", snr_db)]
    return make_scene(
        signals, center_hz=center_hz, sample_rate=sample_rate, duration_s=duration_s, seed=seed, sample_format="cs8"
    )


def move_transmitter(transmitter, center_hz):
    return replace(transmitter, centers_hz=np.full(len(transmitter.centers_hz), center_hz))


def test_video_and_audio_of_known_aircraft_are_possible_and_related(tmp_path):
    droneid = make_scene([("droneid", 15)], center_hz=2429.5e6, sample_rate=30.72e6, duration_s=2.5, seed=1)
    video = make_video_scene(2442e6, 12, seed=1, duration_s=2.5)
    transmitters = [
        move_transmitter(droneid.transmitters[0], 2429.5e6),
        move_transmitter(video.transmitters[0], 2444e6),
    ]
    path = write_scene(SceneSource(transmitters, droneid.receiver, center_hz=2437e6, duration_s=2.5), tmp_path / "iq")
    audio_path = tmp_path / "audio.wav"
    soundfile.write(audio_path, SimulatedMicrophone(duration_s=3, snr_db=15, seed=6).samples, 16_000)
    serial = next(message.identity.serial for message in dronewatch.replay(path) if message.identity)
    alerts = list(dronewatch.replay(path, audio=audio_path, known=[serial]))
    (known_id,) = {message.id for message in alerts if message.known}
    assert {message.level for message in alerts if not message.known} == {"possible"}
    assert {message.label: message.related for message in alerts if message.state == "end"} == {
        "dji_droneid": [],
        "dji_ocusync": [known_id],
        "multirotor": [known_id],
    }


def write_sweep(path, dwells):
    """Write `dwells`, each a start time and a scene, as a sweeping receiver records them."""
    blocks = [scene.render_samples(0, 2_000_000, scene.center_hz) for _, scene in dwells]
    captures = [
        {
            "core:sample_start": 2_000_000 * index,
            "core:global_index": round(20e6 * time_s),
            "core:frequency": scene.center_hz,
        }
        for index, (time_s, scene) in enumerate(dwells)
    ]
    return write_sigmf(path, np.concatenate(blocks), 20e6, datatype="ci8", captures=captures)


@pytest.mark.filterwarnings("ignore")
def test_two_video_links_in_two_bands_are_two_alerts(tmp_path):
    scenes = [make_video_scene(2437e6, 25, seed=1), make_video_scene(5780e6, 12, seed=2)]
    path = write_sweep(tmp_path / "x", [(index // 2 + 0.4 * (index % 2), scenes[index % 2]) for index in range(6)])
    alerts = filter_new_alerts(dronewatch.replay(path))
    assert sorted(round(alert.rf.center_hz / 1e9, 1) for alert in alerts) == [2.4, 5.8]


def test_two_video_links_in_one_passband_are_two_alerts(tmp_path):
    scenes = [make_video_scene(2437e6, 15, seed=seed, sample_rate=40e6, duration_s=1.3) for seed in (1, 2)]
    transmitters = [
        move_transmitter(scene.transmitters[0], hz) for scene, hz in zip(scenes, (2426e6, 2446e6), strict=True)
    ]
    path = write_scene(SceneSource(transmitters, scenes[0].receiver, center_hz=2437e6, duration_s=1.3), tmp_path / "x")
    alerts = filter_new_alerts(dronewatch.replay(path))
    assert sorted(round(alert.rf.center_hz / 1e7) for alert in alerts) == [243, 245]


@pytest.mark.filterwarnings("ignore")
def test_recorded_sweep_has_hold_time_of_live_sweep(tmp_path):
    video = make_video_scene(2437e6, 20, seed=1)
    empty = make_video_scene(5780e6, -40, seed=2)
    path = write_sweep(tmp_path / "x", [(0, video), (15, empty), (20, video)])
    assert replay_labels(path) == ["dji_ocusync"]


def test_suppression_rule_logs_its_extent_and_requires_similar_snr(tmp_path):
    def write_link(path, snr_db, seed):
        signals = [("expresslrs-900-200", snr_db)]
        scene = make_scene(signals, center_hz=915e6, sample_rate=2.4e6, duration_s=3, seed=seed, sample_format="cs8")
        return write_recording(scene, path)

    write_link(tmp_path / "data/background/club", 10, 0)
    log = TrainingLog()
    bundle_directory = tmp_path / "bundle"
    bundle_directory.mkdir()
    train_custom_model(find_labelled_recordings(tmp_path / "data", log.log_warning), bundle_directory, log)
    assert replay_labels(write_link(tmp_path / "stronger", 25, 0), model=bundle_directory) == ["expresslrs"]
    assert replay_labels(write_link(tmp_path / "similar", 11, 0), model=bundle_directory) == []
    (line,) = [line for line in log.lines if "no longer alerts" in line]
    low_mhz, high_mhz = (float(line.partition(word)[2].split()[0]) for word in (" from ", " to "))
    assert 913.5 < low_mhz < 914.6
    assert 915.4 < high_mhz < 916.5
    assert "dB SNR" in line


def collect_labels(rule, signals, audio_snr_db):
    """Return the labels of the detections that are accepted after an ignore `rule` has first applied."""
    scenes = [make_scene([signal], center_hz=910e6, sample_rate=2.4e6, duration_s=6, seed=5) for signal in signals]
    transmitters = [transmitter for scene in scenes for transmitter in scene.transmitters]
    sources = [
        SceneSource(transmitters, scenes[0].receiver, center_hz=910e6, duration_s=6, seed=5),
        SimulatedMicrophone(duration_s=6, snr_db=audio_snr_db, seed=6),
    ]
    settings = ProcessorSettings(ModelRegistry(), is_fused=True)
    items = [
        SourceResult(source, SourceContext(source.sensor, "simulated"), result)
        for source in sources
        for result in Pipeline(source, settings).read_results()
    ]
    engine = AlertEngine(AlertTracker("node"), create_stages(settings), [IgnoreRule(**rule)])
    labels = set()
    for item in sorted(items, key=lambda item: item.result.end_s):
        accepted_detections = engine.process_result(item.result, item.context).accepted_detections
        (rule_count,) = engine.ignore_list.get_rule_counts(item.result.end_s)
        if rule_count.findings:
            labels |= {accepted.detection.label for accepted in accepted_detections}
    assert rule_count.findings > 0
    return sorted(labels)


@pytest.mark.usefixtures("without_weak_detectors")
def test_ignored_link_does_not_disable_fusion_for_other_emitters():
    assert collect_labels({"label": "crossfire"}, [("expresslrs-900-200", -4), ("crossfire", 12)], -8) == ["drone"]


@pytest.mark.parametrize("name", ["crossfire", "expresslrs-900-200", "expresslrs-900-100"])
def test_ignored_link_raises_no_fused_alert(name):
    assert collect_labels({"label": name.partition("-")[0]}, [(name, 12)], -8) == []


@pytest.mark.usefixtures("without_weak_detectors")
def test_ignored_audio_raises_no_fused_alert():
    assert collect_labels({"label": "multirotor"}, [("expresslrs-900-200", -4)], 15) == []
