"""The evidence of a Remote ID or Wi-Fi alert is that aircraft's frames, and nothing else."""

import math
import struct
from dataclasses import replace
from types import SimpleNamespace

import dpkt
import numpy as np
import pytest

import dronewatch
from dronewatch.errors import OutputError
from dronewatch.outputs.capabilities import NodeCapabilities
from dronewatch.outputs.config import OutputsConfig
from dronewatch.outputs.dispatcher import OutputDispatcher
from dronewatch.outputs.evidence import packet_collector
from dronewatch.outputs.evidence.archive import copy_evidence
from dronewatch.protocols import ble
from dronewatch.results import BurstSpan, EpochResult
from dronewatch.sim import remote_id_frames as frames
from dronewatch.sources.base import CaptureSegment, SampleBlock
from dronewatch.tracking.engine import AlertEngine
from dronewatch.tracking.tracker import AlertTracker
from remote_id_support import (
    ADDRESSES,
    CONTEXT,
    MODULE,
    MODULE_SERIAL,
    decode_payload,
    make_beacon,
    make_legacy_frame,
    make_pack,
)
from support import TEST_TIMEOUT_S, filter_new_alerts

BASIC_ID, LOCATION, SYSTEM, _ = frames.encode_messages(MODULE)
SAMPLE_RATE = 1e5


def collect_evidence(state_directory, detections):
    """Return the evidence directory of each alert, and the archive's counts. The source also has samples."""
    tracker = AlertTracker("node")
    engine = AlertEngine(tracker)
    source = SimpleNamespace(sensor="rf", sample_rate=SAMPLE_RATE, channel_count=2, dtype=np.dtype(np.int8))
    alerts = []
    with OutputDispatcher(OutputsConfig(node={"state_dir": state_directory}), NodeCapabilities()) as outputs:

        def publish_alerts(messages):
            alerts.extend(filter_new_alerts(messages))
            for message in messages:
                outputs.send_message(message)

        samples = np.ones((round(SAMPLE_RATE), 2), np.int8)
        outputs.attach_source(CONTEXT.name, source).on_block(SampleBlock(samples, CaptureSegment(0, 2437e6)))
        for detection in detections:
            publish_alerts(tracker.advance_time(detection.offset_s))
            result = EpochResult(detection.offset_s, [detection])
            output = engine.process_result(result, CONTEXT)
            publish_alerts(output.alerts)
            outputs.add_result(result, CONTEXT, output.accepted_detections)
        publish_alerts(tracker.end_all_alerts(detections[-1].offset_s))
        assert outputs._archive.wait_until_empty(TEST_TIMEOUT_S)
        counts = outputs._archive.counts
    return [state_directory / "evidence" / alert.id for alert in alerts], counts


def read_pcap(path):
    with path.open("rb") as file:
        reader = dpkt.pcap.Reader(file)
        return reader.datalink(), list(reader)


def list_payloads(path):
    return [
        bytes.fromhex(message.block_hex) for message in dronewatch.replay(path, detail=True) if message.type == "frame"
    ]


def test_each_aircraft_has_own_frames_including_those_before_its_alert(tmp_path):
    legacy = [make_legacy_frame(0.1 * index, message) for index, message in enumerate([LOCATION, SYSTEM, BASIC_ID])]
    other = make_pack(0.15, serial="OTHER")
    beacon = make_pack(0.4)
    (other_directory, directory), counts = collect_evidence(tmp_path, [*legacy[:2], other, legacy[2], beacon])
    assert list_payloads(directory / "bluetooth.pcap") == [detection.frame.payload for detection in legacy]
    assert list_payloads(directory / "wifi.pcap") == [beacon.frame.payload]
    assert list_payloads(other_directory / "wifi.pcap") == [other.frame.payload]
    assert not (other_directory / "bluetooth.pcap").exists()
    assert not counts["frames_not_saved"]
    (alert,) = filter_new_alerts(dronewatch.replay(directory / "bluetooth.pcap"))
    assert (alert.identity.serial, alert.rf) == (MODULE_SERIAL, legacy[0].signal)
    assert alert.offset_s == pytest.approx(0.2, abs=1e-5)


def test_waiting_frames_follow_their_address_into_existing_alert(tmp_path):
    detections = [make_pack(0), make_legacy_frame(0.1, LOCATION), make_legacy_frame(0.2, BASIC_ID)]
    (directory,), _ = collect_evidence(tmp_path, detections)
    assert list_payloads(directory / "bluetooth.pcap") == [LOCATION, BASIC_ID]


def test_single_frame_without_id_is_saved(tmp_path):
    (directory,), _ = collect_evidence(tmp_path, [make_legacy_frame(0, LOCATION)])
    assert list_payloads(directory / "bluetooth.pcap") == [LOCATION]


def test_demodulated_frame_is_saved_as_radiotap_without_samples(tmp_path):
    span = BurstSpan(0.5, 228e-6, 2437e6, 20e6)
    detection = make_beacon(0.5, [BASIC_ID], span=span, phy="OFDM 6 Mb/s", unix_time_s=1_800_000_000.25)
    (directory,), counts = collect_evidence(tmp_path, [detection])
    assert [path.name for path in directory.iterdir()] == ["wifi.pcap"]
    assert not counts["alerts_without_samples"]
    link_type, [(time_s, data)] = read_pcap(directory / "wifi.pcap")
    radiotap = dpkt.radiotap.Radiotap(data)
    assert (link_type, time_s) == (127, 1_800_000_000.25)
    assert (radiotap.rate.val, radiotap.channel.freq, radiotap.ant_sig.db) == (12, 2437, -60)
    assert data[radiotap.length :] == detection.packet.payload
    with pytest.raises(OutputError, match="training needs samples"):
        copy_evidence(tmp_path, directory.name, tmp_path / "class")


@pytest.mark.parametrize(("phy", "coding_indicator"), [("Coded S=8", 0), ("Coded S=2", 1)])
def test_coded_packet_has_pseudo_header_indicator_and_crc(tmp_path, phy, coding_indicator):
    pdu = frames.create_aux_adv_ind(frames.encode_pack([BASIC_ID]), address=ADDRESSES[0])
    detection = decode_payload(ble.LINK_TYPE, pdu, 0, phy=phy, signal=ble.create_signal(11, snr_db=5))
    (directory,), _ = collect_evidence(tmp_path, [detection])
    link_type, [(_, data)] = read_pcap(directory / "bluetooth.pcap")
    # Channel index 11 is at 2428 MHz. The flags are: Coded, CRC valid and checked, auxiliary, dewhitened.
    assert (link_type, *struct.unpack_from("<B7xH", data)) == (256, 13, 0x8C81)
    assert data[10:] == bytes.fromhex("d6be898e") + bytes([coding_indicator]) + pdu + ble.compute_crc(pdu)


def test_frames_beyond_size_limit_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(packet_collector, "MAX_PCAP_BYTES", 2000)
    detection = make_pack(0)
    (directory,), counts = collect_evidence(tmp_path, [replace(detection, offset_s=index / 10) for index in range(30)])
    _, records = read_pcap(directory / "wifi.pcap")
    assert len(records) == math.ceil(2000 / (16 + len(records[0][1])))
    assert counts["frames_not_saved"] == 30 - len(records)
