"""The OFDM receiver alone, and the Wi-Fi detector in the IQ processor."""

import json
import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from dronewatch.dsp.stft import StftGeometry
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.processors import ProcessorSettings, create_processor
from dronewatch.rf.detectors import registry
from dronewatch.rf.detectors.wifi import detector
from dronewatch.rf.detectors.wifi.beacon_cache import BeaconCache
from dronewatch.rf.detectors.wifi.mac_header import is_management_frame, is_relevant_header
from dronewatch.rf.detectors.wifi.ofdm import receiver
from dronewatch.rf.detectors.wifi.ofdm.search import Budget, receive_all_frames
from dronewatch.sim import remote_id_frames
from dronewatch.sim.receiver import Multipath, ReceiverModel
from dronewatch.sim.scene import SceneSource, Transmitter
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.wifi_ofdm import (
    create_ht_frame_waveform,
    create_ofdm_frame_waveform,
    create_wifi_traffic,
    draw_access_point_beacon,
)
from dronewatch.sources.base import CaptureSegment
from dronewatch.sources.recording import Recording
from recordings import DATA_DIRECTORY
from support import needs_data

CHANNEL_6_HZ = 2437e6
EPOCH_S = StftGeometry.from_sample_rate(20e6).epoch_samples / 20e6
STATE = remote_id_frames.AircraftState(serial="1581F6N8A00000000001", latitude=51.5, longitude=-0.1)


@pytest.fixture(autouse=True)
def use_only_the_ofdm_receiver(monkeypatch):
    monkeypatch.setattr(registry, "DETECTOR_MODULES", [detector.__name__])
    monkeypatch.setattr(detector, "RECEIVER_SPECS", [receiver.SPEC])


@cache
def get_settings():
    return ProcessorSettings(ModelRegistry())


def create_transmitter(waveform, starts_s, snr_db, center_hz=CHANNEL_6_HZ, multipath=None):
    starts_s = np.atleast_1d(starts_s)
    centers_hz = np.full(len(starts_s), center_hz)
    indices = np.zeros(len(starts_s), int)
    return Transmitter("test", [waveform], starts_s, centers_hz, indices, snr_db, multipath or Multipath())


def create_beacons(starts_s, snr_db, *, rate_mbps=6, center_hz=CHANNEL_6_HZ, max_error_hz=50e3, multipath=None):
    """Return a transmitter for each of a DJI's beacons, by its payload."""
    beacons = {}
    for index, start_s in enumerate(starts_s):
        payload = remote_id_frames.create_dji_beacon(STATE, counter=index)
        waveform = create_ofdm_frame_waveform(payload, rate_mbps)
        error_hz = max_error_hz * np.cos(2.4 * index)
        beacons[payload] = create_transmitter(waveform, start_s, snr_db, center_hz + error_hz, multipath)
    return beacons


def create_scene(transmitters, duration_s, *, sample_rate=20e6, tuning_hz=CHANNEL_6_HZ, **impairments):
    model = ReceiverModel(sample_rate, **impairments)
    return SceneSource(list(transmitters), model, center_hz=tuning_hz, duration_s=duration_s, seed=1000)


def receive_packets(scene, *, is_tuning_known=True):
    """Return the packets of the IQ processor's detections, and its counts."""
    processor = create_processor(scene, get_settings())
    segment = CaptureSegment(0.0, scene.center_hz if is_tuning_known else None)
    results = []
    for block in scene.read_blocks(processor.epoch_samples):
        results += processor.process_block(block._replace(segment=segment))
    results += processor.flush_results(is_final=True)
    return [detection.packet for result in results for detection in result.detections], processor.counts


def receive_payloads(scene):
    return [packet.payload for packet in receive_packets(scene)[0]]


@needs_data
def test_every_recorded_frame_of_a_supported_rate_decodes():
    frame_count = 0
    for name, contents in json.loads((DATA_DIRECTORY / "remote_id/expected-iq.json").read_text())["files"].items():
        frames = [contents | {"rate_mbps": 6}] if name.endswith("ofdm_6mbps") else contents.get("frames", [])
        expected = [item for item in frames if item["rate_mbps"] <= 24]
        if not expected:
            continue
        recording = Recording(DATA_DIRECTORY / ("remote_id" if name.startswith("iq/") else "rf") / f"{name}.sigmf-meta")
        samples = np.concatenate([block.samples.copy() for block in recording.read_blocks(1 << 18)])
        actual = sorted(receive_all_frames(samples, recording.sample_rate), key=lambda item: item.start_s)
        assert [(item.payload.hex(), item.phy) for item in actual] == [
            (item["frame"][:-8], f"OFDM {item['rate_mbps']} Mb/s") for item in expected
        ], name
        starts = [item.start_s * recording.sample_rate for item in actual]
        assert starts == pytest.approx([item["start_sample"] for item in expected], abs=8)
        frame_count += len(expected)
    assert frame_count == 260


