"""Frames come from the simulator's encoders, or are built here from the published layouts."""

import math
import struct
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dronewatch.decoders.registry import decode_packet
from dronewatch.protocols import ble
from dronewatch.results import BurstSpan, Packet
from dronewatch.sim import remote_id_frames as frames
from dronewatch.sim.aircraft import create_flight_payload
from dronewatch.sim.remote_id_frames import AircraftState, encode_pack
from fuzz_decoders import (
    DECODERS,
    check_packet,
    create_dji_element,
    create_french_element,
    list_generated_packets,
    run_fuzzer,
)

ADDRESS = "c0:11:22:33:44:55"
STATE = AircraftState()
BASIC_ID, LOCATION, SYSTEM = frames.encode_messages(STATE)
PACK = encode_pack([BASIC_ID, LOCATION, SYSTEM])
REAL_LOCATION = bytes.fromhex("1222b50000ade91014828502cf00007408d3072c04a7350a00")
FRENCH_ITEMS = {
    1: b"\1",
    2: b"ABCXYZ000000000000000012345678",
    4: struct.pack(">i", 4885837),
    5: struct.pack(">i", -229448),
    6: struct.pack(">h", -12),
    7: struct.pack(">h", 300),
    8: struct.pack(">i", 4885000),
    9: struct.pack(">i", -229000),
    10: bytes([130]),
    11: struct.pack(">H", 270),
}
DJI_RECORD = create_flight_payload("0ASUE1N00100AB", 7, 100j)[1:]


def make_wifi_packet(frame):
    return Packet("ieee80211", frame, 1.5, None)


def make_beacon_packet(elements, **options):
    return make_wifi_packet(frames.create_beacon("", ADDRESS, elements=elements, **options))


def make_packet(content, transport="wifi_beacon"):
    if transport == "wifi_beacon":
        return make_beacon_packet(frames.create_remote_id_element(content))
    if transport == "wifi_nan":
        return make_wifi_packet(frames.create_nan_frame(content, address=ADDRESS))
    create_pdu = frames.create_legacy_pdu if transport == "ble_legacy" else frames.create_aux_adv_ind
    return Packet("ble", create_pdu(content, address=ADDRESS), 1.5, None)


def decode(packet):
    counts = Counter()
    detection = decode_packet(packet, DECODERS, counts)
    assert not counts
    return detection


def get_fields(packet):
    """Return the fields that the frame carries, other than the protocol."""
    return decode(packet).frame.identity.model_dump(exclude_unset=True, exclude={"protocol"})


def patch_bytes(data, offset, replacement):
    return data[:offset] + bytes(replacement) + data[offset + len(replacement) :]


def make_basic_id(id_type, value):
    return bytes((2, id_type << 4)) + value.ljust(23, b"\0")


@pytest.mark.parametrize("transport", ["ble_legacy", "ble_extended", "wifi_beacon", "wifi_nan"])
def test_every_transport_yields_same_aircraft(transport):
    signal = ble.create_signal(38, snr_db=12)
    span = BurstSpan(1.499, 1e-3, 2426e6, 1e6)
    content = BASIC_ID if transport == "ble_legacy" else encode_pack([BASIC_ID])
    packet = replace(make_packet(content, transport), signal=signal, span=span)
    detection = decode(packet)
    assert (detection.label, detection.kind, detection.max_level) == ("remote_id", "aircraft", "confirmed")
    assert (detection.offset_s, detection.signal, detection.spans, detection.packet) == (1.5, signal, (span,), packet)
    assert detection.transmitter_id == f"serial {STATE.serial}"
    frame = detection.frame
    assert (frame.kind, frame.protocol, frame.transport, frame.address) == ("serial", "astm_f3411", transport, ADDRESS)
    expected = {"serial": STATE.serial, "manufacturer": "DJI", "model": "Air 3"}
    assert get_fields(packet) == expected | {"aircraft_type": "helicopter or multirotor"}


