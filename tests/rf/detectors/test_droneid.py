"""Expected values come from the published description of the format, or from the publisher of the recording."""

import hashlib
import struct
from dataclasses import replace

import numpy as np
import pytest

import dronewatch
import evaluate_droneid
from dronewatch.node.replay_runner import ReplayRunner
from dronewatch.results import Detection, Packet
from dronewatch.rf.detectors.droneid import coding, frame
from dronewatch.rf.detectors.droneid.chirp_search import find_chirp
from dronewatch.rf.detectors.droneid.detector import detect_burst
from dronewatch.rf.snippet import IqSnippet
from dronewatch.sim.aircraft import create_flight_payload
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.ocusync import create_ocusync_waveform
from dronewatch.sim.ofdm import create_droneid_waveform, create_wifi_ofdm_waveform
from dronewatch.sim.receiver import Multipath, ReceiverModel
from dronewatch.sim.scene import SceneSource, Transmitter
from recordings import DATA_DIRECTORY, LoopedRecording
from support import filter_new_alerts, needs_data, replay_source, write_sigmf

CENTER_HZ = 5.8e9
# A Mavic Air 2 with the serial number TEST0000000001, at 50 degrees north and 10 degrees east.
FLIGHT_PACKET = struct.pack("<BBBHH16sii hh", 88, 0x10, 2, 1, 0x1FF7, b"TEST0000000001", 1745329, 8726646, 100, 250)
FLIGHT_PACKET = FLIGHT_PACKET.ljust(67, b"\0") + bytes([58]) + bytes(21)


def make_transmitter(packets, *, offset_hz=0.0, snr_db=15, start_s=0.005, interval_s=0.01, symbol_count=9, **options):
    """Return a transmitter that sends each of `packets` once. None is a burst with random data."""
    waveforms = [create_droneid_waveform(packet, symbol_count=symbol_count) for packet in packets]
    indices = np.arange(len(packets))
    centers_hz = np.full(len(packets), CENTER_HZ + offset_hz)
    return Transmitter("x", waveforms, start_s + interval_s * indices, centers_hz, indices, snr_db, **options)


def make_source(*transmitters, receiver=None, duration_s=0.05):
    return SceneSource(transmitters, receiver or ReceiverModel(20e6), center_hz=CENTER_HZ, duration_s=duration_s)


def filter_frames(messages):
    return [message for message in messages if message.type == "frame"]


def detect_single_burst(packet):
    """Run the job on one burst that starts 0.1 ms into a snippet at source time 2 s."""
    samples = make_source(make_transmitter([packet], start_s=1e-4)).render_samples(0, 28_000, CENTER_HZ)
    return detect_burst(IqSnippet(samples, 20e6, 0.0, frame.WIDTH_HZ), 0, CENTER_HZ, 2.0)


def test_zadoff_chu_sequences_match_published_values():
    np.testing.assert_allclose(frame.create_zadoff_chu(600)[:3], [1, 0.99995 + 0.01045j, 0.99951 + 0.03136j], atol=1e-5)
    np.testing.assert_allclose(
        frame.create_zadoff_chu(147)[:3], [1, 0.03397 - 0.99942j, -0.10176 + 0.99481j], atol=1e-5
    )


def test_crcs_match_published_values():
    assert coding.compute_crc24(b"123456789") == 0xCDE703
    assert coding.compute_crc16(b"123456789") == 0x7109
    assert coding.compute_crc16(FLIGHT_PACKET) == 0x1AEF


def test_scrambling_sequence_matches_published_value():
    assert np.packbits(coding.get_scrambling_sequence()[:64]).tobytes().hex() == "d2e1de794fef0b70"


def test_coded_bits_match_published_value():
    coded = np.packbits(coding.encode_packet(FLIGHT_PACKET)).tobytes()
    assert coded[:4].hex() == "d061dc79"
    assert hashlib.sha256(coded).hexdigest()[:16] == "1e32bc1425624c5a"


def test_zero_soft_bits_do_not_decode():
    assert coding.decode_block(np.zeros(coding.CODED_BIT_COUNT, np.float32)) is None


def test_job_returns_packet_for_correct_crc():
    (packet,) = detect_single_burst(FLIGHT_PACKET)
    assert isinstance(packet, Packet)
    assert packet.link_type == "dji_droneid"
    assert packet.payload.startswith(FLIGHT_PACKET)
    assert packet.span.start_s == pytest.approx(2.0001, abs=5e-6)
    assert packet.offset_s == pytest.approx(2.000743, abs=5e-6)


