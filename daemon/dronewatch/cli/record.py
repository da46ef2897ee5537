"""`dronewatch record`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from dronewatch.cli.console import print_status, set_termination_handler
from dronewatch.cli.options import OptionalConfigOption, create_frequency_option
from dronewatch.errors import ConfigError, DeviceError, InputError

if TYPE_CHECKING:
    from dronewatch.config.inputs import AudioConfig, RfConfig
    from dronewatch.sources.base import Source, SourceKind


def record_source(
    output_path: Annotated[
        Path, typer.Argument(metavar="OUT", help="A SigMF pair for a receiver, or a WAV file for a microphone.")
    ],
    source_uri: Annotated[
        str | None,
        typer.Option("--source", help="As in a configuration: rtlsdr:0, soapy:driver=hackrf, mic:default..."),
    ] = None,
    config_path: OptionalConfigOption = None,
    duration_s: Annotated[float | None, typer.Option("--seconds", min=0.001, help="Default: until Ctrl-C.")] = None,
    sample_rate: Annotated[float | None, create_frequency_option("--sample-rate", "Such as 20M.")] = None,
    center_hz: Annotated[float | None, create_frequency_option("--center-freq", "Such as 2.437G.")] = None,
    gain: Annotated[str | None, typer.Option("--gain", metavar="DB", help="A number, or auto.")] = None,
) -> None:
    """Record a receiver or a microphone: --source, or else the first in --config (its microphone for OUT.wav)."""
    from dronewatch.node.recorder import Recorder, resolve_output_path
    from dronewatch.rf.detectors.registry import list_dwell_requirements
    from dronewatch.sources.base import DriverContext
    from dronewatch.sources.registry import create_source_spec

    options = {"sample_rate": sample_rate, "center_freq": center_hz, "gain": gain}
    overrides: dict[str, object] = {key: value for key, value in options.items() if value is not None}
    source_config = _create_source_config(output_path, source_uri, config_path, overrides)
    context = DriverContext(config_path.parent if config_path else Path(), list_dwell_requirements())
    spec = create_source_spec(source_config, context)
    output_path = resolve_output_path(output_path, is_audio=spec.sensor == "acoustic")
    try:
        source = cast("Source", spec.open_source())  # the table is not a [[packets]] table
        recorder = Recorder(source, spec.origin)
        set_termination_handler(recorder.stop)
        device_name = getattr(source, "device_name", None)
        source_name = f"{spec.name} ({device_name})" if device_name else spec.name
        print_status(f"Recording {source_name} to {output_path}; press Ctrl-C to stop")
        recorder.record_file(output_path, duration_s or math.inf)
    except DeviceError as error:
        suffix = f"; {output_path} contains the samples before the error" if output_path.exists() else ""
        raise DeviceError(f"{spec.name}: {error}{suffix}") from None
    lost_count = recorder.counts["samples_lost"]
    suffix = f"; warning: {lost_count:,} samples were lost" if lost_count else ""
    print_status(f"Wrote {recorder.recorded_s:.2f} s to {output_path}{suffix}")


def _create_source_config(
    output_path: Path, source_uri: str | None, config_path: Path | None, overrides: dict[str, object]
) -> "RfConfig | AudioConfig":
    """Return the validated table of the source to record: the configured one, if there is one, with `overrides`."""
    from dronewatch.config.fields import load_toml_model, validate_model
    from dronewatch.config.inputs import AudioConfig, PacketsConfig, RfConfig
    from dronewatch.node.config import Config
    from dronewatch.sources.registry import validate_source_config

    if source_uri is None and config_path is None:
        raise InputError("give --source or --config to select a source; `dronewatch doctor` lists the devices")
    all_tables = load_toml_model(Config, config_path).source_configs if config_path else []
    tables = [table for table in all_tables if not isinstance(table, PacketsConfig)]
    has_only_packets = not tables if source_uri is None else _is_exclusively_for(source_uri, "packets")
    if has_only_packets:
        raise InputError("a packet source has no samples to record; capture its frames with tcpdump or btmon")
    if source_uri is None:
        source_uri = tables[-1 if output_path.suffix.lower() == ".wav" else 0].source  # [audio] is last
    table = next((table for table in tables if table.source == source_uri), None)
    fields = (table.model_dump(exclude_unset=True) if table else {"source": source_uri}) | overrides
    if "center_freq" in overrides:
        fields.pop("bands", None)
    is_audio = isinstance(table, AudioConfig) or _is_exclusively_for(source_uri, "acoustic")
    if is_audio and overrides:
        raise InputError(
            "a microphone is recorded at its own rate and gain; omit --sample-rate, --center-freq and --gain"
        )
    source_config = (
        validate_model(AudioConfig, fields, "record") if is_audio else validate_model(RfConfig, fields, "record")
    )
    try:
        validate_source_config(source_config, "acoustic" if is_audio else "rf")
    except ValueError as error:
        raise ConfigError(f"record: {error}") from None
    return source_config


def _is_exclusively_for(source_uri: str, kind: "SourceKind") -> bool:
    from dronewatch.sources.registry import DRIVER_MODULES, get_driver

    scheme, _, _ = source_uri.partition(":")
    return scheme in DRIVER_MODULES and set(get_driver(scheme).sensors) == {kind}