def test_real_location_has_only_its_own_fields():
    packet = make_packet(REAL_LOCATION, "ble_legacy")
    assert decode(packet).transmitter_id == f"address {ADDRESS}"
    assert decode(packet).frame.kind == "flight"
    assert get_fields(packet) == {
        "status": "airborne", "airborne": True, "latitude": 33.6652717, "longitude": -82.1918334, "altitude_m": 82,
        "pressure_altitude_m": None, "height_m": 1.5, "height_reference": "takeoff", "direction_deg": None,
        "speed_m_s": 0, "speed_north_m_s": 0, "speed_east_m_s": 0, "speed_up_m_s": 0, "position_accuracy_m": 1,
        "position_time_s": 1373.5,
    }  # fmt: skip


@given(
    latitude=st.floats(0.001, 90) | st.floats(-90, -0.001),
    longitude=st.floats(-180, 180),
    altitude_m=st.none() | st.floats(-999, 31_000),
    speed_m_s=st.floats(0, 254),
    direction_deg=st.integers(0, 359),
    speed_up_m_s=st.floats(-62, 62),
)
def test_encoded_state_decodes_within_resolution(**values):
    state = AircraftState(**values)
    identity = decode(make_wifi_packet(frames.create_dji_beacon(state))).frame.identity
    resolutions = {"altitude_m": 0.5, "speed_m_s": 0.75, "speed_up_m_s": 0.5}
    for name in (*values, "height_m", "operator_latitude", "operator_longitude", "operator_altitude_m"):
        assert getattr(identity, name) == pytest.approx(getattr(state, name), abs=resolutions.get(name, 1e-7) / 1.99)
    assert identity.speed_north_m_s == pytest.approx(
        state.speed_m_s * math.cos(math.radians(state.direction_deg)), abs=0.4
    )
    assert identity.speed_east_m_s == pytest.approx(
        state.speed_m_s * math.sin(math.radians(state.direction_deg)), abs=0.4
    )
    assert identity.phone_time.timestamp() == state.unix_time_s
    assert identity.network_name == f"RID-{state.serial}"


@pytest.mark.parametrize(
    ("message", "offset", "replacement", "expected"),
    [
        (LOCATION, 1, [0x21, 90, 255], {"speed_m_s": None, "speed_east_m_s": None, "direction_deg": 90}),
        (LOCATION, 1, [0x20, 90, 255], {"speed_m_s": 63.75}),
        (LOCATION, 1, [0x22, 180], {"direction_deg": 0}),
        (LOCATION, 1, [0x22, 181], {"direction_deg": None, "speed_north_m_s": None, "speed_m_s": 12}),
        (LOCATION, 1, [0x24], {"height_reference": "ground"}),
        (LOCATION, 4, [126], {"speed_up_m_s": None}),
        (LOCATION, 5, bytes(8), {"latitude": None, "longitude": None}),
        (LOCATION, 5, bytes(4), {"latitude": 0, "longitude": 0.0015}),
        (LOCATION, 21, b"\xff\xff", {"position_time_s": None}),
        (SYSTEM, 2, b"\xff\xff\xff\x7f" * 2, {"operator_latitude": None, "operator_longitude": None}),
        (SYSTEM, 1, [0], {"home_latitude": 51.4769, "operator_latitude": None, "operator_altitude_m": None}),
        (SYSTEM, 1, [2], {"home_latitude": None, "operator_latitude": 51.4769}),
        (patch_bytes(SYSTEM, 17, [0x12]), 1, [0x05], {"category": "EU open, class C1"}),
        (patch_bytes(SYSTEM, 17, [0x12]), 1, [0x09], {"category": None}),
        (BASIC_ID, 2, b"A\x1b[2J\0junk", {"serial": "A\\x1b[2J", "manufacturer": None}),
    ],
)
def test_special_values_are_interpreted(message, offset, replacement, expected):
    identity = decode(make_packet(patch_bytes(message, offset, replacement))).frame.identity
    assert {name: getattr(identity, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("status", "is_airborne", "clause"),
    [
        (None, None, ""),
        ("airborne", True, ""),
        ("ground", False, "; it reports that it is on the ground"),
        ("emergency", None, "; it reports an emergency"),
        ("failure", None, "; it reports that its Remote ID system has failed"),
    ],
)
def test_reason_states_unusual_status(status, is_airborne, clause):
    detection = decode(make_wifi_packet(frames.create_dji_beacon(AircraftState(status=status))))
    assert detection.reason == f"a Remote ID broadcast from a DJI Air 3, serial {STATE.serial}{clause}"
    assert detection.frame.identity.airborne is is_airborne


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([(0, b"ABC")], {"serial": "ABC"}),
        ([(1, b"ABC"), (0, b"NONE"), (0, b"")], {"serial": "ABC"}),
        ([(2, b"N123"), (1, b"ABC"), (4, b"\1\2")], {"serial": "ABC", "registration": "N123"}),
        ([(3, bytes(range(16)))], {"registration": "00010203-0405-0607-0809-0a0b0c0d0e0f"}),
        ([(4, b"\1\0\xfe")], {"registration": "0100fe"}),
    ],
)
def test_id_type_selects_field(ids, expected):
    assert get_fields(make_packet(encode_pack([make_basic_id(*item) for item in ids]))) == expected


