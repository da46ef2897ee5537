"""Bluetooth LE: the bit streams, the demodulator, and the detector in the pipeline."""

import json
from functools import cache

import numpy as np
import pytest

from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.processors import ProcessorSettings, create_processor
from dronewatch.protocols import ble, ble_phy
from dronewatch.rf.detectors import registry
from dronewatch.rf.detectors.ble import detector
from dronewatch.rf.detectors.ble.demodulator import demodulate_packet
from dronewatch.rf.detectors.ble.header import has_remote_id
from dronewatch.rf.snippet import IqSnippet
from dronewatch.sim import remote_id_frames
from dronewatch.sim.ble import create_ble_waveform
from dronewatch.sim.ofdm import create_wifi_ofdm_waveform
from dronewatch.sim.receiver import ReceiverModel
from dronewatch.sim.scene import SceneSource, Transmitter
from dronewatch.sim.single_carrier import create_fsk_waveform
from dronewatch.sources.base import CaptureSegment, SampleBlock
from dronewatch.sources.recording import Recording
from recordings import DATA_DIRECTORY
from support import needs_data

PHYS = ("1M", "Coded S=8", "Coded S=2")
MESSAGES = remote_id_frames.encode_messages(remote_id_frames.AircraftState())
OTHER_PDU = b"\x42\x25" + bytes(range(6)) + b"\x1e\xff" + bytes(range(29))  # manufacturer data


@pytest.fixture(autouse=True)
def use_only_ble_detector(monkeypatch):
    monkeypatch.setattr(registry, "DETECTOR_MODULES", [detector.__name__])


@cache
def get_settings():
    return ProcessorSettings(ModelRegistry())


def make_pdu(phy="1M", counter=0, message_count=9):
    if phy == "1M":
        return remote_id_frames.create_legacy_pdu(MESSAGES[0], counter=counter)
    pack = remote_id_frames.encode_pack((MESSAGES * 3)[:message_count])
    return remote_id_frames.create_aux_adv_ind(pack, counter=counter)


def make_transmitter(waveform, starts_s, center_hz, snr_db):
    starts_s = np.atleast_1d(starts_s)
    centers_hz = np.full(len(starts_s), center_hz)
    return Transmitter("test", [waveform], starts_s, centers_hz, np.zeros(len(starts_s), int), snr_db)


def make_advertiser(pdu, starts_s, channel_index=38, phy="1M", snr_db=20, **options):
    waveform = create_ble_waveform(pdu, channel_index, phy, **options)
    return make_transmitter(waveform, starts_s, ble.CHANNEL_CENTERS_HZ[channel_index], snr_db)


def make_scene(transmitters, duration_s, center_hz=2426e6, sample_rate=4e6, **options):
    return SceneSource(transmitters, ReceiverModel(sample_rate, **options), center_hz=center_hz, duration_s=duration_s)


def receive_packets(source, blocks=None):
    """Return the packets that the pipeline reports, and its counts."""
    processor = create_processor(source, get_settings())
    results = []
    for block in blocks or source.read_blocks(processor.epoch_samples):
        results += processor.process_block(block._replace(samples=block.samples.copy()))
    results += processor.flush_results(is_final=True)
    return [detection.packet for result in results for detection in result.detections], processor.counts


def receive_pdus(source):
    return [packet.payload for packet in receive_packets(source)[0]]


def load_expected_iq(name):
    return json.loads((DATA_DIRECTORY / "remote_id/expected-iq.json").read_text())["files"][f"iq/{name}"]


@pytest.mark.parametrize(("channel_index", "expected"), [(37, "8dd257a1"), (38, "d6c54420"), (10, "9ac1d6c5")])
def test_whitening_starts_as_in_the_standard(channel_index, expected):
    assert np.packbits(ble_phy.get_whitening_bits(channel_index)[:32], bitorder="little").tobytes().hex() == expected


def test_first_coded_block_is_as_in_the_standard():
    coded_bits = ble_phy.encode_sync_word("Coded S=8")[80::4]
    expected = "00110101110100100111101001011011100100001011111110001010100011111011110000"
    assert "".join(map(str, coded_bits)) == expected


@needs_data
def test_every_recorded_advertisement_is_demodulated():
    recording = Recording(DATA_DIRECTORY / "remote_id/iq/ble_1m_channel37.sigmf-meta")
    samples = np.concatenate([block.samples.copy() for block in recording.read_blocks(1 << 18)])
    expected_packets = load_expected_iq("ble_1m_channel37")["packets"]
    assert len(expected_packets) == 3
    for expected in expected_packets:
        snippet = IqSnippet(samples[expected["access_address_sample"] - 400 :], recording.sample_rate, 0.0, 1e6)
        assert demodulate_packet(snippet, 200e-6, [37], is_remote_id_only=False).pdu.hex() == expected["pdu"]


