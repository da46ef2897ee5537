"""`dronewatch replay`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from dronewatch.cli.console import BAD_INPUT_STATUS, block_imports, print_status
from dronewatch.cli.options import (
    DetailOption,
    JsonOption,
    PublishOption,
    RealtimeOption,
    ReportOption,
    WebBindOption,
    WebOption,
    create_frequency_option,
)
from dronewatch.errors import InputError, RecordingError


def replay_recordings(
    file_names: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="IQ, audio, video or packet capture files; - is standard input."),
    ],
    as_json: JsonOption = False,
    with_details: DetailOption = False,
    sample_format: Annotated[
        str | None, typer.Option("--format", metavar="cu8|cs8|cs16|cf32", help="The sample format of raw IQ files.")
    ] = None,
    sample_rate: Annotated[
        float | None, create_frequency_option("--sample-rate", "Such as 20M. Overrides the file's value.")
    ] = None,
    center_hz: Annotated[
        float | None, create_frequency_option("--center-freq", "Such as 2.437G. Overrides the file's value.")
    ] = None,
    is_realtime: RealtimeOption = False,
    publish_endpoint: PublishOption = None,
    with_web: WebOption = False,
    web_address: WebBindOption = None,
    audio_file_name: Annotated[
        str | None, typer.Option("--audio", metavar="FILE", help="Audio that starts at the same time as the IQ.")
    ] = None,
    model_directories: Annotated[
        list[Path] | None, typer.Option("--model", metavar="DIR", help="A bundle written by `train`.")
    ] = None,
    link_paths: Annotated[
        list[Path] | None,
        typer.Option("--links", metavar="PATH", help="An additional link definition, or a directory of them."),
    ] = None,
    wifi_rule_paths: Annotated[
        list[Path] | None,
        typer.Option("--wifi-rules", metavar="PATH", help="A file of Wi-Fi drones' names, or a directory of them."),
    ] = None,
    known_serials: Annotated[
        list[str] | None, typer.Option("--known", metavar="SERIAL", help="Mark this aircraft's alerts as known.")
    ] = None,
    config_path: Annotated[
        Path | None,
        typer.Option("--config", metavar="FILE", help="Apply a node's ignore rules, known aircraft, models and links."),
    ] = None,
    report_path: ReportOption = None,
    worker_count: Annotated[
        int, typer.Option("--workers", min=1, max=64, help="Threads for classification and demodulation.")
    ] = 1,
) -> None:
    """Detect drones in recordings, one file at a time."""
    block_imports("scipy")
    from dronewatch.cli.replay_session import ReplayOptions, ReplaySession
    from dronewatch.config.fields import load_toml_model
    from dronewatch.node.config import ReplayConfig
    from dronewatch.node.model_registry import ModelRegistry
    from dronewatch.node.replay import open_recordings
    from dronewatch.node.replay_runner import ReplayRunner

    if audio_file_name and len(file_names) > 1:
        raise InputError(f"--audio requires one IQ recording, got {len(file_names)}; replay each pair separately")
    config = load_toml_model(ReplayConfig, config_path) if config_path else ReplayConfig()
    node = config.node
    models = ModelRegistry(
        _merge_paths(node.models, model_directories),
        _merge_paths(node.links, link_paths),
        _merge_paths(node.wifi_rules, wifi_rule_paths),
    )
    models.validate_ignore_rules(config.ignore)
    if any(rule.hours for rule in config.ignore):
        print_status("warning: an ignore rule's hours are compared with the current time, not with the recording's")
    runner = ReplayRunner(
        models,
        worker_count=worker_count,
        known_serials=[*node.known_aircraft, *(known_serials or ())],
        ignore_rules=config.ignore,
        node_name=node.name,
    )
    options = ReplayOptions(
        as_json=as_json,
        with_details=with_details,
        is_realtime=is_realtime,
        publish_endpoint=publish_endpoint,
        with_web=with_web,
        web_address=web_address,
        report_path=report_path,
    )
    with closing(ReplaySession(runner, options)) as session:
        for file_name in file_names:
            try:
                recordings = open_recordings(
                    file_name,
                    audio_file_name,
                    sample_format=sample_format,
                    sample_rate=sample_rate,
                    center_hz=center_hz,
                    keeps_real_samples=models.keeps_real_samples,
                )
            except RecordingError as error:
                session.report_error(file_name, error)
            else:
                duration_s = max(recording.duration_s or 0 for recording in recordings)
                session.replay_sources(recordings, origin=recordings[0].origin, duration_s=duration_s or None)
        session.serve_page_until_interrupted()
    if session.has_failed:
        raise typer.Exit(BAD_INPUT_STATUS)


def _merge_paths(configured_paths: Sequence[Path], given_paths: Sequence[Path] | None) -> list[Path]:
    """Return the paths of the configuration, and then those of the command line that it lacks."""
    resolved_paths = {path.resolve() for path in configured_paths}
    return [*configured_paths, *(path for path in given_paths or () if path.resolve() not in resolved_paths)]
