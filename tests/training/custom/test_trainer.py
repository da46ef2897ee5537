import csv
import json
import shutil
import signal
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile

import dronewatch
from dronewatch.errors import DronewatchError
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.replay_runner import ReplayRunner
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.microphone import SimulatedMicrophone
from dronewatch.sim.scene import SceneSource
from dronewatch.training.custom.trainer import train_custom_model
from dronewatch.training.datasets import find_labelled_recordings
from dronewatch.training.training_log import TrainingLog
from recordings import DATA_DIRECTORY
from support import (
    TEST_TIMEOUT_S,
    assert_one_error,
    filter_new_alerts,
    needs_data,
    replay_labels,
    run_command,
    start_command,
    start_daemon,
    wait_until,
)
from training_data import CENTER_HZ, INTERFERERS, make_link_scene, write_recording

LABEL = 'Café "link" 1'
CLASS_DIRECTORY_NAME = unicodedata.normalize("NFD", LABEL)  # as macOS stores it


class CommandRun(NamedTuple):
    data_directory: Path
    bundle_directory: Path
    stdout: str
    stderr: str


def train_bundle(data_directory):
    """Return the bundle's directory and the log's text."""
    log = TrainingLog()
    bundle_directory = data_directory.with_name(f"{data_directory.name}-bundle")
    bundle_directory.mkdir()
    train_custom_model(find_labelled_recordings(data_directory, log.log_warning), bundle_directory, log)
    return bundle_directory, "\n".join(log.lines)


def list_alert_labels(bundle_directory, source):
    messages = ReplayRunner(ModelRegistry([bundle_directory])).create_run(source, origin="simulated")
    return sorted(alert.label for alert in filter_new_alerts(messages))


def write_hum(path, fundamental_hz, seed, duration_s=6):
    """Write four harmonics over noise, or only the noise if `fundamental_hz` is None."""
    rng = np.random.default_rng(seed)
    times_s = np.arange(16_000 * duration_s) / 16_000
    orders = np.array([1, 2, 3, 5])
    frequencies_hz = orders * (fundamental_hz or 0) * rng.uniform(0.999, 1.001, len(orders))
    tones = np.sin(2 * np.pi * times_s[:, None] * frequencies_hz) @ (1 / orders)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.1 * tones + 0.03 * rng.standard_normal(len(times_s)), 16_000)
    return path


@pytest.fixture(scope="module")
def link_run(tmp_path_factory):
    """A run of `train` on five seconds of a new link, five of background, and files that are not recordings."""
    root = tmp_path_factory.mktemp("custom")
    data_directory = root / "data"
    for seed in range(5):
        write_recording(make_link_scene("acme", seed), data_directory / CLASS_DIRECTORY_NAME / f"capture {seed}")
        write_recording(make_link_scene(None, 10 + seed), data_directory / "Background" / str(seed))
    for name in (".DS_Store", "Background/.DS_Store", "Background/._0.sigmf-meta", "Background/notes.txt"):
        (data_directory / name).write_text("x")
    result = run_command("train", data_directory, "--out", root / "bundle")
    assert result.returncode == 0, result.stderr
    return CommandRun(data_directory, root / "bundle", result.stdout, result.stderr)


def test_train_reports_interval_and_skipped_files(link_run):
    assert "every 7.3 ms; alerts on 5 of 5 held-out" in link_run.stdout
    assert "notes.txt" in link_run.stderr


@pytest.mark.parametrize(("sample_rate", "seed"), [(10e6, 20), (30.72e6, 21)])
def test_custom_link_alerts_at_other_sample_rate(link_run, sample_rate, seed):
    scene = make_link_scene("acme", seed, sample_rate=sample_rate, snr_db=9, duration_s=1.5)
    assert list_alert_labels(link_run.bundle_directory, scene) == [LABEL]


def test_custom_link_does_not_match_background(link_run):
    assert list_alert_labels(link_run.bundle_directory, make_link_scene(None, 30, duration_s=2)) == []


def test_shipped_links_alert_beside_custom_link(link_run):
    scene = make_link_scene(None, 31, interferers=[*INTERFERERS, ("frsky-d16", 12), ("futaba", 12)], duration_s=2)
    assert list_alert_labels(link_run.bundle_directory, scene) == ["frsky", "futaba"]


def test_daemon_loads_bundle_from_configuration(link_run, tmp_path):
    path = write_recording(make_link_scene("acme", 40, sample_rate=10e6), tmp_path / "x")
    tables = f'[node]\nmodels = "{link_run.bundle_directory}"\n[[rf]]\nsource = "file:{path}"\nloop = true'
    with start_daemon(tmp_path, tables) as daemon:
        assert daemon.subscriber.wait_for_topic("alert.new")["label"] == LABEL


