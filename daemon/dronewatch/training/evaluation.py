"""Evaluate a node's models on labelled recordings, through the pipeline that the daemon runs."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.errors import InputError
from dronewatch.inference.bundle import SHIPPED_MODELS_DIRECTORY, Manifest, read_manifest
from dronewatch.inference.raw_slice_model import is_drone_class
from dronewatch.messages import Sensor
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.replay_runner import ReplayRunner
from dronewatch.results import DEFAULT_HOLD_TIME_S
from dronewatch.sources.base import Source
from dronewatch.sources.formats.compression import strip_compression_suffix
from dronewatch.sources.recording import Recording
from dronewatch.tracking.track import UNKNOWN_LINK_LABEL
from dronewatch.training.datasets import LabelledRecording
from dronewatch.training.noise import NoisySource
from dronewatch.training.parallel_cache import map_recordings
from dronewatch.training.training_log import TrainingLog

_FORMAT_VERSION = 1
_NO_ALERT = "no alert"
# The class of a directory whose name says only that it contains drones. Any alert is a correct prediction for it.
_ANY_DRONE = "drone"
_ANY_DRONE_NAMES = ("drone", "drones", "yes_drone")
_MAX_CURVE_POINTS = 200

_ConfusionCounts = Counter[tuple[str, str]]  # by true label and predicted label


class _TestCase(NamedTuple):
    """A recording, and the audio track that is replayed with it."""

    recording: LabelledRecording
    paired_audio: LabelledRecording | None

    @property
    def sensor(self) -> Sensor:
        """The sensor under which the detection curve reports it."""
        return (self.paired_audio or self.recording).sensor


class _ReplayResult(NamedTuple):
    predictions: list[str]  # one for each raw slice, or else one for the recording
    alert_count: int
    duration_s: float
    times_s: Array
    scores: Array  # of each epoch; higher is more likely a drone


def evaluate_models(
    recordings: Sequence[LabelledRecording],
    model_directories: Sequence[Path],
    snrs_db: Sequence[float],
    log: TrainingLog,
) -> dict[str, Any]:
    """Return the report's figures, as the JSON file stores them."""
    models = ModelRegistry(model_directories)
    manifests = [read_manifest(directory) for directory in model_directories]
    _warn_about_training_data(recordings, manifests, log)
    cases = _pair_recordings(recordings)
    is_by_slice = models.raw_slice_model is not None
    trained_classes = {label for manifest in manifests for label in manifest.classes}
    true_labels = [_get_true_label(case.recording.label, trained_classes, is_by_slice=is_by_slice) for case in cases]
    _validate_true_labels(set(true_labels), models.labels, log)

    def replay_cases(snr_db: float | None) -> list[_ReplayResult]:
        calls = [(case.recording, case.paired_audio, model_directories, snr_db, is_by_slice) for case in cases]
        return map_recordings(_replay_case, calls, "Replaying", use_cache=False)

    def count_confusions(results: Sequence[_ReplayResult]) -> _ConfusionCounts:
        return _count_confusions(true_labels, results, accepts_any_drone=_ANY_DRONE not in trained_classes)

    clean_results = replay_cases(None)
    confusions = count_confusions(clean_results)
    noisy_accuracies = {snr_db: _compute_accuracy(count_confusions(replay_cases(snr_db))) for snr_db in snrs_db}
    origins = [Recording(case.recording.path, keeps_real_samples=True).origin for case in cases]
    return {
        "format": _FORMAT_VERSION,
        "unit": "slice" if is_by_slice else "recording",
        "recordings": len(cases),
        "simulated_recordings": origins.count("simulated"),
        "accuracy": _compute_accuracy(confusions),
        "confusion": _tabulate_confusions(confusions),
        "accuracy_by_snr": [{"snr_db": snr_db, "accuracy": noisy_accuracies[snr_db]} for snr_db in snrs_db],
        "detection": {
            sensor: _summarise_detection(sensor, cases, clean_results)
            for sensor in sorted({case.sensor for case in cases})
        },
        "selected_features": list(_get_selected_features(manifests, recordings)),
        "warnings": list(log.warnings),
    }


def _warn_about_training_data(
    recordings: Sequence[LabelledRecording], manifests: Sequence[Manifest], log: TrainingLog
) -> None:
    training_fingerprints = {fingerprint for manifest in manifests for fingerprint in manifest.training_data}
    overlap_count = len({recording.fingerprint for recording in recordings} & training_fingerprints)
    if overlap_count:
        log.log_warning(f"{overlap_count} of these recordings were used in training, so the figures are optimistic")


def _pair_recordings(recordings: Sequence[LabelledRecording]) -> list[_TestCase]:
    """Pair each IQ recording with the audio file of the same stem, if any. Every other audio file is its own case."""
    audio_recordings = [recording for recording in recordings if recording.sensor == "acoustic"]
    audio_by_stem = {recording.path.with_suffix(""): recording for recording in audio_recordings}
    rf_cases = [
        _TestCase(recording, audio_by_stem.pop(strip_compression_suffix(recording.path).with_suffix(""), None))
        for recording in recordings
        if recording.sensor == "rf"
    ]
    paired_audio = {case.paired_audio for case in rf_cases}
    return rf_cases + [_TestCase(recording, None) for recording in audio_recordings if recording not in paired_audio]


def _get_true_label(label: str, trained_classes: Collection[str], *, is_by_slice: bool) -> str:
    """Return the correct prediction for a recording of the class `label`."""
    if label.lower() in _ANY_DRONE_NAMES and label not in trained_classes:
        return _ANY_DRONE
    return label if is_by_slice or is_drone_class(label) else _NO_ALERT


