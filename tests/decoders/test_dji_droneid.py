"""Packets are built here from the published field layout."""

import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dronewatch.decoders.dji_droneid import DECODER, parse_payload
from dronewatch.messages import Identity, RadioSignal
from dronewatch.results import BurstSpan, Packet

BLOCK_BYTES = 176
FLIGHT_HEADER = b"\x58\x10\x02"
ALL_FLAGS = 0x1FF7
FIX_FLAG = 1 << 6


def make_flight_payload(*, serial=b"TEST0000000001", state=ALL_FLAGS, longitude=1745329, latitude=8726646):
    """Return a block from a Mavic Air 2, by default at 50 degrees north and 10 degrees east."""
    fields = FLIGHT_HEADER + struct.pack("<HH16sii hh", 1, state, serial, longitude, latitude, 100, 250)
    return (fields.ljust(67, b"\0") + bytes([58])).ljust(BLOCK_BYTES, b"\0")


def decode_payload(payload):
    return DECODER.decode_packet(Packet("dji_droneid", payload, offset_s=1.5, signal=None))


def test_packet_without_signal_or_span_decodes():
    payload = make_flight_payload()
    detection = decode_payload(payload)
    assert detection.label == "dji_droneid"
    assert detection.kind == "aircraft"
    assert detection.sensors == ("rf",)
    assert detection.confidence == 0.999
    assert detection.offset_s == 1.5
    assert detection.signal is None
    assert detection.spans == ()
    assert detection.frame.payload == payload
    identity = detection.frame.identity
    assert identity.latitude == pytest.approx(50, abs=1e-5)
    assert identity.longitude == pytest.approx(10, abs=1e-5)
    assert identity.altitude_m == 100
    assert identity.height_m == 25
    assert (identity.protocol, identity.manufacturer) == ("dji_droneid", "DJI")


def test_detection_keeps_signal_and_span_of_packet():
    signal = RadioSignal(center_hz=2444.5e6, bandwidth_hz=9e6, snr_db=12)
    span = BurstSpan(start_s=1.0, duration_s=643e-6, center_hz=2444.5e6, width_hz=9e6)
    detection = DECODER.decode_packet(Packet("dji_droneid", make_flight_payload(), 1.000643, signal, span))
    assert detection.signal == signal
    assert detection.spans == (span,)


@pytest.mark.parametrize(
    ("payload", "kind", "transmitter_id", "reason"),
    [
        (make_flight_payload(), "flight", "serial TEST0000000001", "DJI Mavic Air 2, serial TEST0000000001"),
        (make_flight_payload(serial=b""), "flight", "dji_droneid no serial", "DJI Mavic Air 2, serial not given"),
        (b"\x11\x11ABC".ljust(BLOCK_BYTES, b"\0"), "serial", "serial ABC", "DJI aircraft, serial ABC"),
        (b"\x10\x11ABC".ljust(BLOCK_BYTES, b"\0"), "unknown", None, "of an unknown kind"),
        (b"\x87\x10CRYP".ljust(BLOCK_BYTES, b"\0"), "encrypted", "dji_droneid encrypted", "that is encrypted"),
        (b"\x20\x7f".ljust(BLOCK_BYTES, b"\0"), "unknown", None, "of an unknown kind"),
    ],
    ids=["flight", "empty-serial", "serial", "short-serial", "encrypted", "unknown-type"],
)
def test_packet_type_determines_kind_id_and_reason(payload, kind, transmitter_id, reason):
    detection = decode_payload(payload)
    assert detection.frame.kind == kind
    assert detection.transmitter_id == transmitter_id
    assert detection.reason.endswith(reason)


@pytest.mark.parametrize("payload", [b"", b"\x11\x11ABC", make_flight_payload()[:88]], ids=len)
def test_truncated_payload_is_of_unknown_kind(payload):
    assert parse_payload(payload).kind == "unknown"


@given(st.sampled_from([b"", FLIGHT_HEADER, b"\x8d\x11"]), st.binary(min_size=BLOCK_BYTES, max_size=BLOCK_BYTES))
def test_any_block_parses_to_printable_text_and_valid_positions(header, body):
    identity = parse_payload((header + body)[:BLOCK_BYTES]).identity
    fields = json.loads((identity or Identity()).model_dump_json())
    assert all(value.isascii() and value.isprintable() for value in fields.values() if isinstance(value, str))
    for prefix in ("", "operator_", "home_"):
        latitude = fields[f"{prefix}latitude"]
        longitude = fields[f"{prefix}longitude"]
        if latitude is None:
            assert longitude is None
        else:
            assert abs(latitude) <= 90
            assert abs(longitude) <= 180


@given(st.integers(-(2**31), 2**31 - 1), st.integers(-(2**31), 2**31 - 1), st.booleans())
def test_position_requires_fix_and_valid_coordinates(longitude, latitude, has_fix):
    state = ALL_FLAGS if has_fix else ALL_FLAGS & ~FIX_FLAG
    identity = parse_payload(make_flight_payload(state=state, longitude=longitude, latitude=latitude)).identity
    is_valid = has_fix and (longitude or latitude) and abs(latitude) <= 15_707_963 and abs(longitude) <= 31_415_926
    assert identity.latitude == (pytest.approx(latitude / 174_532.925, abs=1e-6) if is_valid else None)
    assert identity.operator_latitude is None
    assert identity.home_longitude is None
    assert identity.phone_time is None


@given(st.binary(min_size=16, max_size=16))
def test_serial_number_escaping_is_reversible(serial):
    text = parse_payload(make_flight_payload(serial=serial)).identity.serial or ""
    assert text.encode().decode("unicode_escape").encode("latin-1") == serial.rstrip(b"\0").strip(b" ")