@pytest.mark.parametrize(
    ("rate_mbps", "snr_db", "multipath"),
    [
        (6, 0.8, None),
        (6, 3, Multipath(np.array([0, 100e-9, 450e-9]), np.array([0.5, 1, 0.5j]))),
        (9, 5, None),
        (12, 4.5, None),
        (18, 8, None),
        (24, 10, None),
    ],
)
def test_nine_in_ten_weak_beacons_decode(rate_mbps, snr_db, multipath):
    beacons = create_beacons(EPOCH_S + 0.71e-3 * np.arange(30), snr_db, rate_mbps=rate_mbps, multipath=multipath)
    payloads = receive_payloads(create_scene(beacons.values(), 2 * EPOCH_S))
    assert set(payloads) <= beacons.keys()
    assert len(set(payloads)) >= 27


@pytest.mark.parametrize(
    ("sample_rate", "offset_hz", "sample_format"),
    [
        (10e6, 0, "cs16"),
        (16e6, 1e6, "cs8"),
        (20e6, -6e6, "cu8"),
        (20e6, 2.5e6, "cf32"),
        (25e6, 1.5e6, "cs8"),
        (30.72e6, 7e6, "cs16"),
        (56e6, -20e6, "cs8"),
    ],
)
def test_beacons_decode_off_centre_with_a_dc_spur_and_40_ppm(sample_rate, offset_hz, sample_format):
    channel_hz = 5745e6
    beacons = create_beacons(0.9e-3 * np.arange(1, 5), 12, center_hz=channel_hz, max_error_hz=40e-6 * channel_hz)
    impairments = {"sample_format": sample_format, "dc_offset": 3 + 2j}
    scene = create_scene(
        beacons.values(), 8e-3, sample_rate=sample_rate, tuning_hz=channel_hz - offset_hz, **impairments
    )
    packets, _ = receive_packets(scene)
    assert [packet.payload for packet in packets] == list(beacons)
    assert {(packet.signal.channel, packet.phy) for packet in packets} == {("Wi-Fi 149", "OFDM 6 Mb/s")}


@pytest.mark.parametrize("clock_ppm", [-40, 40])
def test_long_frame_decodes_with_a_clock_error(clock_ppm):
    payload = np.random.default_rng(0).bytes(1500)
    waveform = create_ofdm_frame_waveform(payload)
    # Over this frame, the error is 1.6 samples.
    waveform = replace(waveform, sample_rate=waveform.sample_rate * (1 + 1e-6 * clock_ppm))
    samples = create_scene([create_transmitter(waveform, 1e-4, 4)], 1).render_samples(0, 44_000, CHANNEL_6_HZ)
    assert [received.payload for received in receive_all_frames(samples, 20e6)] == [payload]


def test_packet_has_the_time_channel_and_snr_of_its_frame():
    beacons = create_beacons(2e-3 + 1e-3 * np.arange(10), 15, center_hz=2442e6)
    packets, _ = receive_packets(create_scene(beacons.values(), 0.02, sample_rate=40e6))
    assert [packet.offset_s for packet in packets] == pytest.approx(2.228e-3 + 1e-3 * np.arange(10), abs=0.3e-6)
    assert {packet.signal.center_hz for packet in packets} == {2442e6}
    assert np.mean([packet.signal.snr_db for packet in packets]) == pytest.approx(15, abs=1)


def test_unknown_tuning_is_taken_as_the_centre_of_a_channel():
    beacons = create_beacons([2e-3], 10)
    packets, _ = receive_packets(create_scene(beacons.values(), 5e-3), is_tuning_known=False)
    assert [(packet.payload, packet.signal.channel) for packet in packets] == [(*beacons, None)]


