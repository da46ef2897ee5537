"""The public `dronewatch.replay` function."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os import PathLike, fsdecode
from pathlib import Path
from typing import TYPE_CHECKING

from dronewatch.arguments import (
    validate_boolean,
    validate_frequency,
    validate_integer,
    validate_path,
    validate_paths,
    validate_string,
    validate_strings,
)
from dronewatch.errors import InputError, RecordingError
from dronewatch.messages import Alert, Detail
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.replay_runner import ReplayRunner
from dronewatch.sources.formats.compression import STDIN_NAME
from dronewatch.sources.packets.capture_file import (
    CaptureFile,
    NotCaptureError,
    has_capture_signature,
    has_capture_suffix,
)

if TYPE_CHECKING:
    from dronewatch.sources.recording import Recording

_PIPE_SUFFIXES = ("", ".fifo", ".pipe", ".cap")


def replay(
    path: str | PathLike[str],
    *,
    format: str | None = None,
    sample_rate: float | str | None = None,
    center_freq: float | str | None = None,
    audio: str | PathLike[str] | None = None,
    detail: bool = False,
    realtime: bool = False,
    model: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    links: str | PathLike[str] | Iterable[str | PathLike[str]] = (),
    wifi_rules: str | PathLike[str] | Iterable[str | PathLike[str]] = (),
    known: str | Iterable[str] = (),
    workers: int = 1,
    block_size: int | None = None,
) -> Iterator[Alert | Detail]:
    """Yield the messages of one recording or capture file. The options are those of `dronewatch replay`.

    Raises DronewatchError for an invalid argument or an unreadable file, and warns about a doubtful or unusable part.
    """
    with_details = validate_boolean("detail", detail)
    is_realtime = validate_boolean("realtime", realtime)
    models = ModelRegistry(
        map(Path, validate_paths("model", model)),
        map(Path, validate_paths("links", links)),
        map(Path, validate_paths("wifi_rules", wifi_rules)),
    )
    recordings = open_recordings(
        validate_path("path", path),
        None if audio is None else validate_path("audio", audio),
        sample_format=None if format is None else validate_string("format", format),
        sample_rate=validate_frequency("sample_rate", sample_rate),
        center_hz=validate_frequency("center_freq", center_freq),
        keeps_real_samples=models.keeps_real_samples,
    )
    runner = ReplayRunner(
        models,
        worker_count=_validate_count("workers", workers),
        block_size=None if block_size is None else _validate_count("block_size", block_size),
        known_serials=validate_strings("known", known),
    )
    for recording in recordings:
        for warning in recording.warnings:
            warnings.warn(warning, stacklevel=2)
    run = runner.create_run(
        *recordings, origin=recordings[0].origin, with_details=with_details, is_realtime=is_realtime
    )
    yield from run
    for warning in run.list_warnings():
        warnings.warn(warning, stacklevel=2)


def open_recordings(
    path: str | PathLike[str],
    audio_path: str | PathLike[str] | None,
    *,
    sample_format: str | None,
    sample_rate: float | None,
    center_hz: float | None,
    keeps_real_samples: bool,
) -> "list[Recording | CaptureFile]":
    """Open the recording or capture file at `path`, and the audio track at `audio_path` that starts with it."""
    has_iq_options = not (sample_format is None and sample_rate is None and center_hz is None)
    capture = _open_capture(path, has_iq_options=has_iq_options)
    if capture and audio_path is None:
        return [capture]
    from dronewatch.sources.recording import Recording  # loads numba and libsndfile

    recording = capture or Recording(
        path,
        sample_format=sample_format,
        sample_rate=sample_rate,
        center_hz=center_hz,
        keeps_real_samples=keeps_real_samples,
    )
    if audio_path is None:
        return [recording]
    if recording.sensor != "rf":
        raise RecordingError(f"{recording.name}: the recording is audio, and --audio pairs an audio track with IQ")
    return [recording, Recording(audio_path, sensor="acoustic")]


def _open_capture(path: str | PathLike[str], *, has_iq_options: bool) -> CaptureFile | None:
    """Return the capture at `path`, or None if the path is to be read as samples.

    A pipe can be read only once, so it is read as a capture only if nothing states the format of samples in it.
    """
    file_name = fsdecode(path)
    if file_name != STDIN_NAME and has_capture_signature(Path(file_name)):
        return CaptureFile(file_name)
    if has_iq_options:
        return None
    is_named_capture = has_capture_suffix(Path(file_name))
    if not (is_named_capture or _is_unlabelled_pipe(file_name)):
        return None
    capture = CaptureFile(file_name)
    try:
        capture.read_header()
    except NotCaptureError:
        if is_named_capture:
            raise
        return None  # opening it as a recording asks for --format
    return capture


def _is_unlabelled_pipe(file_name: str) -> bool:
    """Return whether `file_name` is a pipe whose name gives no format."""
    if file_name == STDIN_NAME:
        return sys.stdin is not None and not sys.stdin.isatty()
    path = Path(file_name)
    with suppress(OSError):
        return path.suffix.lower() in _PIPE_SUFFIXES and path.is_fifo()
    return False


def _validate_count(name: str, value: object) -> int:
    count = validate_integer(name, value)
    if count < 1:
        raise InputError(f"{name} must be at least 1, got {count}")
    return count