@pytest.mark.parametrize(
    "content",
    [
        PACK + b"\xf2" * 30,
        patch_bytes(PACK, 2, [9]),
        patch_bytes(PACK, 2, [4]) + make_basic_id(2, b"N123")[:22],
        encode_pack([BASIC_ID, bytes(25), b"\x72" * 25, patch_bytes(LOCATION, 0, [0x10]), b"\x20" * 25, SYSTEM]),
    ],
    ids=["padding", "count-too-high", "incomplete-last-message", "unused-and-reserved-entries"],
)
def test_irregular_pack_decodes(content):
    assert get_fields(make_packet(content)) == get_fields(make_packet(PACK))


def test_empty_pack_is_detected():
    detection = decode(make_packet(encode_pack([]) + bytes(50), "ble_extended"))
    assert (detection.frame.kind, detection.transmitter_id) == ("unknown", f"address {ADDRESS}")
    assert detection.reason == "a Remote ID broadcast from an aircraft"


@pytest.mark.parametrize("transport", ["ble_extended", "wifi_beacon", "wifi_nan"])
@pytest.mark.parametrize(
    "content",
    [
        b"", LOCATION[:24], b"\x72" * 25, PACK[:3], PACK[:27], patch_bytes(PACK, 1, [24]), patch_bytes(PACK, 2, [10]),
        encode_pack([BASIC_ID, PACK[:25]]), b"\xff\x20\x48\xff\xff\xfe" + bytes(71), b"\xff\x40\1\x20\1",
        b"\xff\x20\0\1\1",
    ],
    ids=lambda content: f"{content[:3].hex()}-{len(content)}",
)  # fmt: skip
def test_inconsistent_content_costs_one_count(content, transport):
    assert check_packet(make_packet(content, transport)) == "malformed"


@pytest.mark.parametrize("transport", ["ble_legacy", "ble_extended", "wifi_beacon", "wifi_nan"])
def test_every_truncation_after_identifier_costs_one_count(transport):
    content = LOCATION if transport == "ble_legacy" else PACK
    packet = make_packet(content, transport)
    identifier_end = len(packet.payload) - len(content) - (5 if transport == "wifi_nan" else 1)
    for size in range(len(packet.payload)):
        outcome = check_packet(replace(packet, payload=packet.payload[:size]))
        assert outcome == ("malformed" if size >= identifier_end else "ignored"), size


def test_oversized_frame_costs_one_count():
    assert check_packet(make_beacon_packet(frames.create_remote_id_element(PACK) * 50)) == "malformed"