def test_job_returns_detection_for_reference_symbols_only():
    (detection,) = detect_single_burst(None)
    assert isinstance(detection, Detection)
    assert detection.label == "dji_droneid"
    assert detection.frame is None
    assert detection.transmitter_id is None


@needs_data
def test_four_real_bursts_decode_into_one_alert():
    messages = list(dronewatch.replay(DATA_DIRECTORY / "rf/drone/mavic_air_2.sigmf-meta", detail=True))
    frames = filter_frames(messages)
    blocks = [bytes.fromhex(message.block_hex) for message in frames]
    assert [block[-3:].hex() for block in blocks] == ["ed439d", "df5c5f", "53452e", "53e584"]  # the CRC-24
    assert [block[block[0] + 2 : block[0] : -1].hex() for block in blocks] == ["7cee", "9dd4", "b048", "62d7"]
    assert [message.identity.sequence for message in frames] == [None, 589, 591, 592]
    centers_mhz = [message.center_hz / 1e6 for message in frames]
    assert centers_mhz == pytest.approx([2459.507, 2459.507, 2445.03, 2445.03], abs=2e-3)
    assert [message.snr_db for message in frames] == pytest.approx([31.5, 30.3, 33.6, 32.6], abs=2.5)

    (alert,) = filter_new_alerts(messages)
    assert messages[-1].id == alert.id
    identity = messages[-1].identity
    assert len(identity.serial) == 14
    assert len(identity.user_id) == 19
    assert identity.model == "Mavic Air 2"
    assert identity.latitude == pytest.approx(51.44636, abs=1e-5)
    assert identity.longitude == pytest.approx(7.26722, abs=1e-5)
    assert identity.altitude_m == 141
    assert identity.height_m == 4.5
    assert identity.speed_up_m_s == 0.29
    assert identity.yaw_deg == -132.38
    assert identity.phone_time.timestamp() == 1650542026.258


@needs_data
def test_majority_of_real_bursts_decode_at_minus_2_db():
    assert sum(evaluate_droneid.run_sensitivity_trial(-2, seed).is_decoded for seed in range(12)) > 6


@needs_data
def test_majority_of_real_bursts_are_detected_at_minus_7_db():
    assert sum(evaluate_droneid.run_sensitivity_trial(-7, seed).is_detected for seed in range(12)) > 6


@pytest.mark.parametrize("sample_rate", [10e6, 15.36e6, 20e6, 33.333e6, 61.44e6])
def test_burst_at_3_db_is_detected_at_any_sample_rate(sample_rate):
    source = make_scene(
        [("droneid", 3)], center_hz=2444.7e6, sample_rate=sample_rate, duration_s=0.7, seed=int(sample_rate)
    )
    assert [alert.label for alert in filter_new_alerts(replay_source(source))] == ["dji_droneid"]


@pytest.mark.parametrize("sample_rate", [10e6, 15.36e6, 20e6, 33_333_333, 61.44e6])
@pytest.mark.parametrize("relative_offset", [-1, 0.03, 0.61, 1])
def test_bursts_decode_despite_frequency_offset_clock_error_and_multipath(sample_rate, relative_offset):
    clock_ppm = 30 * np.sign(relative_offset)
    offset_hz = relative_offset * (sample_rate - 9.4e6) / 2
    transmitter = make_transmitter(
        [create_flight_payload("A", sequence, 0) for sequence in range(3)],
        offset_hz=offset_hz,
        snr_db=4,
        symbol_count=8 if relative_offset > 0.5 else 9,
        multipath=Multipath(np.array([0, 0.4e-6, 2e-6]), np.array([0.7, 1j, -0.5])),
    )
    receiver = ReceiverModel(sample_rate, clock_ppm=clock_ppm, dc_offset=0.5, passband_droop=0.2)
    frames = filter_frames(replay_source(make_source(transmitter, receiver=receiver), with_details=True))
    assert [message.identity.sequence for message in frames] == [0, 1, 2]
    assert frames[0].center_hz == pytest.approx(CENTER_HZ * (1 - clock_ppm / 1e6) + offset_hz, abs=2e3)


def test_burst_that_collides_with_wifi_decodes():
    wifi_starts_s = np.arange(0, 0.3, 4e-3)
    wifi = Transmitter(
        "wifi", [create_wifi_ofdm_waveform(2e-3)], wifi_starts_s, np.full(75, 5.797e9), np.zeros(75, int), 12
    )
    droneid = make_transmitter([FLIGHT_PACKET], offset_hz=-3.5e6, snr_db=14, start_s=0.2809)
    source = SceneSource([wifi, droneid], ReceiverModel(20e6), center_hz=5.797e9, duration_s=0.3)
    assert [alert.identity.serial for alert in filter_new_alerts(replay_source(source))] == ["TEST0000000001"]


