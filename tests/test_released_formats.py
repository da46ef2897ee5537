"""Files that commit 0a69f7c stored are read without loss. `fixtures/release_0a69f7c/generate.py` wrote them."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import sigmf

import training_data
from dronewatch.config.released_modes import MODE_IDS
from dronewatch.inference.audio_model import CEPSTRA_SHAPE, HARMONICS_SHAPE, RF_SEQUENCE_SHAPE
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.outputs.alert_database import AlertDatabase, AlertQuery, read_history
from dronewatch.outputs.evidence.archive import list_evidence_files
from dronewatch.rf.detectors.links import definition
from dronewatch.rf.detectors.ocusync import links as ocusync_links
from support import ROOT, make_alert, replay_labels

FIXTURE_DIRECTORY = ROOT / "tests/fixtures/release_0a69f7c"
BUNDLES_DIRECTORY = FIXTURE_DIRECTORY / "bundles"
CUSTOM_BUNDLE = BUNDLES_DIRECTORY / "lesson"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.fixture
def state_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "state", tmp_path / "state")


def make_ones(*shape):
    return np.ones(shape, np.float32)


def select_released_fields(value, released):
    """Return `value` without the fields, at any depth, that were added after `released` was written."""
    if not (isinstance(value, dict) and isinstance(released, dict)):
        return value
    return {key: select_released_fields(value[key], released[key]) for key in released}


def test_history_fields_are_read_unchanged(state_directory):
    entries = [entry.model_dump(mode="json") for entry in read_history(state_directory, AlertQuery())]
    assert len(entries) == 4
    for entry, expected in zip(entries, EXPECTED["history"], strict=True):
        assert select_released_fields(entry, expected) == expected


def test_history_accepts_new_alert_and_ends_interrupted_alert(state_directory):
    with closing(AlertDatabase(state_directory)) as database:
        database.record_alert(make_alert(id="later"))
    later, interrupted, *ended = read_history(state_directory, AlertQuery())
    assert later.id == "later"
    assert interrupted.state == "end"
    assert interrupted.interrupted
    assert [entry.id for entry in ended] == [entry["id"] for entry in EXPECTED["history"][1:]]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("entry", EXPECTED["history"][1:], ids=lambda entry: entry["label"])
def test_replayed_evidence_reproduces_alert_without_warning(entry):
    files = {path.name: path for path in list_evidence_files(FIXTURE_DIRECTORY / "state", entry["id"])}
    if entry["rf"]:
        assert set(files) == {"radio.png", "radio.sigmf-meta", "radio.sigmf-data"}
        recording_path = files["radio.sigmf-meta"]
        sigmf.fromfile(recording_path).validate()
    else:
        assert set(files) == {"sound.png", "sound.wav"}
        recording_path = files["sound.wav"]
    assert replay_labels(recording_path) == [entry["label"]]


def test_family_bundle_gives_same_probabilities():
    expected = EXPECTED["burst-family"]
    model = ModelRegistry([BUNDLES_DIRECTORY / "burst-family"]).family_model
    probabilities, _ = model.predict_probabilities(np.array(expected["features"], np.float32))
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)


def test_audio_bundle_gives_same_scores():
    model = ModelRegistry([BUNDLES_DIRECTORY / "sound"]).audio_model
    log_odds, states = model.score_windows(make_ones(1, *CEPSTRA_SHAPE), make_ones(1, *HARMONICS_SHAPE))
    fusion_scores = model.score_fusion(make_ones(1, *RF_SEQUENCE_SHAPE), states[0])
    np.testing.assert_allclose(log_odds, EXPECTED["sound"]["log_odds"], atol=1e-4)
    np.testing.assert_allclose(fusion_scores.fused_log_odds, EXPECTED["sound"]["fused"], atol=1e-4)


@pytest.mark.parametrize("model_type", ["svm", "lstm"])
def test_raw_slice_bundle_predicts_trained_classes(model_type, tmp_path):
    data_directory = training_data.write_drone_audio(tmp_path) / "Multiclass_Drone_Audio"
    for class_name, expected in (("bebop_1", ["bebop"]), ("membo_1", ["mambo"]), ("unknown", [])):
        path = min((data_directory / class_name).iterdir())
        assert replay_labels(path, model=BUNDLES_DIRECTORY / f"slices-{model_type}") == expected


@pytest.mark.parametrize(("link_name", "label"), [("acme", "rover"), ("irregular", "irregular")])
def test_custom_bundle_detects_link_and_waveform_classes(link_name, label, tmp_path):
    scene = training_data.make_link_scene(link_name, 20, sample_rate=10e6, interferers=[], duration_s=1.5)
    assert replay_labels(training_data.write_recording(scene, tmp_path / "x"), model=CUSTOM_BUNDLE) == [label]


def test_custom_bundle_loads_audio_classifier_and_fusion_network():
    (model,) = ModelRegistry([CUSTOM_BUNDLE]).custom_models
    cepstra = make_ones(*CEPSTRA_SHAPE)
    assert list(model.settings.audio_thresholds) == ["rover"]
    assert list(model.settings.fusion_thresholds) == ["rover"]
    log_odds, _ = model.score_window(cepstra, make_ones(*HARMONICS_SHAPE))
    assert log_odds.shape == (1,)
    assert model.score_fusion(make_ones(2, *RF_SEQUENCE_SHAPE), cepstra).shape == (2, 1)


def test_suppression_rule_still_applies_after_link_timing_changes(tmp_path, monkeypatch):
    links_directory = shutil.copytree(definition.SHIPPED_DIRECTORY, tmp_path / "links")
    text = (links_directory / "frsky.toml").read_text()
    assert "[2.9, 4.9]" in text
    assert "[2.8, 4.8]" not in text
    (links_directory / "frsky.toml").write_text(text.replace("[2.9, 4.9]", "[2.8, 4.8]"))
    monkeypatch.setattr(definition, "SHIPPED_DIRECTORY", links_directory)
    scene = training_data.make_link_scene(None, 9, interferers=[("frsky-d16", 15)])
    path = training_data.write_recording(scene, tmp_path / "x")
    assert replay_labels(path) == ["frsky"]
    assert replay_labels(path, model=CUSTOM_BUNDLE) == []


def test_every_released_mode_id_is_still_shipped():
    shipped_modes = {(link.label, mode.id) for link in ModelRegistry().links for mode in link.mode}
    shipped_modes |= {(ocusync_links.LABEL, mode_id) for mode_id in ocusync_links.MODE_IDS}
    assert {(label, mode_id) for (label, _), mode_id in MODE_IDS.items()} <= shipped_modes
    assert all(mode_id for _, mode_id in shipped_modes)