@needs_data
def test_recorded_advertisements_without_remote_id_are_only_counted():
    packets, counts = receive_packets(Recording(DATA_DIRECTORY / "remote_id/iq/ble_1m_channel37.sigmf-meta"))
    assert packets == []
    assert counts["ble_other_advertisements"] == 3


@needs_data
@pytest.mark.parametrize(("suffix", "phy"), list(zip(("1m", "coded_s8", "coded_s2"), PHYS, strict=True)))
def test_independently_generated_packet_is_reported(suffix, phy):
    name = f"generated_rid_ble_{suffix}"
    (packet,), _ = receive_packets(Recording(DATA_DIRECTORY / f"remote_id/iq/{name}.sigmf-meta"))
    expected = load_expected_iq(name)
    assert (packet.payload.hex(), packet.phy) == (expected["pdu"], phy)
    assert packet.span.start_s == pytest.approx(expected["start_sample"] / 4e6, abs=1e-6)


@pytest.mark.parametrize(
    ("sample_rate", "sample_format", "center_hz"),
    [(2e6, "cu8", 2426e6), (2.4e6, "cu8", 2426.3e6), (7.68e6, "cf32", 2423e6), (61.44e6, "cs16", 2450e6)],
)
def test_packets_are_received_at_any_rate_and_format(sample_rate, sample_format, center_hz):
    pdus = [make_pdu(phy, message_count=1) for phy in PHYS]
    starts_s = (1e-3, 2e-3, 7e-3)
    transmitters = [make_advertiser(pdu, t, 38, phy, 15) for pdu, t, phy in zip(pdus, starts_s, PHYS, strict=True)]
    scene = make_scene(transmitters, 0.02, center_hz, sample_rate, sample_format=sample_format, dc_offset=0.7)
    packets, _ = receive_packets(scene)
    assert [(packet.payload, packet.phy) for packet in packets] == list(zip(pdus, PHYS, strict=True))
    for packet, transmitter in zip(packets, transmitters, strict=True):
        assert packet.signal.channel == "BLE 38"
        assert packet.signal.snr_db == pytest.approx(15, abs=2)
        assert packet.offset_s == pytest.approx(transmitter.starts_s[0] + transmitter.durations_s[0], abs=2e-6)


@pytest.mark.parametrize("center_hz", [2421e6, 2461e6])
def test_every_channel_in_the_window_is_received(center_hz):
    indices = [index for index, hz in enumerate(ble.CHANNEL_CENTERS_HZ) if abs(hz - center_hz) < 20e6]
    transmitters = [make_advertiser(make_pdu(), 1e-3 + 0.3e-3 * turn, index) for turn, index in enumerate(indices)]
    packets, _ = receive_packets(make_scene(transmitters, 0.02, center_hz, 40e6))
    assert len(indices) == 20
    assert [packet.signal.channel for packet in packets] == [f"BLE {index}" for index in indices]


@pytest.mark.parametrize("phy", PHYS)
@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("modulation_index", [0.45, 0.55])
def test_transmitter_at_the_limits_of_the_standard_is_received(phy, sign, modulation_index):
    options = {"carrier_error_hz": sign * 150e3, "carrier_drift_hz": -sign * 50e3, "clock_ppm": sign * 50}
    transmitter = make_advertiser(make_pdu(phy), 5e-3, 38, phy, 15, modulation_index=modulation_index, **options)
    assert receive_pdus(make_scene([transmitter], 0.026, clock_ppm=-sign * 20)) == [make_pdu(phy)]


@pytest.mark.parametrize(("phy", "snr_db", "interval_s"), [("1M", 10, 1.01e-3), ("Coded S=8", 3, 19.01e-3)])
def test_nine_in_ten_frames_decode_at_the_specified_snr(phy, snr_db, interval_s):
    starts_s = 3e-3 + interval_s * np.arange(20)
    transmitter = make_advertiser(make_pdu(phy), starts_s, 38, phy, snr_db, carrier_error_hz=50e3)
    assert len(receive_pdus(make_scene([transmitter], starts_s[-1] + interval_s, 2431e6, 20e6))) >= 18


@pytest.mark.parametrize("phy", ["1M", "Coded S=8"])
def test_packet_at_an_epoch_boundary_is_reported_once(phy):
    epoch_s = create_processor(make_scene([], 0), get_settings()).epoch_samples / 4e6
    starts_s = epoch_s * np.arange(1, 21) - np.linspace(-0.1e-3, 0.85e-3, 20)
    packets, counts = receive_packets(make_scene([make_advertiser(make_pdu(phy), starts_s, 38, phy)], 21 * epoch_s))
    assert [packet.span.start_s for packet in packets] == pytest.approx(starts_s, abs=1e-6)
    assert counts["ble_truncated_packets"] == counts["ble_crc_errors"] == 0


