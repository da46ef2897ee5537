"""Find the labelled recordings in a directory: one subdirectory for each class, or a public data set."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError

from dronewatch.dsp.arrays import Array
from dronewatch.errors import InputError, RecordingError, escape_surrogates, format_validation_error
from dronewatch.inference.bundle import MANIFEST_FILE
from dronewatch.inference.custom_model import BACKGROUND_CLASS
from dronewatch.messages import Sensor
from dronewatch.sources.formats import audio_file, raw_iq, sdriq_file, sigmf_reader
from dronewatch.sources.formats.compression import strip_compression_suffix
from dronewatch.sources.recording import Recording
from dronewatch.training.public_datasets import FileLabel, label_public_dataset

SENSOR_DATA_NAMES: dict[Sensor, str] = {"rf": "IQ", "acoustic": "audio"}  # for messages

_RECORDING_SUFFIXES = (
    sigmf_reader.META_SUFFIX,
    *sigmf_reader.ARCHIVE_SUFFIXES,
    *audio_file.SUFFIXES,
    sdriq_file.SUFFIX,
    ".raw",
    ".iq",
    ".mat",
)
# As a class of its own, not_drone would raise alerts.
_BACKGROUND_PATTERN = re.compile(rf"{BACKGROUND_CLASS}|no[nt]?[ _-]?drones?", re.IGNORECASE)
_SYSTEM_FILE_NAMES = ("__MACOSX", "Thumbs.db", "desktop.ini")
_MAX_CLASS_COUNT = 64
_MAX_LABEL_LENGTH = 64
_MAX_LISTED_FILES = 3  # in a warning


class LabelledRecording(NamedTuple):
    """One file. The files of one `group` were cut from one recording, and stay in the same fold."""

    path: Path
    label: str
    group: str
    sensor: Sensor
    sample_rate: float

    @property
    def fingerprint(self) -> str:
        """The label, name and size, which identify the file in any directory."""
        is_sigmf_pair = self.path.suffix.lower() == sigmf_reader.META_SUFFIX
        data_path = sigmf_reader.find_pair_file(self.path, sigmf_reader.DATA_SUFFIX) if is_sigmf_pair else self.path
        byte_count = (data_path if data_path.exists() else self.path).stat().st_size
        return escape_surrogates(f"{self.label}/{self.path.name}, {byte_count} bytes")


class _Annotation(BaseModel):
    """A SigMF annotation. An omitted extent is unbounded."""

    sample_start: int = Field(alias="core:sample_start", ge=0)
    sample_count: int = Field(default=2**62, alias="core:sample_count", ge=0)
    low_hz: FiniteFloat = Field(default=-1e15, alias="core:freq_lower_edge")
    high_hz: FiniteFloat = Field(default=1e15, alias="core:freq_upper_edge")
    label: str = Field(default="", alias="core:label")


def find_labelled_recordings(directory: Path, warn: Callable[[str], None]) -> list[LabelledRecording]:
    """Return every recording under `directory` with its class, sorted by path."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    paths = sorted(_walk_files(directory))
    file_labels = label_public_dataset(paths) or _label_class_directories(directory, paths, warn)
    if not file_labels:
        raise InputError(
            f"{directory}: no subdirectory contains a recording; create one for each class, and one named background"
        )
    class_count = len({file_label.label for file_label in file_labels.values()})
    if class_count > _MAX_CLASS_COUNT:
        raise InputError(f"{directory}: {class_count} classes exceed the limit of {_MAX_CLASS_COUNT}")
    recordings = []
    for path, file_label in file_labels.items():
        source = Recording(path, keeps_real_samples=True)
        for warning in source.warnings:
            warn(warning)
        recordings.append(
            LabelledRecording(path, file_label.label, file_label.group, source.sensor, source.sample_rate)
        )
    return recordings


def read_annotations(recording: LabelledRecording) -> tuple[Array, list[str]]:
    """Return the annotations' boxes, with rows of (start_s, end_s, low_hz, high_hz), and their lower-case labels."""
    source = Recording(recording.path, keeps_real_samples=True)
    try:
        annotations = TypeAdapter(list[_Annotation]).validate_python(source.read_annotations())
    except ValidationError as error:
        raise RecordingError(f"{recording.path}: invalid annotations: {format_validation_error(error)}") from None
    starts_s = source.get_times_s(np.array([annotation.sample_start for annotation in annotations], float))
    boxes = [
        (start_s, start_s + annotation.sample_count / source.sample_rate, annotation.low_hz, annotation.high_hz)
        for start_s, annotation in zip(starts_s, annotations, strict=True)
    ]
    return np.reshape(boxes, (-1, 4)), [_normalise_label(annotation.label).lower() for annotation in annotations]


