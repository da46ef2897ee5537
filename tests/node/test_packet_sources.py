"""Packet sources in the pipeline, in `replay` and in a node."""

import json
import queue
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import dronewatch
from capture_writers import add_radiotap, encode_pcap
from dronewatch.config.fields import validate_model
from dronewatch.errors import ConfigError, DeviceError, RecordingError
from dronewatch.node import capture as capture_module
from dronewatch.node.config import Config
from dronewatch.node.coverage import describe_coverage
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.pipeline import create_pipeline
from dronewatch.node.processors import ProcessorSettings
from dronewatch.node.replay_runner import ReplayRunner
from dronewatch.node.setup import load_setup
from dronewatch.node.supervisor import SourceSupervisor
from dronewatch.results import Packet
from dronewatch.sim.remote_id_frames import AircraftState, create_beacon, create_dji_beacon
from dronewatch.sources.base import PacketBatch, PacketSource, SourceSpec
from support import COMMAND, TEST_TIMEOUT_S, assert_one_error, filter_new_alerts, run_command, start_daemon, wait_until

STATE = AircraftState()
DRONE_BEACON = create_dji_beacon(STATE)
ORDINARY_BEACON = create_beacon("home", "02:00:00:00:00:02")
MODELS = ModelRegistry()
SETTINGS = ProcessorSettings(MODELS)


class ListedBatches(PacketSource):
    """Yields or raises each of `items`."""

    def __init__(self, items=(), link_types=("ieee80211",), tunings_hz=()):
        super().__init__("adapter", link_types, tunings_hz)
        self.is_closed = False
        self._items = items

    def read_batches(self):
        for item in self._items:
            if isinstance(item, Exception):
                raise item
            yield item

    def close(self):
        self.is_closed = True


def make_packet(offset_s, frame=DRONE_BEACON):
    return Packet("ieee80211", frame, offset_s, None)


def write_capture(path, times_s):
    """Write a drone's beacon and an ordinary one at each of `times_s`."""
    frames = [add_radiotap(DRONE_BEACON), add_radiotap(ORDINARY_BEACON)]
    path.write_bytes(encode_pcap(127, [(time_s, frame) for time_s in times_s for frame in frames]))
    return path


def remove_run_fields(messages):
    return [message.model_dump(exclude={"id", "boot_id", "time", "expires"}) for message in messages]


def test_replay_gives_one_alert_and_a_detail_for_each_drone_frame(tmp_path):
    messages = list(dronewatch.replay(write_capture(tmp_path / "x.dat", [0, 0.5, 1.25]), detail=True))
    (alert,) = filter_new_alerts(messages)
    assert (alert.label, alert.identity.serial, alert.origin) == ("remote_id", STATE.serial, "replay")
    assert (alert.sensors, alert.rf.center_hz) == (["rf"], 2437e6)
    assert [message.offset_s for message in messages if message.type == "frame"] == [0, 0.5, 1.25]
    assert (messages[-1].state, messages[-1].offset_s) == ("end", 1.25)


def test_frames_and_alerts_are_in_order_of_time(tmp_path):
    messages = dronewatch.replay(write_capture(tmp_path / "x.pcap", [0, 0.2, 0.4]), detail=True)
    expected = [("frame", 0), ("alert.new", 0), ("frame", 0.2), ("frame", 0.4), ("alert.end", 0.4)]
    assert [(message.topic, message.offset_s) for message in messages] == expected


@pytest.mark.parametrize("gap_s", [20, 80_000])
def test_alert_ends_on_time_within_a_gap(tmp_path, gap_s):
    messages = list(dronewatch.replay(write_capture(tmp_path / "x.pcap", [0, gap_s])))
    events = [message for message in messages if message.state != "update"]
    assert [alert.state for alert in events] == ["new", "end", "new", "end"]
    assert [alert.offset_s for alert in events] == pytest.approx([0, 10, gap_s, gap_s], abs=0.11)


def test_replay_messages_do_not_depend_on_batches():
    times_s = [0.03, 0.4, 0.97, 1.0, 2.55, 2.6, 14.2, 14.25, 100.0, 100.7]
    states = [replace(STATE, latitude=50 + time_s / 1000) for time_s in times_s]
    packets = [make_packet(time_s, create_dji_beacon(state)) for time_s, state in zip(times_s, states, strict=True)]
    small_batches = [
        PacketBatch([packet for packet in packets if index * 0.07 < packet.offset_s <= end_s], end_s)
        for index in range(1600)
        if (end_s := (index + 1) * 0.07)
    ]
    whole, divided = (
        remove_run_fields(ReplayRunner(MODELS).create_run(ListedBatches(batches), origin="replay", with_details=True))
        for batches in ([PacketBatch(packets, small_batches[-1].end_s)], small_batches)
    )
    assert sum(message["type"] == "frame" for message in whole) == len(packets)
    assert divided == whole


