"""The `file:` driver: a recording or a capture file, or raw IQ or a capture on standard input."""

import os
from functools import partial
from pathlib import Path
from typing import NoReturn

from dronewatch.config.inputs import AudioConfig, PacketsConfig, RfConfig, SourceConfig
from dronewatch.errors import RecordingError
from dronewatch.messages import Sensor
from dronewatch.sources.base import DriverContext, SourceDriver, SourceSpec
from dronewatch.sources.formats.compression import STDIN_NAME


def _create_spec(config: SourceConfig, context: DriverContext) -> SourceSpec:
    """Read the file's metadata. An unreadable file sets `SourceSpec.error`, so that other sources can still run."""
    name = config.target
    # Path.expanduser raises for a file name such as ~take1.
    path = name if name == STDIN_NAME else context.config_directory / os.path.expanduser(name)  # noqa: PTH111
    sensor: Sensor = "acoustic" if isinstance(config, AudioConfig) else "rf"
    try:
        if isinstance(config, PacketsConfig):
            return _create_capture_spec(config, path)
        return _create_recording_spec(config, path, sensor, context)
    except RecordingError as error:
        return SourceSpec(
            name,
            sensor,
            "replay",
            sample_rate=0.0,
            open_source=partial(_raise_error, error),
            error=str(error),
            is_packet_source=isinstance(config, PacketsConfig),
        )


def _create_capture_spec(config: PacketsConfig, path: Path | str) -> SourceSpec:
    from dronewatch.sources.packets.capture_file import CaptureFile

    capture = CaptureFile(path, loop=config.loop)
    return SourceSpec(
        config.target,
        capture.sensor,
        origin="live" if path == STDIN_NAME else capture.origin,
        sample_rate=0.0,
        open_source=lambda: capture,
        description=capture.description,
        is_packet_source=True,
    )


def _create_recording_spec(
    config: RfConfig | AudioConfig, path: Path | str, sensor: Sensor, context: DriverContext
) -> SourceSpec:
    from dronewatch.sources.recording import Recording  # loads libsndfile

    if isinstance(config, RfConfig):
        recording = Recording(
            path,
            sensor=sensor,
            loop=config.loop,
            sample_format=config.format,
            sample_rate=config.sample_rate,
            center_hz=config.center_freq,
            keeps_real_samples=context.keeps_real_samples,
        )
    else:
        recording = Recording(path, sensor=sensor, loop=config.loop)
    return SourceSpec(
        config.target,
        recording.sensor,
        origin="live" if path == STDIN_NAME else recording.origin,
        sample_rate=recording.sample_rate,
        open_source=lambda: recording,
        dtype=recording.dtype,
        description=recording.description,
        warnings=recording.warnings,
    )


def _raise_error(error: Exception) -> NoReturn:
    raise error


DRIVER = SourceDriver(
    sensors={"rf", "acoustic", "packets"}, usage="file:PATH", create_spec=_create_spec, config_keys={"format", "loop"}
)
