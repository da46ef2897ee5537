"""Remote ID from simulated samples, through the demodulators and the tracker, to alerts and evidence."""

import numpy as np
import pytest

import dronewatch
from dronewatch.node.replay_runner import ReplayRunner
from dronewatch.outputs.capabilities import NodeCapabilities
from dronewatch.outputs.config import OutputsConfig
from dronewatch.outputs.dispatcher import OutputDispatcher
from dronewatch.sim.aircraft import create_flight_payload
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.ofdm import create_droneid_waveform
from dronewatch.sim.remote_id_frames import AircraftState, create_dji_beacon
from dronewatch.sim.scene import Transmitter
from dronewatch.sim.wifi_ofdm import create_ofdm_frame_waveform
from dronewatch.sources.packets.capture_file import CaptureFile
from remote_id_support import DJI_SERIAL
from support import filter_new_alerts, replay_source

SNR_DB = 20


def replay_with_evidence(scene, state_directory):
    messages = []
    with OutputDispatcher(OutputsConfig(node={"state_dir": state_directory}), NodeCapabilities()) as outputs:
        for message in ReplayRunner().create_run(scene, origin="simulated", with_details=True, outputs=outputs):
            outputs.send_message(message)
            messages.append(message)
    return messages


def create_transmitter(waveform, starts_s, center_hz):
    count = len(starts_s)
    return Transmitter("", [waveform], np.array(starts_s), np.full(count, center_hz), np.zeros(count, int), SNR_DB)


@pytest.mark.parametrize(
    ("signal", "other_signal", "center_hz", "sample_rate", "duration_s", "file_name"),
    [
        ("remote-id-dji", "wifi", 2437e6, 20e6, 0.5, "wifi.pcap"),
        ("remote-id-ble", "ble-adverts", 2426e6, 2.4e6, 1.5, "bluetooth.pcap"),
    ],
)
def test_evidence_has_frames_of_own_aircraft_only(
    tmp_path, signal, other_signal, center_hz, sample_rate, duration_s, file_name
):
    signals = [(signal, SNR_DB), (signal, SNR_DB), (other_signal, 10)]
    scene = make_scene(signals, center_hz=center_hz, sample_rate=sample_rate, duration_s=duration_s, seed=1)
    messages = replay_with_evidence(scene, tmp_path)
    frames = [message for message in messages if message.type == "frame"]
    alerts = filter_new_alerts(messages)
    assert len(alerts) == len({alert.identity.serial for alert in alerts}) == 2
    for alert in alerts:
        (address,) = {frame.address for frame in frames if frame.identity.serial == alert.identity.serial}
        expected_blocks = [frame.block_hex for frame in frames if frame.address == address]
        (path,) = (tmp_path / "evidence" / alert.id).iterdir()
        assert path.name == file_name
        saved_messages = list(dronewatch.replay(path, detail=True))
        assert [message.block_hex for message in saved_messages if message.type == "frame"] == expected_blocks
        assert [saved.identity.serial for saved in filter_new_alerts(saved_messages)] == [alert.identity.serial]
        capture = CaptureFile(path)
        list(capture.read_batches())
        assert capture.counts["frames"] == len(expected_blocks)


@pytest.mark.parametrize(("droneid_start_s", "expected_label"), [(0.02, "dji_droneid"), (0.1, "remote_id")])
def test_serial_number_in_droneid_and_remote_id_is_one_alert(droneid_start_s, expected_label):
    scene = make_scene([("remote-id-dji", SNR_DB)], center_hz=2440e6, sample_rate=20e6, duration_s=0.15, seed=1)
    beacon = create_ofdm_frame_waveform(create_dji_beacon(AircraftState(serial=DJI_SERIAL)), rate_mbps=6)
    droneid = create_droneid_waveform(create_flight_payload(DJI_SERIAL[4:], 1, 100), symbol_count=9)
    scene.transmitters = [
        create_transmitter(beacon, [0.06], 2437e6),
        create_transmitter(droneid, [droneid_start_s], 2444.5e6),
    ]
    messages = replay_source(scene, with_details=True)
    assert {message.protocol for message in messages if message.type == "frame"} == {"dji_droneid", "astm_f3411"}
    assert [alert.label for alert in filter_new_alerts(messages)] == [expected_label]
    assert messages[-1].identity.serial == DJI_SERIAL