@pytest.mark.parametrize("wifi_start_s", [4.0e-3, 4.9e-3, 5.1e-3])
def test_coded_packet_beside_stronger_wifi_is_received(wifi_start_s):
    wifi = make_transmitter(create_wifi_ofdm_waveform(2e-3), wifi_start_s + 3e-3 * np.arange(6), 2437e6, 16)
    advertiser = make_advertiser(make_pdu("Coded S=8"), 5e-3, 11, "Coded S=8", 12)
    assert receive_pdus(make_scene([wifi, advertiser], 0.026, 2434e6, 20e6)) == [make_pdu("Coded S=8")]


def test_packet_cut_by_a_retune_is_counted():
    scene = make_scene([make_advertiser(make_pdu("Coded S=8"), 15e-3, 38, "Coded S=8")], 0.04)
    first = SampleBlock(scene.render_samples(0, 80_000, 2426e6), CaptureSegment(0.0, 2426e6))
    second = SampleBlock(scene.render_samples(0, 160_000, 2426e6)[40_000:], CaptureSegment(0.02, 2426e6))
    packets, counts = receive_packets(scene, [first, second])
    assert [packet.span.start_s for packet in packets] == pytest.approx([0.025], abs=1e-6)
    assert counts["ble_truncated_packets"] == 1


@pytest.mark.parametrize(("labelled_hz", "expected_channels"), [(None, ["BLE 38"]), (5800e6, []), (2402e6, [])])
def test_tuning_selects_the_channel_or_else_whitening_does(labelled_hz, expected_channels):
    scene = make_scene([make_advertiser(make_pdu(), 5e-3)], 0.02)
    block = SampleBlock(scene.render_samples(0, 80_000, 2426e6), CaptureSegment(0.0, labelled_hz))
    assert [packet.signal.channel for packet in receive_packets(scene, [block])[0]] == expected_channels


def test_other_traffic_is_only_counted():
    damaged = make_advertiser(make_pdu(), 7e-3)
    collision = make_transmitter(create_fsk_waveform(1e6, 160e3, 60e-6), 7.25e-3, 2426e6, 25)
    connection = make_advertiser(make_pdu(), 4e-3, access_address=0x50654A3B)
    packets, counts = receive_packets(
        make_scene([make_advertiser(OTHER_PDU, 1e-3), connection, damaged, collision], 0.02)
    )
    assert packets == []
    assert (counts["ble_other_advertisements"], counts["ble_crc_errors"]) == (1, 1)
    assert counts["ble_bursts_without_address"] >= 1


@pytest.mark.parametrize(
    ("pdu", "expected", "expected_size"),
    [
        (make_pdu(), True, 13),
        (make_pdu("Coded S=8"), True, 17),
        (b"\x07\x30\x00\x02\x01\x06" + make_pdu()[8:] + bytes(13), True, 11),  # after the flags structure
        (b"\x43" + make_pdu()[1:], False, 2),  # a scan request
        (b"\x42\x24" + make_pdu()[2:], False, 2),
        (remote_id_frames.create_adv_ext_ind(10), False, 2),
        (OTHER_PDU, False, 13),
        (b"\x07\xff\x00\xfd\xff" + bytes(252), False, 8),
    ],
)
def test_header_is_read_no_further_than_needed(pdu, expected, expected_size):
    sizes = []
    assert has_remote_id(lambda size: sizes.append(size) or pdu[:size]) == expected
    assert max(sizes) == expected_size


def test_flood_on_the_same_channel_does_not_displace_remote_id():
    starts_s = 1e-3 + 0.53e-3 * np.arange(600)
    is_remote_id = np.arange(600) % 60 == 59
    flood = make_advertiser(OTHER_PDU, starts_s[~is_remote_id], snr_db=25)
    scene = make_scene([flood, make_advertiser(make_pdu(), starts_s[is_remote_id], snr_db=15)], 0.33, sample_rate=8e6)
    packets, counts = receive_packets(scene)
    assert len(packets) == 10
    assert counts["ble_checks_over_budget"] == 0


def test_flood_beyond_the_budget_does_not_displace_another_channel(monkeypatch):
    monkeypatch.setattr(detector, "_MIN_TOKENS_PER_S", 0)
    monkeypatch.setattr(detector, "_TOKENS_PER_CHANNEL_S", 50)
    flood = make_advertiser(OTHER_PDU, 1e-3 + 1e-3 * np.arange(200), 10)
    scene = make_scene([flood, make_advertiser(make_pdu(), 0.02 + 0.04 * np.arange(5))], 0.21, sample_rate=8e6)
    packets, counts = receive_packets(scene)
    assert len(packets) == 5
    assert counts["ble_checks_over_budget"] > 100