def make_video(*, symbol_count, interval_s, offset_hz, snr_db, duration_s):
    starts_s = np.arange(0.001, duration_s, interval_s)
    waveform = create_ocusync_waveform(601, symbol_count=symbol_count, root=29, has_preamble=False)
    centers_hz = np.full(len(starts_s), CENTER_HZ + offset_hz)
    return Transmitter("video", [waveform], starts_s, centers_hz, np.zeros(len(starts_s), int), snr_db)


def test_bursts_decode_between_video_bursts_of_the_same_size():
    video = make_video(symbol_count=9, interval_s=2e-3, offset_hz=0, snr_db=15, duration_s=0.3)
    payloads = [create_flight_payload("A", sequence, 0) for sequence in range(4)]
    droneid = make_transmitter(payloads, start_s=0.172, interval_s=0.034)
    frames = filter_frames(replay_source(make_source(video, droneid, duration_s=0.3), with_details=True))
    assert [message.identity.sequence for message in frames] == [0, 1, 2, 3]


@pytest.mark.parametrize(("video_offset_hz", "droneid_offset_hz"), [(2e6, 2e6), (1e6, -3.5e6)])
def test_burst_under_stronger_video_raises_alert_at_its_own_frequency(video_offset_hz, droneid_offset_hz):
    video = make_video(symbol_count=43, interval_s=4e-3, offset_hz=video_offset_hz, snr_db=15, duration_s=0.24)
    droneid = make_transmitter([FLIGHT_PACKET], offset_hz=droneid_offset_hz, snr_db=12, start_s=0.2022)
    alerts = filter_new_alerts(replay_source(make_source(video, droneid, duration_s=0.24)))
    (alert,) = [alert for alert in alerts if alert.label == "dji_droneid"]
    assert alert.rf.center_hz == pytest.approx(CENTER_HZ + droneid_offset_hz, abs=50e3)


def test_burst_that_partly_overlaps_wide_video_raises_alert():
    scene = make_scene([("ocusync-o3-video", 15)], center_hz=5790e6, sample_rate=20e6, duration_s=0.2, seed=1)
    (video,) = scene.transmitters
    video = replace(video, centers_hz=np.full(len(video.starts_s), 5789e6))
    start_s = video.starts_s[(video.starts_s > 0.15) & (video.durations_s > 2e-3)][0] + 0.7e-3
    droneid = make_transmitter([FLIGHT_PACKET], offset_hz=-3.5e6, snr_db=15, start_s=start_s)
    source = SceneSource([video, droneid], ReceiverModel(30e6), center_hz=5790e6, duration_s=0.2)
    assert sorted(alert.label for alert in filter_new_alerts(replay_source(source))) == ["dji_droneid", "dji_ocusync"]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("sample_rate", [10e6, 15.36e6, 56e6])
def test_chirp_search_finds_first_reference_symbol(sample_rate, is_mirrored):
    source = make_source(make_transmitter([None], start_s=1e-4, snr_db=6), receiver=ReceiverModel(sample_rate))
    samples = source.render_samples(0, round(1e-3 * sample_rate), CENTER_HZ)
    match = find_chirp(samples[:, ::-1].copy() if is_mirrored else samples, sample_rate)
    # Three symbols and a prefix precede its body: 3368 samples at 15.36 MS/s.
    assert match.start / sample_rate == pytest.approx(1e-4 + 219e-6, abs=10e-6)


def test_chirp_search_finds_nothing_in_wifi_or_in_zeros():
    scene = make_scene([("wifi", 20), ("bluetooth", 25)], center_hz=2437e6, sample_rate=20e6, duration_s=0.05, seed=1)
    samples = scene.render_samples(0, 10**6, 2437e6)
    assert find_chirp(samples, 20e6) is None
    assert find_chirp(np.zeros_like(samples), 20e6) is None


@needs_data
def test_ten_real_mini_2_bursts_decode():
    messages = dronewatch.replay(DATA_DIRECTORY / "links/droneid/mini2.sigmf-meta", center_freq=2420e6, detail=True)
    assert len(filter_frames(messages)) == 10


