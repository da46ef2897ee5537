"""Real captures, against the output of an independent decoder (opendroneid-core-c) in `expected.json`."""

import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from dronewatch.decoders.registry import decode_packet
from fuzz_decoders import CAPTURE_DIRECTORY, DECODERS, list_real_packets, read_packets, run_fuzzer
from support import needs_data

pytestmark = needs_data

EXPECTED_PATH = CAPTURE_DIRECTORY / "expected.json"
EXPECTED_FILES = json.loads(EXPECTED_PATH.read_text())["files"] if EXPECTED_PATH.exists() else {}
MESSAGE_NAMES = ["basic_id", "location", "authentication", "self_id", "system", "operator_id"]
STATUS_NAMES = [None, "ground", "airborne", "emergency"]
AIRCRAFT_TYPES = {0: None, 2: "helicopter or multirotor"}
# For each key of the reference: the field of Identity, and the reference's value for "unknown".
POSITION_FIELDS = {
    "latitude": ("latitude", None),
    "longitude": ("longitude", None),
    "geodetic_altitude_m": ("altitude_m", -1000),
    "pressure_altitude_m": ("pressure_altitude_m", -1000),
    "height_m": ("height_m", -1000),
    "direction_deg": ("direction_deg", 361),
    "speed_mps": ("speed_m_s", 255),
    "vertical_speed_mps": ("speed_up_m_s", 63),
    "seconds_after_hour": ("position_time_s", 65535),
}


def decode_capture(name):
    packets, counts = read_packets(CAPTURE_DIRECTORY / name)
    return list(filter(None, (decode_packet(packet, DECODERS, counts) for packet in packets))), counts


def list_message_headers(frame):
    """Return the first byte of each complete message in a frame's payload."""
    payload = frame.payload
    return payload[3:-24:25][: payload[2]] if payload[0] >> 4 == 15 else payload[:1]


def assert_position(identity, expected):
    for key, (name, unknown_value) in POSITION_FIELDS.items():
        assert getattr(identity, name) == (None if expected[key] == unknown_value else expected[key]), key
    assert identity.status == STATUS_NAMES[expected["status"]]
    assert identity.airborne == {1: False, 2: True}.get(expected["status"])
    assert identity.height_reference == ["takeoff", "ground"][expected["height_type"]]


def assert_operator_position(identities, expected):
    located = [item for item in identities if item.operator_latitude is not None or item.home_latitude is not None]
    assert bool(located) == bool(expected)
    if not expected:
        return
    identity = located[-1]
    position = (expected["latitude"], expected["longitude"])
    if expected["location_type"] == 0:
        assert (identity.home_latitude, identity.home_longitude) == position
        assert identity.operator_latitude is None
    else:
        assert (identity.operator_latitude, identity.operator_longitude) == position
        assert identity.operator_altitude_m == (None if expected["altitude_m"] == -1000 else expected["altitude_m"])
    date_s = expected["seconds_since_2019"]
    assert identity.phone_time == (datetime(2019, 1, 1, tzinfo=UTC) + timedelta(seconds=date_s) if date_s else None)


def assert_transmitter(frames, expected):
    identities = [frame.identity for frame in frames]

    def collect_values(name):
        return {getattr(identity, name) for identity in identities} - {None}

    versions = {header & 0xF for frame in frames for header in list_message_headers(frame)}
    assert sorted(versions) == expected["protocol_versions"]
    assert collect_values("serial") == {item["id"] for item in expected["ids"] if item["id_type"] <= 1}
    assert collect_values("registration") == {item["id"] for item in expected["ids"] if item["id_type"] > 1}
    assert collect_values("aircraft_type") == {AIRCRAFT_TYPES[item["ua_type"]] for item in expected["ids"]} - {None}
    assert collect_values("description") == {expected.get("self_id", "").strip()} - {""}
    assert collect_values("operator_id") == {expected.get("operator_id")} - {None}
    located = [identity for identity in identities if identity.latitude is not None]
    assert len(located) == expected["position_count"]
    if located:
        assert_position(located[0], expected["first_position"])
        assert_position(located[-1], expected["last_position"])
    assert_operator_position(identities, expected["last_operator_position"])


@pytest.mark.parametrize("name", EXPECTED_FILES)
def test_capture_agrees_with_independent_decoder(name):
    expected = EXPECTED_FILES[name]
    detections, counts = decode_capture(name)
    assert counts["frames"] == expected["frames"]
    assert counts["frames_with_bad_checksum"] == expected.get("crc_failures", 0)
    assert counts["malformed_frames"] == 0
    assert {detection.label for detection in detections} <= {"remote_id"}
    assert Counter(detection.frame.protocol for detection in detections) == Counter(
        astm_f3411=sum(expected["remote_id_frames"].values()),
        gb46750=expected.get("gb46750_packets", 0),
        dji_wifi=expected.get("dji_elements", 0),
    )
    frames = [detection.frame for detection in detections if detection.frame.protocol == "astm_f3411"]
    assert Counter(frame.transport for frame in frames) == expected["remote_id_frames"]
    headers = list(map(list_message_headers, frames))
    assert headers.count(b"") == expected.get("empty_packs", 0)
    assert Counter(MESSAGE_NAMES[header >> 4] for header in b"".join(headers)) == expected["messages"]
    assert {frame.address for frame in frames} == {item["address"] for item in expected["transmitters"]}
    for transmitter in expected["transmitters"]:
        assert_transmitter([frame for frame in frames if frame.address == transmitter["address"]], transmitter)


def test_gb46750_packet_agrees_with_independent_decoder():
    name = "aircraft/dji_gb46750_one_element.pcap"
    expected = EXPECTED_FILES[name]["gb46750"]
    ((detection,), _) = decode_capture(name)
    identity = detection.frame.identity
    for key in ("operator_latitude", "operator_longitude", "latitude", "longitude", "direction_deg", "height_m"):
        assert getattr(identity, key) == expected[key], key
    assert identity.serial == expected["id"]
    assert identity.speed_m_s == expected["speed_mps"]
    assert identity.altitude_m == expected["geodetic_altitude_m"]
    assert identity.status == STATUS_NAMES[expected["status"]]
    assert identity.position_time_s == expected["unix_ms"] // 1000 % 3600
    assert identity.manufacturer == "DJI"
    assert identity.registration is None


@pytest.mark.parametrize(
    ("name", "sender"),
    [
        ("aircraft/dji_air3.pcapng", "a DJI Air 3, serial 1581F6N8A23B2ML3Y3KR"),
        (
            "aircraft/dji_operator_sentinel_one_beacon.pcap",
            "a DJI aircraft, serial 1581F87LW25420023NVN; it reports an",
        ),
        ("bench/holystone_ble_extended.btsnoop", "an aircraft with a Holy Stone HSRID01 module, serial 18656A02630"),
        ("bench/bluemark_wifi.pcap", "an aircraft with a BlueMark db120 module"),
        ("bench/parrot_generated.pcapng", "a Parrot aircraft"),
    ],
)
def test_reason_names_real_product(name, sender):
    detections, _ = decode_capture(name)
    assert detections[0].reason.startswith(f"a Remote ID broadcast from {sender}")


def test_mutated_real_frames_keep_invariants():
    outcomes = run_fuzzer(list_real_packets(), count=3000, seed=1)
    assert min(outcomes[outcome] for outcome in ("remote_id", "malformed", "ignored")) > 100