def test_results_are_bounded_when_time_does_not_advance():
    source = ListedBatches([PacketBatch([make_packet(0.0)] * 400, 0.0)] * 3)
    assert [len(result.detections) for result in create_pipeline(source, SETTINGS).read_results()] == [500, 500, 200]


def test_damaged_file_raises_after_its_alert_has_ended(tmp_path):
    path = write_capture(tmp_path / "x.pcap", [0])
    path.write_bytes(path.read_bytes() + b"\xff" * 16)
    states = []
    with pytest.raises(RecordingError, match="damaged"):
        for message in dronewatch.replay(path):
            states.append(message.state)
    assert states == ["new", "end"]


def test_truncated_file_gives_a_warning(tmp_path):
    path = write_capture(tmp_path / "x.pcap", [0])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="cut off"):
        assert len(filter_new_alerts(dronewatch.replay(path))) == 1


def test_paced_pipeline_keeps_real_time_and_skips_the_rest_of_a_long_gap(monkeypatch):
    monkeypatch.setattr(capture_module, "_MAX_PACED_GAP_S", 0.25)
    source = ListedBatches([PacketBatch([make_packet(0.0), make_packet(0.15), make_packet(5000.0)], 5000.0)])
    start_s = time.monotonic()
    results = list(create_pipeline(source, SETTINGS, is_live=True, is_paced=True).read_results())
    assert time.monotonic() - start_s >= 0.5
    assert [result.end_s for result in results] == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 5000])
    assert [len(result.detections) for result in results] == [1, 1, 0, 0, 0, 1]


def test_live_overflow_is_counted():
    def generate_batches():
        yield from [PacketBatch([make_packet(0.0, ORDINARY_BEACON)] * 1000, 0.0)] * 20

    source = ListedBatches(generate_batches())
    pipeline = create_pipeline(source, SETTINGS, is_live=True)
    pipeline.capture.start()
    pipeline.capture.thread.join()
    queued_count = sum(len(batch.packets) for batch in iter(pipeline.capture.buffer.read, None))
    assert (queued_count, pipeline.counts["packets_lost"]) == (5000, 15_000)
    assert source.is_closed


def test_supervisor_reopens_an_adapter_and_reports_its_health():
    batches = queue.SimpleQueue()
    sources = [ListedBatches([PacketBatch([], 0.1), DeviceError("unplugged")]), ListedBatches(iter(batches.get, None))]
    sources[1].warnings = ["cannot receive Coded"]
    results = []
    supervisor = SourceSupervisor(
        SourceSpec("hci:0", "rf", "live", 0.0, iter(sources).__next__, is_device=True, is_packet_source=True),
        create_pipeline=lambda source: create_pipeline(source, SETTINGS, is_live=True),
        on_result=results.append,
        on_fault=results.append,
    )

    def collect_health_after(batch):
        supervisor.collect_health()
        batches.put(batch)
        wait_until(lambda: results and results[-1].result.end_s == batch.end_s)
        return supervisor.collect_health()

    supervisor.prepare(lambda: None)
    supervisor.start()
    try:
        health = collect_health_after(PacketBatch([], 0.2))
        assert (health.state, health.sensor, health.counts["device_losses"]) == ("running", "rf", 1)
        assert (health.sample_rate, health.noise_floor_dbfs) == (None, None)
        assert sources[0].is_closed
        assert supervisor.warnings == ["hci:0: cannot receive Coded"]
        assert collect_health_after(PacketBatch([], 0.3, is_silent=True)).state == "silent"
        sources[1].counts["packets_lost"] += 1
        assert supervisor.collect_health().state == "overloaded"
    finally:
        supervisor.stop()
        batches.put(None)


def test_node_with_only_a_capture_alerts_reloads_and_loads_no_signal_processing(tmp_path):
    write_capture(tmp_path / "x.pcap", [0, 0.3])
    table = '[[packets]]\nsource = "file:x.pcap"\nloop = true\n'
    with start_daemon(tmp_path, table) as daemon:
        alert = daemon.subscriber.wait_for_topic("alert.new")
        assert (alert["label"], alert["source"]) == ("remote_id", "x.pcap")
        daemon.config_path.write_text(f'[node]\nknown_aircraft = "{STATE.serial}"\n{daemon.config_path.read_text()}')
        daemon.send_signal(signal.SIGHUP)
        assert daemon.subscriber.wait_for_message(lambda message: message.get("known"))["id"] == alert["id"]
        health = daemon.subscriber.wait_for_topic("health")
        assert health["status"] == "ok"
        assert health["sources"][0]["counts"]["drone_frames"] >= 2
        libraries = Path(f"/proc/{daemon.pid}/maps").read_text()
        assert "zmq" in libraries
        assert [name for name in ("numba", "onnxruntime", "pyfftw") if name in libraries] == []