@needs_data
@pytest.mark.parametrize("stem", ["air2s_one_047", "air3s_115", "mini3_o2_10mhz"])
def test_real_ocusync_video_raises_no_droneid_alert(stem):
    source = LoopedRecording(DATA_DIRECTORY / f"links/ocusync/{stem}.sigmf-meta", center_hz=2445e6, duration_s=0.04)
    assert "dji_droneid" not in [alert.label for alert in filter_new_alerts(replay_source(source))]


def test_truncated_recording_with_inverted_spectrum_decodes(tmp_path):
    source = make_source(make_transmitter([FLIGHT_PACKET], offset_hz=3.21e6, start_s=1e-4))
    swapped_iq = source.render_samples(0, 14_900, CENTER_HZ)[:, ::-1]
    path = write_sigmf(tmp_path / "x", swapped_iq, 20e6, CENTER_HZ, datatype="ci8")
    (alert,) = filter_new_alerts(dronewatch.replay(path))
    assert alert.identity.serial == "TEST0000000001"
    assert alert.identity.latitude == pytest.approx(50, abs=1e-5)
    assert alert.identity.longitude == pytest.approx(10, abs=1e-5)


def test_each_serial_number_has_its_own_alert():
    moving = make_transmitter([create_flight_payload("MOVING", sequence, 100 + 20 * sequence) for sequence in range(4)])
    listed = make_transmitter([create_flight_payload("LISTED", sequence, 50) for sequence in range(4)], start_s=0.008)
    alerts = list(ReplayRunner(known_serials=[" listed"]).create_run(make_source(moving, listed), origin="simulated"))
    moving_alerts = [alert for alert in alerts if alert.identity.serial == "MOVING"]
    listed_alerts = [alert for alert in alerts if alert.identity.serial == "LISTED"]
    assert len({alert.id for alert in alerts}) == 2
    assert len(alerts) == len(moving_alerts) + len(listed_alerts)
    assert [alert.state for alert in moving_alerts] == ["new", "update", "update", "update", "end"]
    assert len({alert.identity.longitude for alert in moving_alerts}) == 4
    assert not any(alert.known for alert in moving_alerts)
    assert [alert.state for alert in listed_alerts] == ["new", "end"]
    assert all(alert.known for alert in listed_alerts)


def test_undecoded_bursts_renew_alert_but_not_position():
    early = make_transmitter([None, create_flight_payload("A", 1, 100)])
    late = make_transmitter([None] * 3, start_s=4, interval_s=4)
    alerts = replay_source(make_source(early, late, receiver=ReceiverModel(10e6), duration_s=12.1))
    assert len({alert.id for alert in alerts}) == 1
    assert alerts[0].identity is None
    assert alerts[1].identity.sequence == 1
    assert alerts[-1].identity.model_dump(exclude_none=True) == {
        "serial": "A",
        "model": "Mavic Air 2",
        "device_type": 58,
        "protocol": "dji_droneid",
        "manufacturer": "DJI",
    }


def test_encrypted_frame_raises_confirmed_alert_without_identity():
    encrypted_packet = bytes((0x87, 0x10)) + b"INFP" + bytes(range(130))
    (alert,) = filter_new_alerts(replay_source(make_source(make_transmitter([encrypted_packet] * 2))))
    assert alert.label == "dji_droneid"
    assert alert.level == "confirmed"
    assert alert.identity is None
    assert "encrypted" in alert.reason


def test_rate_limit_counts_excess_bursts_without_blocking_link_detection():
    link_scene = make_scene([("frsky-d16", 15)], center_hz=2437e6, sample_rate=20e6, duration_s=1.5, seed=1)
    flood = replace(
        make_transmitter([None] * 2),
        starts_s=np.arange(0, 1.5, 2e-3),
        centers_hz=np.full(750, 2432e6),
        waveform_indices=np.arange(750) % 2,
    )
    source = SceneSource([flood, *link_scene.transmitters], ReceiverModel(20e6), center_hz=2437e6, duration_s=1.5)
    run = ReplayRunner().create_run(source, origin="simulated")
    alerts = filter_new_alerts(run)
    assert sorted(alert.label for alert in alerts) == ["dji_droneid", "frsky"]
    assert run.counts["droneid_checks_over_budget"] > 500


def test_alert_count_is_limited_for_many_serial_numbers():
    transmitter = make_transmitter([create_flight_payload(f"S{index}", 0, 0) for index in range(80)], interval_s=0.012)
    source = make_source(transmitter, receiver=ReceiverModel(10e6), duration_s=1)
    assert len(filter_new_alerts(replay_source(source))) == 64
