"""The 802.11b receiver, in a processor that has only the Wi-Fi detector."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest

from dronewatch.decoders.registry import decode_packet
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.rf.detectors import registry
from dronewatch.rf.processor import IqProcessor
from dronewatch.sim.receiver import Multipath, ReceiverModel
from dronewatch.sim.remote_id_frames import AircraftState, create_beacon, create_dji_beacon, create_element
from dronewatch.sim.scene import SceneSource, Transmitter
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.wifi_dsss import create_dsss_frame_waveform, create_dsss_traffic
from dronewatch.sources.recording import Recording
from recordings import DATA_DIRECTORY
from support import needs_data

CHANNEL_6_HZ = 2437e6
EPOCH_S = 0.0262144  # at 20 MS/s
AIRCRAFT = AircraftState(serial="1581F6N8A00000000001", latitude=51.5, longitude=-0.1)
BEACON = create_dji_beacon(AIRCRAFT)
# It lasts 5.2 ms at 1 Mb/s, in which a clock error of 40 ppm is more than two chips.
LONG_BEACON = create_beacon("Home", "02:00:00:00:00:01", elements=3 * create_element(221, bytes(range(190))))
RECEIVER = ReceiverModel(20e6)
# No path has more than a third of the power.
FOUR_PATHS = Multipath(np.array([0, 110e-9, 250e-9, 340e-9]), np.array([1, 0.9j, -1, -0.8j]))


@cache
def get_models():
    return ModelRegistry().rf_models


def receive_packets(source):
    """Return the packets that reach the decoders, and the health counts."""
    with (
        patch.object(registry, "DETECTOR_MODULES", ["dronewatch.rf.detectors.wifi.detector"]),
        patch("dronewatch.rf.processor.decode_packet", side_effect=decode_packet) as decode,
        ThreadPoolExecutor(1) as executor,
    ):
        processor = IqProcessor(source, get_models(), executor)
        for block in source.read_blocks(processor.epoch_samples):
            list(processor.process_block(block._replace(samples=block.samples.copy()), is_overloaded=True))
        list(processor.flush_results(is_final=True))
    return [call.args[0] for call in decode.call_args_list], processor.counts


def make_transmitter(frame, starts_s, snr_db, *, center_hz=CHANNEL_6_HZ, multipath=None, **options):
    """Return a transmitter of `frame`. `options` are those of its waveform."""
    waveform = create_dsss_frame_waveform(frame, **options)
    count = len(starts_s)
    arrays = (np.array(starts_s), np.full(count, center_hz), np.zeros(count, int))
    return Transmitter("dsss", [waveform], *arrays, snr_db, multipath or Multipath())


def receive_scene(transmitters, duration_s, receiver=RECEIVER, tuning_hz=CHANNEL_6_HZ):
    return receive_packets(SceneSource(transmitters, receiver, center_hz=tuning_hz, duration_s=duration_s, seed=1000))


def list_payloads(packets):
    return [packet.payload for packet in packets]


@needs_data
@pytest.mark.parametrize("rate_mbps", [1, 2])
def test_independently_generated_frame_decodes(rate_mbps):
    name = f"iq/generated_rid_dsss_{rate_mbps}mbps"
    expected = json.loads((DATA_DIRECTORY / "remote_id/expected-iq.json").read_text())["files"][name]
    (packet,), _ = receive_packets(Recording(DATA_DIRECTORY / f"remote_id/{name}.sigmf-meta"))
    assert packet.payload == bytes.fromhex(expected["frame"])[:147]
    assert packet.phy == f"DSSS {rate_mbps} Mb/s"
    assert packet.span.start_s == pytest.approx(expected["start_sample"] / 20e6, abs=1e-6)


@needs_data
def test_real_access_point_beacon_decodes():
    (packet,), _ = receive_packets(Recording(DATA_DIRECTORY / "links/ocusync/mini3_o2_10mhz.sigmf-meta"))
    assert packet.payload.startswith(bytes.fromhex("80000000ffffffffffff"))
    assert (packet.phy, packet.signal.channel) == ("DSSS 1 Mb/s", "Wi-Fi 6")


@pytest.mark.parametrize(
    ("rate_mbps", "is_short_preamble", "duration_s"),
    [(1, False, 1400e-6), (1, True, 1304e-6), (2, False, 796e-6), (2, True, 700e-6)],
)
def test_packet_has_the_time_and_snr_of_its_frame(rate_mbps, is_short_preamble, duration_s):
    transmitter = make_transmitter(BEACON, [2e-3], 5, rate_mbps=rate_mbps, is_short_preamble=is_short_preamble)
    (packet,), _ = receive_scene([transmitter], 6e-3)
    assert packet.payload == BEACON
    assert packet.offset_s == pytest.approx(2e-3 + duration_s, abs=1e-6)
    assert packet.signal.snr_db == pytest.approx(5, abs=1)


@pytest.mark.parametrize(
    ("receiver", "offset_hz", "snr_db"),
    [
        (ReceiverModel(10e6), 0, 3),
        (ReceiverModel(10e6, "cf32", noise_dbfs=-120), -4e6, 12),
        (ReceiverModel(12.5e6, "cs16"), 2e6, 5),
        (ReceiverModel(20e6, "cu8", dc_offset=8, passband_droop=0.3), 6e6, 3),
        (ReceiverModel(20e6), -10e6, 10),
        (ReceiverModel(61.44e6, "cs16"), -22e6, 2),
        (ReceiverModel(40e6, "cs16", noise_dbfs=-50, image_gain=0.04), 12.5e6, 35),
    ],
)
@pytest.mark.parametrize(("rate_mbps", "error_ppm"), [(1, 40), (2, -40)])
def test_long_frame_decodes_once_on_any_receiver(receiver, offset_hz, snr_db, rate_mbps, error_ppm):
    center_hz = CHANNEL_6_HZ * (1 + 1e-6 * error_ppm)
    transmitter = make_transmitter(
        LONG_BEACON, [2e-3], snr_db, center_hz=center_hz, rate_mbps=rate_mbps, clock_ppm=error_ppm
    )
    packets, counts = receive_scene([transmitter], 10e-3, receiver, CHANNEL_6_HZ - offset_hz)
    assert [(packet.payload, packet.signal.center_hz) for packet in packets] == [(LONG_BEACON, CHANNEL_6_HZ)]
    assert counts["dsss_frames"] == 1


@pytest.mark.parametrize(
    ("snr_db", "options"),
    [
        (-3.5, {"roll_off": 1}),
        (-3.5, {"multipath": FOUR_PATHS}),
        (-5, {}),  # where uncorrected coherent detection gives 75%
        (-1, {"rate_mbps": 2}),
    ],
)
def test_nine_in_ten_weak_frames_decode(snr_db, options):
    starts_s = 1e-3 + 2.5003e-3 * np.arange(40)
    transmitter = make_transmitter(BEACON, starts_s, snr_db, center_hz=CHANNEL_6_HZ + 50e3, **options)
    packets, _ = receive_scene([transmitter], 0.102)
    assert set(list_payloads(packets)) == {BEACON}
    assert 36 <= len(packets) <= 40


def test_strong_frames_decode_with_a_delay_spread_of_three_chips():
    rng = np.random.default_rng(1000)
    delays_s = 50e-9 * np.arange(32)
    gains = (rng.normal(size=(40, 32)) + 1j * rng.normal(size=(40, 32))) * np.exp(-delays_s / 600e-9)
    transmitters = [
        make_transmitter(BEACON, [1e-3 + 2.5e-3 * index], 20, multipath=Multipath(delays_s, frame_gains))
        for index, frame_gains in enumerate(gains)
    ]
    packets, _ = receive_scene(transmitters, 0.102)
    assert 36 <= list_payloads(packets).count(BEACON) <= 40


def test_frames_decode_across_epochs():
    starts_s = EPOCH_S * np.arange(1, 6) - np.array([20e-6, 170e-6, 300e-6, 900e-6, 1399e-6])
    packets, _ = receive_scene([make_transmitter(BEACON, starts_s, 0)], 5.1 * EPOCH_S)
    assert [packet.span.start_s for packet in packets] == pytest.approx(starts_s, abs=1e-6)


def test_recording_that_is_trimmed_to_one_frame_decodes():
    packets, _ = receive_scene([make_transmitter(BEACON, [0.0], 10)], 1401e-6)
    assert list_payloads(packets) == [BEACON]


@pytest.mark.parametrize("snr_db", [0, 15])
def test_frames_decode_when_the_noise_floor_includes_them(snr_db):
    packets, _ = receive_scene([make_transmitter(BEACON, 1480e-6 * np.arange(17), snr_db)], EPOCH_S)
    assert list_payloads(packets) == 17 * [BEACON]


def test_frame_that_the_samples_cut_short_is_counted():
    packets, counts = receive_scene([make_transmitter(BEACON, [2e-3], 10)], 3e-3)
    assert packets == []
    assert counts["dsss_frames_truncated"] == 1


def test_stronger_frame_decodes_during_another_and_the_loss_is_counted():
    transmitters = [make_transmitter(LONG_BEACON, [1e-3], 0), make_transmitter(BEACON, [3.0004e-3], 22)]
    packets, counts = receive_scene(transmitters, 12e-3)
    assert list_payloads(packets) == [BEACON]
    assert counts["dsss_bad_checksums"] == 1


def test_simultaneous_frames_on_two_channels_decode():
    transmitters = [make_transmitter(LONG_BEACON, [1e-3], 20, center_hz=2412e6), make_transmitter(BEACON, [2e-3], 0)]
    packets, _ = receive_scene(transmitters, 12e-3, ReceiverModel(50e6), 2425e6)
    assert list_payloads(packets) == [LONG_BEACON, BEACON]


@pytest.mark.parametrize(
    ("frame", "rate_mbps"),
    [(b"\x08" + BEACON[1:], 1), (b"\xd4" + bytes(9), 1), (BEACON + bytes(1000), 2), (BEACON, 5.5), (LONG_BEACON, 11)],
    ids=["data", "acknowledgement", "oversized", "5.5 Mb/s", "11 Mb/s"],
)
def test_irrelevant_frame_is_not_demodulated(frame, rate_mbps):
    _, counts = receive_scene([make_transmitter(frame, [1.8e-3], 10, rate_mbps=rate_mbps)], 10e-3)
    assert {key for key in +counts if key.startswith("dsss")} == {"dsss_peaks_irrelevant"}


def test_repeated_beacons_of_access_points_do_not_displace_remote_id():
    duration_s = 0.4
    context = SceneContext(np.random.default_rng(1000), duration_s, CHANNEL_6_HZ, 20e6)
    traffic = create_dsss_traffic(context, 15, access_point_count=12, airtime=0.4)
    starts_s = np.concatenate([transmitter.starts_s for transmitter in traffic])
    stops_s = starts_s + np.concatenate([transmitter.durations_s for transmitter in traffic])
    # Each Remote ID frame follows another frame after the least idle time of the standard.
    clear_starts_s = [
        stop_s + 50e-6
        for stop_s in np.sort(stops_s)
        if 0 < stop_s < duration_s - 2e-3 and not np.any((starts_s > stop_s) & (starts_s < stop_s + 1.5e-3))
    ]
    packets, counts = receive_scene([*traffic, make_transmitter(BEACON, clear_starts_s, 0)], duration_s)
    assert list_payloads(packets).count(BEACON) == len(clear_starts_s) > 30
    assert counts["dsss_repeats_skipped"] > 10
