"""Conversion of radiotap frames, HCI events and sniffers' frames to packets."""

import struct
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capture_writers import ACCESS_ADDRESS, add_radiotap, append_fcs, create_extended_event, create_legacy_event
from dronewatch.protocols import ble
from dronewatch.sources.packets.hci_events import HciConverter
from dronewatch.sources.packets.link_types import LINK_FORMATS, create_converter
from dronewatch.sources.packets.wifi_frames import WifiConverter

BEACON = b"\x80" + bytes(range(60))
ADDRESS = bytes.fromhex("0102030405c6")
DATA = bytes(range(1, 32))
PDU = b"\x42\x25" + ADDRESS + DATA  # ADV_NONCONN_IND from a random address
CRC = ble.compute_crc(PDU)


def convert(link_type, *frames):
    counts = Counter()
    converter = create_converter(link_type, counts)
    return [packet for frame in frames for packet in converter(frame, 1.0, None)], counts


def create_rf_frame(body, *, flags, rf_channel=12):
    return struct.pack("<Bb6xH", rf_channel, -55, flags) + body


def create_nordic_frame(body, *, flags):
    return bytes(8) + bytes([flags, 38, 55]) + bytes(6) + body


@pytest.mark.parametrize(
    "frame",
    [add_radiotap(BEACON), add_radiotap(BEACON, flags=0), add_radiotap(append_fcs(BEACON), flags=0)],
    ids=["flagged FCS", "no FCS", "unflagged FCS"],
)
def test_radiotap_gives_frame_without_fcs_and_its_signal(frame):
    (packet,), _ = convert(127, frame)
    assert packet.payload == BEACON
    assert (packet.signal.channel, packet.signal.rssi_dbm, packet.phy) == ("Wi-Fi 6", -60, "OFDM 6 Mb/s")


def test_radiotap_fields_are_aligned_after_chained_presence_words():
    # Two presence words, four bytes of padding, the TSFT, flags, one byte of padding, the channel and the signal.
    header = struct.pack("<BxHII4xQBxHHb", 0, 31, 0x8000002B, 0, 2**64 - 1, 0, 5745, 0, -81)
    (packet,), _ = convert(127, header + BEACON)
    assert (packet.signal.channel, packet.signal.rssi_dbm, packet.phy) == ("Wi-Fi 149", -81, "")


def test_radiotap_extended_channel_field_gives_frequency():
    header = struct.pack("<BxHIbB2xIHBB", 0, 20, 1 << 18 | 1 << 11 | 1 << 5, -40, 1, 0, 2412, 1, 0)
    (packet,), _ = convert(127, header + BEACON)
    assert packet.signal.center_hz == 2412e6


def test_tuning_applies_only_if_radiotap_has_no_channel():
    converter = WifiConverter(Counter())
    converter.center_hz = 2462e6
    (without_channel,) = converter.convert_radiotap_frame(struct.pack("<BxHI", 0, 8, 0) + BEACON, 0)
    (with_channel,) = converter.convert_radiotap_frame(add_radiotap(BEACON), 0)
    assert [packet.signal.center_hz for packet in (without_channel, with_channel)] == [2462e6, 2437e6]


@pytest.mark.parametrize("first_byte", [0x08, 0x40, 0x88, 0xD4], ids=["data", "probe request", "QoS data", "ACK"])
def test_other_wifi_frames_give_no_packet(first_byte):
    assert convert(127, add_radiotap(bytes([first_byte]) + bytes(40))) == ([], {"frames": 1})


def test_bare_wifi_frames_need_an_fcs_once_one_has_had_it():
    packets, counts = convert(105, BEACON, append_fcs(BEACON), append_fcs(BEACON)[:-1] + b"?")
    assert [packet.payload for packet in packets] == [BEACON, BEACON]
    assert counts["frames_with_bad_checksum"] == 1


@pytest.mark.parametrize(
    ("link_type", "frame", "count_key"),
    [
        (127, add_radiotap(BEACON)[:-1] + b"?", "frames_with_bad_checksum"),
        (127, add_radiotap(BEACON, flags=0x40), "frames_with_bad_checksum"),
        (127, add_radiotap(BEACON)[:12], "invalid_frames"),
        (127, struct.pack("<BxHI", 0, 8, 0x80000008) + BEACON, "invalid_frames"),
        (127, add_radiotap(BEACON + bytes(5000)), "invalid_frames"),
        (251, ACCESS_ADDRESS + PDU + bytes(3), "frames_with_bad_checksum"),
        (251, ACCESS_ADDRESS + PDU[:20], "invalid_frames"),
        (256, create_rf_frame(ACCESS_ADDRESS + PDU + bytes(3), flags=0x0003), "frames_with_bad_checksum"),
        (256, create_rf_frame(ACCESS_ADDRESS + PDU + CRC, flags=0x0403), "frames_with_bad_checksum"),
        (272, create_nordic_frame(ACCESS_ADDRESS + PDU + CRC, flags=0), "frames_with_bad_checksum"),
        (187, b"\x04" + create_legacy_event((3, ADDRESS, DATA, -50))[:-1], "invalid_frames"),
        (187, b"\x04" + create_extended_event(ADDRESS, DATA)[:-1], "invalid_frames"),
    ],
)
def test_faulty_frame_costs_one_counter(link_type, frame, count_key):
    assert convert(link_type, frame) == ([], {"frames": 1, count_key: 1})