@pytest.mark.parametrize("shift_s", np.arange(4) * 60e-6)
def test_back_to_back_frames_across_epochs_each_decode_once(shift_s):
    # They span the boundaries between the epochs and between the searches, and the last ends with the samples.
    starts_s = EPOCH_S - 3e-3 + shift_s + 244e-6 * np.arange(20)
    beacons = create_beacons(starts_s, 10)
    assert receive_payloads(create_scene(beacons.values(), starts_s[-1] + 230e-6)) == list(beacons)


def test_beacon_decodes_beside_a_stronger_frame_on_another_channel():
    starts_s = 2e-3 * np.arange(1, 7)
    beacons = create_beacons(starts_s, 6)
    neighbour = create_transmitter(create_ht_frame_waveform(200), starts_s - 0.3e-3, 25, 2412e6)
    scene = create_scene([*beacons.values(), neighbour], 0.025, sample_rate=50e6, tuning_hz=2425e6, noise_dbfs=-36)
    assert receive_payloads(scene) == list(beacons)


def test_other_traffic_costs_no_frame_body():
    context = SceneContext(np.random.default_rng(1000), 0.1, CHANNEL_6_HZ, 20e6)
    packets, counts = receive_packets(create_scene(create_wifi_traffic(context, 15, access_point_count=0), 0.1))
    assert packets == []
    assert [key for key in counts if key.startswith("ofdm")] == []


def test_access_points_over_budget_do_not_displace_a_drone(monkeypatch):
    monkeypatch.setattr(receiver, "_TOKENS_PER_S", Budget(6000, 300, priority_bytes=40e3, ordinary_bytes=1e3))
    rng = np.random.default_rng(1000)
    access_points = [
        create_transmitter(
            create_ofdm_frame_waveform(draw_access_point_beacon(rng)), 1e-3 * (index + np.arange(1, 150, 5)), 15
        )
        for index in range(3)
    ]
    beacons = create_beacons(5e-3 * np.arange(1, 29), 8)
    packets, counts = receive_packets(create_scene([*beacons.values(), *access_points], 0.15))
    assert [packet.payload for packet in packets] == list(beacons)
    assert counts["ofdm_repeats_skipped"] > 50
    assert counts["ofdm_frames"] + counts["ofdm_repeats_skipped"] == 90 + len(beacons)


@pytest.mark.parametrize(
    ("budget", "key"),
    [(Budget(10, 1, 1e6, 1), "ofdm_preambles_over_budget"), (Budget(1e3, 1, 2510, 1), "ofdm_frames_over_budget")],
)
def test_frames_over_budget_are_counted(monkeypatch, budget, key):
    monkeypatch.setattr(receiver, "_TOKENS_PER_S", budget)
    beacons = create_beacons(1e-3 * np.arange(1, 13), 10)
    packets, counts = receive_packets(create_scene(beacons.values(), 0.02))
    assert (len(packets), counts[key]) == (5, 7)


@pytest.mark.parametrize(
    ("header", "is_relevant"),
    [
        ("80000000ffffffffffff", True),
        ("50000000020000000001", True),
        ("d0000000516f9a010000", True),
        ("d0000000506f9a01abcd", True),  # to a NAN cluster
        ("d0000000020000000001", False),
        ("40000000ffffffffffff", False),  # a probe request
        ("88410000516f9a010000", False),
        ("81000000ffffffffffff", False),
    ],
)
def test_only_beacons_probe_responses_and_nan_actions_are_relevant(header, is_relevant):
    frame = np.frombuffer(bytearray.fromhex(header), np.uint8)
    assert (is_management_frame(frame) and is_relevant_header(frame)) == is_relevant


def test_beacon_cache_expires_and_holds_no_address():
    beacon = remote_id_frames.create_beacon("Home", "02:11:22:33:44:55")
    drone_beacon = remote_id_frames.create_dji_beacon(STATE)
    beacon_cache = BeaconCache()
    beacon_cache.add_decoded_frames([beacon, drone_beacon], 0.0)
    beacon_cache.add_drone_frames([drone_beacon], 0.0)
    ordinary_frames = beacon_cache.get_ordinary_frames(1.0)
    assert ordinary_frames.has_frame(beacon[:16], len(beacon))
    assert not ordinary_frames.has_frame(beacon[:16], len(beacon) + 1)
    assert not ordinary_frames.has_frame(drone_beacon[:16], len(drone_beacon))
    assert beacon[10:16] not in pickle.dumps(beacon_cache)
    assert not beacon_cache.get_ordinary_frames(5.0).keys