def _validate_true_labels(true_labels: set[str], model_labels: Sequence[str], log: TrainingLog) -> None:
    """Warn about classes that no model can predict, or raise InputError if there are no others."""
    unknown_labels = true_labels - {_NO_ALERT, *model_labels}
    if not unknown_labels:
        return
    message = (
        f"no model has a label for {', '.join(sorted(unknown_labels))}, so those classes are always misclassified; "
        f"name the directories {_ANY_DRONE} and background to score detection, "
        f"or use these labels: {', '.join(model_labels)}"
    )
    if unknown_labels == true_labels:
        raise InputError(message)
    log.log_warning(message)


def _replay_case(
    recording: LabelledRecording,
    paired_audio: LabelledRecording | None,
    model_directories: Sequence[Path],
    snr_db: float | None,
    is_by_slice: bool,
) -> _ReplayResult:
    models = ModelRegistry(model_directories)
    paths = [recording.path, paired_audio.path] if paired_audio else [recording.path]
    sources: list[Source] = [Recording(path, keeps_real_samples=models.keeps_real_samples) for path in paths]
    if snr_db is not None:
        sources = [NoisySource(source, snr_db) for source in sources]
    times_s = []
    scores = []

    def record_score(time_s: float, score: float) -> None:
        times_s.append(time_s)
        scores.append(score)

    run = ReplayRunner(models).create_run(*sources, origin="replay", with_details=is_by_slice, on_score=record_score)
    slice_labels = []
    alert_labels = set()
    alert_count = 0
    for message in run:
        if message.type == "slice":
            slice_labels.append(message.label)
        elif message.type == "alert":
            alert_labels.add(message.label)
            alert_count += message.state == "new"
    if len(alert_labels) > 1:
        alert_labels.discard(UNKNOWN_LINK_LABEL)  # any other label is more specific
    recording_label = recording.label if recording.label in alert_labels else min(alert_labels, default=_NO_ALERT)
    predictions = slice_labels if is_by_slice else [recording_label]
    return _ReplayResult(predictions, alert_count, run.end_s, np.array(times_s), np.array(scores))


def _count_confusions(
    true_labels: Sequence[str], results: Sequence[_ReplayResult], *, accepts_any_drone: bool
) -> _ConfusionCounts:
    counts: _ConfusionCounts = Counter()
    for true_label, result in zip(true_labels, results, strict=True):
        for prediction in result.predictions:
            is_alert = prediction != _NO_ALERT and is_drone_class(prediction)
            is_any_drone = accepts_any_drone and true_label == _ANY_DRONE and is_alert
            counts[true_label, _ANY_DRONE if is_any_drone else prediction] += 1
    return counts


def _compute_accuracy(confusions: _ConfusionCounts) -> float:
    correct_count = sum(count for (true_label, prediction), count in confusions.items() if true_label == prediction)
    return correct_count / max(1, confusions.total())


def _tabulate_confusions(confusions: _ConfusionCounts) -> dict[str, Any]:
    rows = sorted({true_label for true_label, _ in confusions})
    columns = rows + sorted({prediction for _, prediction in confusions} - set(rows))
    return {
        "true": rows,
        "answered": columns,
        "counts": [[confusions[row, column] for column in columns] for row in rows],
    }


def _get_selected_features(manifests: Sequence[Manifest], recordings: Sequence[LabelledRecording]) -> Sequence[str]:
    """Return those of the first model that replaces a shipped one, or else, for IQ, those of the family model."""
    for manifest in manifests:
        if manifest.task != "lesson":
            return manifest.selected_features
    if any(recording.sensor == "rf" for recording in recordings):
        return read_manifest(SHIPPED_MODELS_DIRECTORY / "burst-family").selected_features
    return ()


def _summarise_detection(
    sensor: Sensor, cases: Sequence[_TestCase], results: Sequence[_ReplayResult]
) -> dict[str, Any]:
    """Return the detection rate and the false alert rate of `sensor`, at the default and at other thresholds."""
    positives: list[_ReplayResult] = []
    negatives: list[_ReplayResult] = []
    for case, result in zip(cases, results, strict=True):
        if case.sensor == sensor:
            (positives if is_drone_class(case.recording.label) else negatives).append(result)
    background_hours = sum(result.duration_s for result in negatives) / 3600
    if not (positives and background_hours):
        return {"background_hours": background_hours, "default": None, "curve": []}

    peaks = np.array([result.scores.max(initial=-np.inf) for result in positives])
    thresholds = np.unique(peaks[np.isfinite(peaks)])[::-1]
    return {
        "background_hours": background_hours,
        "default": {
            "detected": float(np.mean([result.alert_count > 0 for result in positives])),
            "false_per_hour": sum(result.alert_count for result in negatives) / background_hours,
        },
        "curve": [
            {
                "detected": float(np.mean(peaks >= threshold)),
                "false_per_hour": sum(_count_alerts(result, threshold) for result in negatives) / background_hours,
            }
            for threshold in thresholds[:: 1 + len(thresholds) // _MAX_CURVE_POINTS]
        ],
    }


def _count_alerts(result: _ReplayResult, threshold: float) -> int:
    """Return the number of alerts that the scores would raise at `threshold`."""
    gaps_s = np.diff(result.times_s[result.scores >= threshold], prepend=-np.inf)
    return int(np.sum(gaps_s > DEFAULT_HOLD_TIME_S))