def find_class_boxes(recordings: Sequence[LabelledRecording]) -> dict[Path, Array]:
    """Return the boxes that contain each IQ recording's class, for the recordings whose annotations give any.

    They are the annotations with the class's name, or else those whose label does not occur in the background.
    """
    annotations = {recording: read_annotations(recording) for recording in recordings if recording.sensor == "rf"}
    background_labels = {BACKGROUND_CLASS}
    for recording, (_, labels) in annotations.items():
        if recording.label == BACKGROUND_CLASS:
            background_labels.update(label for label in labels if label)

    class_boxes = {}
    for recording, (boxes, labels) in annotations.items():
        if recording.label == BACKGROUND_CLASS:
            continue
        is_selected = [label == recording.label.lower() for label in labels]
        if not any(is_selected):
            is_selected = [label not in background_labels for label in labels]
        if any(is_selected):
            class_boxes[recording.path] = boxes[is_selected]
    return class_boxes


def is_inside_boxes(boxes: Array | None, times_s: Array, centers_hz: Array | None = None) -> Array:
    """Return, for each point, whether it lies in any of `boxes`. If `boxes` is None, every point does."""
    if boxes is None:
        return np.ones(len(times_s), bool)
    is_inside = np.zeros(len(times_s), bool)
    for start_s, end_s, low_hz, high_hz in boxes:
        is_in_band = True if centers_hz is None else (low_hz <= centers_hz) & (centers_hz <= high_hz)
        is_inside |= (start_s <= times_s) & (times_s <= end_s) & is_in_band
    return is_inside


def _walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, following symbolic links, but skipping cycles and nested bundles."""
    visited_directories = set()
    for parent, subdirectory_names, file_names in os.walk(directory, followlinks=True):
        resolved_parent = Path(parent).resolve()
        is_bundle = MANIFEST_FILE in file_names and Path(parent) != directory
        if is_bundle or resolved_parent in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(resolved_parent)
        subdirectory_names[:] = [name for name in subdirectory_names if not _is_hidden(name)]
        yield from (Path(parent) / name for name in file_names if not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FILE_NAMES


def _normalise_label(name: str) -> str:
    """Compose accented letters, which macOS stores decomposed in file names."""
    return unicodedata.normalize("NFC", name).strip()


def _parse_class_name(directory_name: str) -> str:
    label = _normalise_label(directory_name)
    if not (label.isprintable() and 0 < len(label) <= _MAX_LABEL_LENGTH):
        raise InputError(f"{label!r} is not a valid class name; use up to {_MAX_LABEL_LENGTH} printable characters")
    return BACKGROUND_CLASS if _BACKGROUND_PATTERN.fullmatch(label) else label


def _label_class_directories(
    directory: Path, paths: Sequence[Path], warn: Callable[[str], None]
) -> dict[Path, FileLabel]:
    file_labels = {}
    skipped_names = []
    for path in paths:
        is_sigmf_data = path.suffix.lower() == sigmf_reader.DATA_SUFFIX
        if is_sigmf_data and sigmf_reader.find_pair_file(path, sigmf_reader.META_SUFFIX).exists():
            continue
        parts = path.relative_to(directory).parts
        if len(parts) > 1 and (path.name.lower().endswith(_RECORDING_SUFFIXES) or raw_iq.infer_sample_format(path)):
            group = str(strip_compression_suffix(path).with_suffix(""))
            file_labels[path] = FileLabel(_parse_class_name(parts[0]), group)
        else:
            skipped_names.append(escape_surrogates("/".join(parts)))
    if not file_labels:
        return {}
    if skipped_names:
        examples = ", ".join(skipped_names[:_MAX_LISTED_FILES])
        warn(f"skipped {len(skipped_names)} files that are not recordings in a class directory: {examples}")

    used_names = {path.relative_to(directory).parts[0] for path in file_labels}
    for path in sorted(directory.iterdir()):
        is_class_directory = path.is_dir() and not _is_hidden(path.name) and not (path / MANIFEST_FILE).exists()
        if is_class_directory and path.name not in used_names:
            raise InputError(f"{path}: this class has no recording; add recordings, or remove the directory")
    return file_labels