def test_interrupted_training_preserves_earlier_bundle(link_run):
    root = link_run.bundle_directory.parent
    expected = {path: path.read_bytes() for path in link_run.bundle_directory.iterdir()}
    with start_command("train", link_run.data_directory, "--out", link_run.bundle_directory) as process:
        wait_until(lambda: list(root.glob(".bundle-*")))
        process.send_signal(signal.SIGINT)
        assert process.wait(TEST_TIMEOUT_S) != 0
    assert {path: path.read_bytes() for path in link_run.bundle_directory.iterdir()} == expected
    assert sorted(path.name for path in root.iterdir()) == ["bundle", "data"]


def test_train_does_not_replace_data_directory(link_run):
    result = run_command("train", link_run.data_directory, "--out", link_run.data_directory)
    assert_one_error(result, "not part of a bundle")


def test_evaluate_reports_custom_model_on_its_training_data(link_run, tmp_path, invoke_command):
    for name in (CLASS_DIRECTORY_NAME, "Background"):
        ignore = shutil.ignore_patterns("*[234].*")
        shutil.copytree(link_run.data_directory / name, tmp_path / "data" / name, ignore=ignore)
    options = ("--model", link_run.bundle_directory, "--out", tmp_path / "report.html", "--snr", "-30", "--snr", "20")
    assert "4 of these recordings were used in training" in invoke_command("evaluate", tmp_path / "data", *options)

    figures = json.loads((tmp_path / "report.json").read_text())
    labels = [LABEL, "no alert"]
    assert figures["confusion"] == {"true": labels, "answered": labels, "counts": [[2, 0], [0, 2]]}
    assert [point["accuracy"] for point in figures["accuracy_by_snr"]] == [0.5, 1]
    assert figures["detection"]["rf"]["default"] == {"detected": 1, "false_per_hour": 0}
    assert figures["detection"]["rf"]["curve"][-1] == {"detected": 1, "false_per_hour": 0}

    page = (tmp_path / "report.html").read_text()
    assert "Café &#34;link&#34; 1" in page
    assert page.count("<img") == 2
    assert "log_width" in page


@pytest.fixture(scope="module")
def mixed_rate_background(tmp_path_factory):
    """A class directory, and a recording of more interferers that it does not contain."""
    root = tmp_path_factory.mktemp("background")
    for seed, sample_rate in enumerate((10e6, 20e6, 20e6), 10):
        scene = make_link_scene(None, seed, sample_rate=sample_rate, duration_s=0.5)
        write_recording(scene, root / "background" / str(seed))
    scene = make_link_scene(None, 21, interferers=[*INTERFERERS, ("zigbee", 12), ("ble-connection", 12)])
    return root / "background", write_recording(scene, root / "interferers")


@pytest.mark.parametrize(("link_name", "has_interval"), [("chirpy", True), ("slotted", True), ("irregular", False)])
def test_link_is_trained_from_mixed_sample_rates(link_name, has_interval, mixed_rate_background, tmp_path):
    background_directory, interferers_path = mixed_rate_background
    for seed, sample_rate in enumerate((10e6, 20e6, 20e6)):
        scene = make_link_scene(link_name, seed, sample_rate=sample_rate)
        write_recording(scene, tmp_path / "data" / link_name / str(seed))
    (tmp_path / "data/background").symlink_to(background_directory)
    bundle_directory, log_text = train_bundle(tmp_path / "data")
    assert "too little data" in log_text
    assert ("no repetition interval" not in log_text) == has_interval
    scene = make_link_scene(link_name, 20, sample_rate=15.36e6, duration_s=2)
    assert list_alert_labels(bundle_directory, scene) == [link_name]
    assert replay_labels(interferers_path, model=bundle_directory) == []


def test_annotations_select_one_of_two_links(tmp_path):
    link_names = ("chirpy", "acme")
    scenes = [make_link_scene(name, seed, interferers=[], duration_s=2) for seed, name in enumerate(link_names)]
    transmitters = [transmitter for scene in scenes for transmitter in scene.transmitters]
    combined_scene = SceneSource(transmitters, scenes[0].receiver, center_hz=CENTER_HZ, duration_s=2)
    write_recording(combined_scene, tmp_path / "combined/x", is_annotated=True)
    test_paths = {
        name: write_recording(make_link_scene(name, 5, interferers=[]), tmp_path / "test" / name) for name in link_names
    }
    for label, other_name in (link_names, link_names[::-1]):
        (tmp_path / label).mkdir()
        (tmp_path / label / label).symlink_to(tmp_path / "combined")
        bundle_directory, log_text = train_bundle(tmp_path / label)
        assert "no IQ in a directory named background" in log_text
        assert replay_labels(test_paths[label], model=bundle_directory) == [label]
        assert set(replay_labels(test_paths[other_name], model=bundle_directory)) <= {"unknown_link"}