def test_identifier_outside_its_field_is_ignored():
    element = frames.create_remote_id_element(BASIC_ID)
    beacon = make_packet(PACK).payload
    nan_frame = make_packet(PACK, "wifi_nan").payload
    pdu = make_packet(BASIC_ID, "ble_legacy").payload
    packets = [
        make_wifi_packet(frames.create_beacon(element, ADDRESS)),
        make_beacon_packet(frames.create_element(221, b"\0\x50\xf2\4" + element)),
        make_beacon_packet(frames.create_element(221, b"\x90\x3a\xe6\x09" + bytes(30))),
        make_beacon_packet(create_dji_element(b"\x20" + bytes(90))),
        make_wifi_packet(patch_bytes(beacon, 0, [0x08])),  # a data frame
        make_wifi_packet(patch_bytes(nan_frame, 41, [0x11])),  # a phone's subscription
        make_wifi_packet(patch_bytes(nan_frame, 41, [0x00])),  # a publication without service info
        Packet("ble", pdu[:8] + b"\x20\xff" + pdu[8:], 0, None),  # manufacturer-specific data
        Packet("ble", patch_bytes(pdu, 0, [5]), 0, None),  # a connection request
        Packet("ble", frames.create_adv_ext_ind(10), 0, None),
    ]
    assert [check_packet(packet) for packet in packets] == ["ignored"] * len(packets)


def test_framing_variants_decode():
    element = frames.create_remote_id_element(PACK)
    nan_frame = make_packet(PACK, "wifi_nan").payload
    filtered_nan_frame = patch_bytes(nan_frame[:41], 31, [nan_frame[31] + 5]) + b"\x54\0\0\2ab" + nan_frame[42:]
    pdu = make_packet(PACK, "ble_extended").payload
    packets = [
        make_beacon_packet(element + b"\x78\x56\xad"),  # stray bytes
        make_beacon_packet(patch_bytes(element, 2, b"\x90\x3a\xe6")),  # the OUI of a draft
        make_wifi_packet(filtered_nan_frame),
        Packet("ble", pdu[:12] + b"\2\1\6" + pdu[12:], 0, None),  # flags before the service data
        Packet("ble", pdu[:2] + b"\0" + pdu[12:], 0, None),  # no advertiser address
    ]
    assert [get_fields(packet) for packet in packets] == [get_fields(make_packet(PACK))] * len(packets)
    assert decode(packets[-1]).frame.address is None


def test_probe_response_does_not_keep_address_of_phone():
    response = make_beacon_packet(frames.create_remote_id_element(PACK), is_probe_response=True).payload
    detection = decode(make_wifi_packet(patch_bytes(response, 4, bytes.fromhex("a4b1c2d3e4f5"))))
    assert detection.packet.payload == response


def test_several_elements_are_one_detection():
    elements = [
        create_dji_element(DJI_RECORD),
        frames.create_remote_id_element(PACK[:27]),
        frames.create_remote_id_element(encode_pack([BASIC_ID, patch_bytes(SYSTEM, 2, bytes(8))])),
    ]
    identity = decode(make_beacon_packet(b"".join(elements))).frame.identity
    assert (identity.protocol, identity.serial, identity.model) == ("astm_f3411", STATE.serial, "Air 3")
    assert (identity.operator_latitude, identity.sequence) == (pytest.approx(51.4769), 7)
    assert check_packet(make_beacon_packet(elements[1] * 2)) == "malformed"


def test_gb46750_reads_only_flagged_items():
    items = b"\0" + struct.pack("<4i", 1211859665, 300675643, -1, -1) + struct.pack("<HHBB", 1800, 25, 0x85, 5)
    header = bytes((0xFF, 0x20, len(items) + 1, 0b0000_1101, 0b1110_1001, 0b1000_0001, 0b1000_0000))
    assert get_fields(make_packet(header + items + b"\x63")) == {
        "home_latitude": 30.0675643, "home_longitude": 121.1859665, "latitude": None, "longitude": None,
        "direction_deg": 180, "speed_m_s": 2.5, "speed_north_m_s": -2.5, "speed_east_m_s": 0, "speed_up_m_s": -2.5,
        "status": "emergency", "airborne": None,
    }  # fmt: skip