def test_replay_command_reads_a_pipe_and_applies_a_configuration_without_opening_it(tmp_path):
    other_beacon = create_beacon("TELLO-A1B2C3", "60:60:1f:a1:b2:c3")
    content = encode_pcap(127, [(0, add_radiotap(DRONE_BEACON)), (0.1, add_radiotap(other_beacon))])
    (tmp_path / "node.toml").write_text(
        f'[node]\nname = "roof"\nstate_dir = "state"\nknown_aircraft = "{STATE.serial}"\n'
        '[[packets]]\nsource = "file:absent.pcap"\n[[ignore]]\nlabel = "wifi_drone"\n'
    )
    command = [*COMMAND, "replay", "-", "--json", "--config", tmp_path / "node.toml"]
    output = subprocess.run(command, input=content, capture_output=True, check=True, timeout=TEST_TIMEOUT_S).stdout
    alerts = [json.loads(line) for line in output.splitlines()]
    assert {(alert["label"], alert["known"], alert["node"]) for alert in alerts} == {("remote_id", True, "roof")}
    assert not (tmp_path / "state").exists()


def test_replay_command_continues_after_an_unusable_capture(tmp_path):
    (tmp_path / "wired.pcap").write_bytes(encode_pcap(1, []))
    result = run_command("replay", tmp_path / "wired.pcap", write_capture(tmp_path / "x.pcap", [0, 1]))
    assert_one_error(result, "link type 1 (Ethernet) is not supported")
    assert "Frames: 4, of which 2 from drones" in result.stdout


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"source": "rtlsdr:0"}, "is not supported; write .*file:PATH"),
        ({"source": "file:x.pcap", "channels": 6}, "channels does not apply to a file: source"),
        ({"source": "file:x.pcap", "sample_rate": 1e6}, "unknown key"),
        ({"source": "wifi:wlan1", "channels": [6, 15]}, "15 is not a 20 MHz Wi-Fi channel"),
        ({"source": "wifi:wlan1", "channels": [6, 6]}, "channel 6 is listed twice"),
    ],
)
def test_invalid_packets_table_reports_cause(table, cause):
    with pytest.raises(ConfigError, match=cause):
        validate_model(Config, {"packets": [table]}, "node.toml")


def test_packets_beside_a_microphone_are_not_fused(tmp_path):
    write_capture(tmp_path / "x.pcap", [0])
    tables = {"packets": [{"source": "file:x.pcap"}], "audio": {"source": "file:absent.wav"}}
    setup = load_setup(validate_model(Config, tables, tmp_path / "node.toml"), tmp_path / "node.toml")
    assert [spec.kind for spec in setup.source_specs] == ["acoustic", "packets"]
    assert not setup.is_fused


@pytest.mark.parametrize(
    ("source", "expected_detectable", "expected_undetectable"),
    [
        (ListedBatches(link_types=["ble"]), ["remote_id (Bluetooth)"], "remote_id (Wi-Fi)"),
        (
            ListedBatches(tunings_hz=[2437e6, 5745e6]),
            ["remote_id (Wi-Fi channels 6, 149)", "wifi_drone (Wi-Fi channels 6, 149)"],
            "remote_id (Bluetooth, other Wi-Fi channels)",
        ),
    ],
)
def test_coverage_names_the_transports_of_an_adapter(source, expected_detectable, expected_undetectable):
    detectable, undetectable = describe_coverage([source], MODELS.rf_models)
    assert sorted(detectable) == expected_detectable
    assert expected_undetectable in undetectable


def test_coverage_combines_a_receiver_with_an_adapter():
    receiver = SimpleNamespace(sensor="rf", sample_rate=20e6, tunings_hz=[2437e6])
    _, undetectable = describe_coverage([], MODELS.rf_models)
    assert {"remote_id (Bluetooth, Wi-Fi)", "wifi_drone (Wi-Fi)"} <= set(undetectable)
    detectable, undetectable = describe_coverage([receiver, ListedBatches(link_types=["ble"])], MODELS.rf_models)
    assert "remote_id (Bluetooth, Wi-Fi in 3 of 14 channels of 2.4GHz)" in detectable
    assert "remote_id (other Wi-Fi channels)" in undetectable