def test_background_video_is_suppressed_only_on_its_channel(tmp_path):
    def make_video_scene(center_hz, seed):
        signals = [("analog-video", 12)]
        return make_scene(
            signals, center_hz=center_hz, sample_rate=10e6, duration_s=0.1, seed=seed, sample_format="cs8"
        )

    write_recording(make_video_scene(5740e6, 0), tmp_path / "data/background/camera")
    bundle_directory, log_text = train_bundle(tmp_path / "data")
    assert "no longer alerts" in log_text
    assert list_alert_labels(bundle_directory, make_video_scene(5740e6, 1)) == []
    assert list_alert_labels(bundle_directory, make_video_scene(5880e6, 1)) == ["analog_video"]


@needs_data
def test_real_background_audio_is_suppressed_without_other_drones(tmp_path):
    def count_alerting(paths, bundle_directory):
        return sum(bool(replay_labels(path, model=bundle_directory)) for path in paths)

    audio_directory = DATA_DIRECTORY / "audio"
    with (audio_directory / "manifest.csv").open() as manifest:
        clips = list(csv.DictReader(manifest))
    # The shipped model was trained on every real negative in the data, so one drone model serves as the nuisance.
    nuisance_paths = [
        audio_directory / clip["path"] for clip in clips if clip["detail"] == "Parrot Mambo" and not clip["flags"]
    ]
    drone_paths = [
        audio_directory / clip["path"]
        for clip in clips
        if clip["source"] == "droneprint" and clip["label"] == "multirotor"
    ]
    (tmp_path / "data/background").mkdir(parents=True)
    for path in nuisance_paths[:40:4]:
        shutil.copy(path, tmp_path / "data/background")
    bundle_directory, _ = train_bundle(tmp_path / "data")
    assert count_alerting(nuisance_paths[-10:], None) >= 8
    assert count_alerting(nuisance_paths[-10:], bundle_directory) <= 2
    assert count_alerting(drone_paths, bundle_directory) >= count_alerting(drone_paths, None) - 1


def test_audio_class_alerts_beside_shipped_classes(tmp_path):
    for seed in range(5):
        write_hum(tmp_path / f"data/pump/{seed}.wav", 310, seed)
    bundle_directory, log_text = train_bundle(tmp_path / "data")
    assert "alerts on 5 of 5 held-out" in log_text
    for fundamental_hz, expected in ((312, ["pump"]), (520, []), (None, [])):
        assert replay_labels(write_hum(tmp_path / "x.flac", fundamental_hz, 9), model=bundle_directory) == expected
    assert list_alert_labels(bundle_directory, SimulatedMicrophone(duration_s=5, snr_db=15, seed=6)) == ["multirotor"]


@pytest.mark.usefixtures("without_weak_detectors")
def test_paired_recordings_train_fusion_network(tmp_path):
    def write_iq(path, link_name, seed, duration_s):
        interferers = [("bluetooth", 12)]
        scene = make_link_scene(link_name, seed, sample_rate=8e6, interferers=interferers, duration_s=duration_s)
        return write_recording(scene, path)

    for seed in range(3):
        for label, link_name, fundamental_hz in (("rover", "acme", 310), ("background", None, None)):
            write_iq(tmp_path / "data" / label / str(seed), link_name, seed, duration_s=2)
            write_hum(tmp_path / "data" / label / f"{seed}.wav", fundamental_hz, seed)
    bundle_directory, log_text = train_bundle(tmp_path / "data")
    assert "rover: fusion of RF and audio" in log_text

    # Keep only the fusion network, since either sensor alone would alert first.
    manifest_path = bundle_directory / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["settings"] = {"fused": manifest["settings"]["fused"]}
    manifest_path.write_text(json.dumps(manifest))

    def list_alerts(iq_path, fundamental_hz):
        audio_path = write_hum(tmp_path / "x.wav", fundamental_hz, 7, duration_s=4)
        alerts = filter_new_alerts(dronewatch.replay(iq_path, audio=audio_path, model=bundle_directory))
        return [alert for alert in alerts if alert.label != "unknown_link"]  # without its definition, it is unlisted

    link_path = write_iq(tmp_path / "link", "acme", 7, duration_s=4)
    (alert,) = list_alerts(link_path, 310)
    assert alert.label == "rover"
    assert alert.sensors == ["rf", "acoustic"]
    assert list_alerts(link_path, None) == []
    assert list_alerts(write_iq(tmp_path / "no link", None, 7, duration_s=4), 310) == []


def test_short_audio_class_is_rejected(tmp_path):
    write_hum(tmp_path / "data/short/a.wav", 300, 0, duration_s=1)
    with pytest.raises(DronewatchError, match="short: the class has less than two seconds"):
        train_bundle(tmp_path / "data")


def test_rf_class_without_bursts_is_rejected(tmp_path):
    write_recording(make_link_scene(None, 0, interferers=[], duration_s=0.1), tmp_path / "data/empty/a")
    with pytest.raises(DronewatchError, match="empty: too few bursts"):
        train_bundle(tmp_path / "data")
