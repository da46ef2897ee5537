"""The flags, keys, fields and metrics that commit 0a69f7c published still exist."""

import inspect
import json
import re
from typing import get_args

import httpx
import pytest
import typer

import dronewatch
import write_schema
from dronewatch.cli import app
from dronewatch.config.fields import BANDS
from dronewatch.node.config import Config
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.outputs.capabilities import NodeCapabilities
from dronewatch.outputs.config import OutputsConfig
from dronewatch.outputs.dispatcher import OutputDispatcher
from dronewatch.outputs.sinks.registry import SINK_MODULES, load_sink_spec
from dronewatch.rf.detectors.links.definition import LinkDefinition, LinkMode
from support import ROOT, find_free_port, make_alert, make_health, run_command

REPLAY_FLAGS = "json detail realtime publish web web-bind report"
EXPERIMENT_FLAGS = "snr folds tested-folds split slices epochs batch"
FLAGS = {
    "demo": REPLAY_FLAGS,
    "replay": f"{REPLAY_FLAGS} format sample-rate center-freq audio model links known workers config",
    "run": "config",
    "test-alert": "config",
    "listen": "json server-key secret-key",
    "doctor": "config seconds",
    "record": "source config seconds sample-rate center-freq gain",
    "simulate": "signal seconds snr sample-rate center-freq format list seed",
    "history": "config state-dir since until label kind level origin serial limit json csv",
    "file": "config state-dir",
    "train": f"out recipe features model relieff no-relieff {EXPERIMENT_FLAGS}",
    "evaluate": "model out snr",
    "reproduce": f"audio {EXPERIMENT_FLAGS}",
    "keys": "",
}
SINK_KEYS = "url levels kinds origins include_known"
CONFIG_KEYS = {
    "node": "name state_dir latitude longitude workers known_aircraft models links",
    "rf": "source sample_rate center_freq format loop bands settle_ms gain antenna bandwidth ppm",
    "audio": "source loop",
    "zmq": "bind secret_key clients allow_unencrypted_remote",
    "web": "bind token hosts",
    "evidence": "max_mb max_days",
    "ignore": "name label frequencies hours",
    "mqtt": f"{SINK_KEYS} username password ca_file topic home_assistant",
    "cot": f"{SINK_KEYS} radius_m",
    "webhook": f"{SINK_KEYS} headers",
}
LINK_KEYS = """label source mode name kind bands family bandwidth duration_ms interval_ms jitter_ms second_packet_ms
    packets_per_hop several_packets_per_interval fixed_channels cycle_intervals channel_grid min_airtime
    telemetry_gap_ms strict"""
LABELS = """dji_droneid dji_ocusync analog_video expresslrs crossfire frsky flysky spektrum futaba sik multirotor
    dji_lightbridge radiolink skydroid vbar walkera xn297 mlrs fixed_wing drone"""
FAMILIES = "carrier fm_video fsk lora lte microwave noise ocusync ook oqpsk psk wifi_dsss wifi_ofdm unknown"
METRICS = """healthy active_alerts alerts_total source_up noise_floor_dbfs clipped_share buffer_fill samples_lost_total
    source_events_total output_up output_events_total"""
CSV_COLUMNS = """id started time state label kind level origin sensors confidence known interrupted node source reason
    rf.center_hz rf.bandwidth_hz rf.snr_db acoustic.drone_score identity.serial identity.model identity.latitude
    identity.longitude identity.height_m identity.operator_latitude identity.operator_longitude"""
PYTHON_PARAMETERS = {
    "replay": "path format sample_rate center_freq audio detail realtime model links known workers block_size",
    "vmd": "x modes alpha tau tolerance max_iterations",
    "gtcc": "x sample_rate coefficients bands window_s hop_s low_hz high_hz",
}
FIXTURE_DIRECTORY = ROOT / "tests/fixtures/release_0a69f7c"
RELEASED_SCHEMA = json.loads((FIXTURE_DIRECTORY / "messages.schema.json").read_text())["$defs"]


def find_missing_names(expected_names, actual_names):
    return sorted(set(expected_names.split()) - set(actual_names))


@pytest.mark.parametrize("command", FLAGS)
def test_command_keeps_released_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    flags = [flag.removeprefix("--") for parameter in parameters for flag in parameter.opts + parameter.secondary_opts]
    assert find_missing_names(FLAGS[command], flags) == []


@pytest.mark.parametrize("table", CONFIG_KEYS)
def test_config_table_keeps_released_keys(table):
    annotation = Config.model_fields[table].annotation
    if table in SINK_MODULES:
        model = load_sink_spec(table).config_class
    else:
        model = next(iter(get_args(annotation)), annotation)  # the table's class, inside any list or union
    assert find_missing_names(CONFIG_KEYS[table], model.model_json_schema()["properties"]) == []


def test_link_definition_keeps_released_keys():
    assert find_missing_names(LINK_KEYS, [*LinkDefinition.model_fields, *LinkMode.model_fields]) == []


def test_released_band_presets_exist():
    assert find_missing_names("433MHz 868MHz 915MHz 1.2GHz 2.4GHz 5.8GHz", BANDS) == []


def test_released_labels_and_families_exist():
    models = ModelRegistry()
    assert find_missing_names(LABELS, models.labels) == []
    assert find_missing_names(FAMILIES, models.family_model.families) == []


def remove_annotations(schema):
    return {key: value for key, value in schema.items() if key not in ("title", "description")}


@pytest.mark.parametrize("name", RELEASED_SCHEMA)
def test_message_keeps_released_fields_types_and_enumerations(name):
    current = write_schema.create_schema()["$defs"][name]["properties"]
    for field, released in RELEASED_SCHEMA[name]["properties"].items():
        assert remove_annotations(current[field]) == remove_annotations(released), field


def test_metrics_keep_released_names():
    bind = f"127.0.0.1:{find_free_port()}"
    with OutputDispatcher(OutputsConfig(web={"bind": bind}), NodeCapabilities()) as dispatcher:
        dispatcher.send_message(make_alert())
        dispatcher.send_message(make_health())
        text = httpx.get(f"http://{bind}/metrics", trust_env=False).text
    assert find_missing_names(METRICS, re.findall(r"# TYPE dronewatch_(\w+)", text)) == []


def test_history_csv_keeps_released_column_order():
    result = run_command("history", "--state-dir", FIXTURE_DIRECTORY / "state", "--csv")
    header = result.stdout.splitlines()[0].split(",")
    assert header[: len(CSV_COLUMNS.split())] == CSV_COLUMNS.split()


@pytest.mark.parametrize("function_name", PYTHON_PARAMETERS)
def test_python_function_keeps_released_parameters(function_name):
    parameters = inspect.signature(getattr(dronewatch, function_name)).parameters
    assert find_missing_names(PYTHON_PARAMETERS[function_name], parameters) == []