@pytest.mark.parametrize(
    ("link_type", "frame", "channel", "rssi_dbm", "phy"),
    [
        (251, ACCESS_ADDRESS + PDU + CRC, None, None, ""),
        (251, ACCESS_ADDRESS + b"\x00" + PDU + CRC, None, None, ""),
        (256, create_rf_frame(ACCESS_ADDRESS + PDU + CRC, flags=0x0003), "BLE 38", -55, "1M"),
        (256, create_rf_frame(ACCESS_ADDRESS + PDU + bytes(3), flags=0x0C01, rf_channel=255), None, None, "1M"),
        (256, create_rf_frame(ACCESS_ADDRESS + b"\x01" + PDU + CRC, flags=0x8003), "BLE 38", -55, "Coded S=2"),
        (272, create_nordic_frame(ACCESS_ADDRESS + b"\x00" + PDU + CRC, flags=0x21), "BLE 38", -55, "Coded S=8"),
        (187, b"\x04" + create_legacy_event((3, ADDRESS, DATA, -50)), None, -50, "1M"),
        (187, b"\x04" + create_extended_event(ADDRESS, DATA, event_type=0x10), None, -70, "Coded"),
        (201, b"\0\0\0\1\x04" + create_legacy_event((3, ADDRESS, DATA, 127)), None, None, "1M"),
        (254, b"\0\0\0\3" + create_legacy_event((3, ADDRESS, DATA, -50)), None, -50, "1M"),
    ],
)
def test_every_bluetooth_link_type_gives_the_same_pdu(link_type, frame, channel, rssi_dbm, phy):
    (packet,), _ = convert(link_type, frame)
    assert packet.payload == PDU
    assert (packet.signal.channel, packet.signal.rssi_dbm, packet.phy) == (channel, rssi_dbm, phy)


def test_event_with_several_reports_omits_scan_responses():
    event = create_legacy_event((0, ADDRESS, b"a", -1), (4, ADDRESS, b"b", -2), (3, ADDRESS, b"c", -3))
    packets, _ = convert(187, b"\x04" + event)
    assert [(packet.payload[-1:], packet.signal.rssi_dbm) for packet in packets] == [(b"a", -1), (b"c", -3)]


def test_interleaved_fragments_are_joined_by_address_and_set():
    data = bytes(range(234))
    events = [
        create_extended_event(ADDRESS, data[:229], event_type=0x20),
        create_extended_event(ADDRESS, b"other set", set_id=1),
        create_extended_event(bytes(6), b"other address"),
        create_extended_event(ADDRESS, data[229:]),
    ]
    packets, _ = convert(187, *(b"\x04" + event for event in events))
    assert [packet.payload[10:] for packet in packets] == [b"other set", b"other address", data]
    assert packets[-1].payload[:10] == bytes([0x47, 242, 7, 1]) + ADDRESS


def test_fragments_without_continuation_are_discarded_and_counted():
    counts = Counter()
    converter = HciConverter(counts)
    for index in range(100):
        converter.convert_event(create_extended_event(index.to_bytes(6), b"stale", event_type=0x20), 0.0)
    (packet,) = converter.convert_event(create_extended_event((99).to_bytes(6), b"new"), 1.0)
    assert packet.payload[10:] == b"new"
    assert counts["incomplete_advertisements"] == 100 - 64 + 1


VALID_FRAMES = {
    105: BEACON,
    127: add_radiotap(BEACON, flags=0),
    187: b"\x04" + create_extended_event(ADDRESS, DATA),
    201: bytes(4) + b"\x04" + create_legacy_event((3, ADDRESS, DATA, -50)),
    251: ACCESS_ADDRESS + PDU + CRC,
    254: b"\0\0\0\3" + create_legacy_event((3, ADDRESS, DATA, -50)),
    256: create_rf_frame(ACCESS_ADDRESS + PDU + CRC, flags=0x0C03),
    272: create_nordic_frame(ACCESS_ADDRESS + PDU + CRC, flags=1),
}


@given(st.dictionaries(st.integers(0, 30), st.integers(0, 255), max_size=4))
def test_mutated_and_truncated_frames_raise_nothing(mutations):
    for link_type in LINK_FORMATS:
        frame = bytes(mutations.get(index, value) for index, value in enumerate(VALID_FRAMES[link_type]))
        packets, _ = convert(link_type, *(frame[:size] for size in range(len(frame) + 1)))
        assert all(packet.payload for packet in packets)