def test_french_beacon_decodes():
    french_id = FRENCH_ITEMS[2].decode()
    assert get_fields(make_beacon_packet(create_french_element(FRENCH_ITEMS))) == {
        "serial": french_id, "latitude": 48.85837, "longitude": -2.29448, "altitude_m": -12, "height_m": 300,
        "height_reference": "takeoff", "home_latitude": 48.85, "home_longitude": -2.29, "speed_m_s": 130,
        "direction_deg": 270, "speed_north_m_s": 0, "speed_east_m_s": -130,
    }  # fmt: skip
    fields = get_fields(make_beacon_packet(create_french_element(FRENCH_ITEMS | {3: b"1588E040452AA000001"})))
    assert (fields["manufacturer"], fields["model"], fields["registration"]) == ("Parrot", "ANAFI Ai", french_id)


@pytest.mark.parametrize(
    "element",
    [
        create_french_element({1: b"\1"}),
        create_french_element(FRENCH_ITEMS | {4: b"\1\2\3"}),
        create_dji_element(b""),
        create_dji_element(DJI_RECORD[:60]),
        create_dji_element(b"\x11ABC"),
    ],
    ids=len,
)
def test_incomplete_french_or_dji_element_costs_one_count(element):
    assert check_packet(make_beacon_packet(element)) == "malformed"


def test_dji_records_decode():
    fields = get_fields(make_beacon_packet(create_dji_element(DJI_RECORD)))
    assert (fields["model"], fields["status"], fields["height_m"]) == ("Mavic Air 2", "airborne", 60)
    assert fields["latitude"] == pytest.approx(51.4769 + 100 / 111_195, abs=1e-5)
    version_1_fields = get_fields(make_beacon_packet(create_dji_element(patch_bytes(DJI_RECORD, 1, [1]))))
    assert version_1_fields == {name: fields[name] for name in ("serial", "manufacturer", "latitude", "longitude")}
    purpose = b"\x11" + b"ABC".ljust(16, b"\0") + b"\2IDxxxxxxxx" + b"\6Surveyxxx"
    expected = {"serial": "ABC", "manufacturer": "DJI", "registration": "ID", "description": "Survey"}
    assert get_fields(make_beacon_packet(create_dji_element(purpose))) == expected


@given(st.lists(st.tuples(st.integers(0, 0xEF), st.binary(min_size=24, max_size=24)), max_size=9))
def test_pack_of_any_messages_keeps_invariants(messages):
    pack = encode_pack([bytes([header]) + body for header, body in messages])
    assert check_packet(make_packet(pack)) == "remote_id"


@given(st.binary(min_size=88, max_size=88), st.sampled_from([b"\x10\1", b"\x10\2", b"\x11"]))
def test_any_complete_gb46750_or_dji_record_keeps_invariants(body, dji_header):
    assert check_packet(make_packet(b"\xff\x20\x48\xff\xff\xfe" + body)) == "remote_id"
    assert check_packet(make_beacon_packet(create_dji_element(dji_header + body))) == "remote_id"


@given(st.sampled_from(list_generated_packets()), st.integers(0, 160), st.binary(max_size=40))
def test_any_suffix_keeps_invariants(packet, size, suffix):
    assert check_packet(replace(packet, payload=packet.payload[:size] + suffix)) != "dji_droneid"


def test_mutated_generated_frames_keep_invariants():
    outcomes = run_fuzzer(list_generated_packets(), count=5000, seed=1)
    assert min(outcomes[outcome] for outcome in ("remote_id", "wifi_drone", "malformed", "ignored")) > 50
