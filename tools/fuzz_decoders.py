"""Fuzz the packet decoders with mutations of the real Remote ID captures, and of generated frames of other kinds.

python tools/fuzz_decoders.py [--count 1000000] [--seed 1000]
"""

import argparse
import json
import random
import struct
from collections import Counter

from dronewatch.decoders.registry import decode_packet, load_decoders
from dronewatch.protocols import ble, ieee80211
from dronewatch.results import Packet
from dronewatch.sim import remote_id_frames
from dronewatch.sources.packets.capture_file import CaptureFile
from recordings import DATA_DIRECTORY

CAPTURE_DIRECTORY = DATA_DIRECTORY / "remote_id"
DECODERS = load_decoders()
SEEDS_PER_CAPTURE = 8
BOUNDARY_VALUES = [bytes.fromhex(text) for text in ("00", "7f", "80", "ff", "19", "f2", "ffffff7f", "00000080", "ffff")]
VALUE_RANGES = {
    **{f"{prefix}latitude": (-90, 90) for prefix in ("", "operator_", "home_")},
    **{f"{prefix}longitude": (-180, 180) for prefix in ("", "operator_", "home_")},
    "direction_deg": (0, 360),
    "position_time_s": (0, 3600),
    "speed_m_s": (0, 6554),
}
MAX_MAGNITUDE = 1 << 16  # of every other number


def read_packets(path):
    """Return the packets of a capture file, and its reader's counts."""
    source = CaptureFile(path)
    return [packet for batch in source.read_batches() for packet in batch.packets], source.counts


def create_french_element(items):
    """Return the vendor element with `items`, a mapping from type to value."""
    content = b"".join(bytes((item_type, len(value))) + value for item_type, value in items.items())
    return remote_id_frames.create_element(221, bytes.fromhex("6a5c3501") + content)


def create_dji_element(record):
    return remote_id_frames.create_element(221, bytes.fromhex("263712586213") + record)


def list_generated_packets():
    """Return a packet of each transport, and of each kind that no capture has."""
    state = remote_id_frames.AircraftState(operator_id="FIN87astrdge12k8", description="Survey")
    messages = remote_id_frames.encode_messages(state)
    pack = remote_id_frames.encode_pack(messages)
    french_items = {1: b"\1", 2: b"0" * 30, 4: struct.pack(">i", 4885837), 5: struct.pack(">i", 229448)}
    elements = [
        create_french_element(french_items | {6: b"\0\x50", 7: b"\0\x20", 10: b"\5", 11: b"\0\x5a"}),
        create_dji_element(b"\x10\x01" + bytes(4) + b"0ASUE1N00100AB".ljust(70, b"\1")),
        create_dji_element(b"\x11" + b"0ASUE1N00100AB\0\0" + b"\2ID".ljust(11, b"\0") + b"\4Work"),
    ]
    address = remote_id_frames.DJI_ADDRESS
    frames = [
        remote_id_frames.create_dji_beacon(state),
        remote_id_frames.create_nan_frame(pack),
        remote_id_frames.create_beacon("TELLO-A1B2C3", address, is_probe_response=True),
        *(remote_id_frames.create_beacon("", address, elements=value) for value in (*elements, b"".join(elements))),
    ]
    pdus = [remote_id_frames.create_aux_adv_ind(pack), *map(remote_id_frames.create_legacy_pdu, messages)]
    return [
        *(Packet(ieee80211.LINK_TYPE, frame, 0.0, None) for frame in frames),
        *(Packet(ble.LINK_TYPE, pdu, 0.0, None) for pdu in pdus),
    ]


def list_real_packets():
    """Return a few drones' packets from each capture."""
    selected_packets = []
    for path in sorted([*CAPTURE_DIRECTORY.glob("aircraft/*"), *CAPTURE_DIRECTORY.glob("bench/*")]):
        packets = [packet for packet in read_packets(path)[0] if decode_packet(packet, DECODERS, Counter())]
        selected_packets += packets[:: max(1, len(packets) // SEEDS_PER_CAPTURE)]
    return selected_packets


def mutate_payload(payload, other_payload, rng):
    data = bytearray(payload)
    for _ in range(rng.choice((1, 1, 2, 4, 16))):
        index = rng.randrange(len(data) + 1)
        size = rng.randint(1, 25)
        match rng.randrange(12):
            case 0:
                del data[index:]
            case 1:
                del data[index : index + size]
            case 2:
                data[index:index] = other_payload[rng.randrange(len(other_payload)) :]
            case 3 | 4:
                data[index : index + size] = rng.randbytes(size)
            case 5 | 6 | 7:
                value = rng.choice(BOUNDARY_VALUES)
                data[index : index + len(value)] = value
            case _:
                data[index : index + 1] = rng.randbytes(1)
    return bytes(data)


def check_packet(packet):
    """Assert the decoders' invariants for `packet`, and return its label, "malformed" or "ignored"."""
    counts = Counter()
    detection = decode_packet(packet, DECODERS, counts)
    if detection is None:
        assert counts in ({}, {"malformed_frames": 1})
        return "malformed" if counts else "ignored"
    assert not counts
    identity = detection.frame.identity
    fields = json.loads(identity.model_dump_json(warnings="error"))
    for name, value in (fields | {"reason": detection.reason, "id": detection.transmitter_id}).items():
        if isinstance(value, str):
            assert value.isascii() and value.isprintable() and value.strip(), (name, value)
        elif value is None:
            assert getattr(identity, name) is None, name  # pydantic writes NaN and infinity as null
        else:
            low, high = VALUE_RANGES.get(name, (-MAX_MAGNITUDE, MAX_MAGNITUDE))
            assert low <= value <= high, (name, value)
    for prefix in ("", "operator_", "home_"):
        assert (fields[f"{prefix}latitude"] is None) == (fields[f"{prefix}longitude"] is None)
    return detection.label


def run_fuzzer(packets, *, count, seed):
    """Return the number of mutations with each outcome."""
    rng = random.Random(seed)
    outcomes = Counter()
    for _ in range(count):
        packet = rng.choice(packets)
        payload = mutate_payload(packet.payload, rng.choice(packets).payload, rng)
        try:
            outcomes[check_packet(Packet(packet.link_type, payload, 0.0, None))] += 1
        except Exception as error:
            error.add_note(f"{packet.link_type} payload {payload.hex()}")
            raise
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1000)
    options = parser.parse_args()
    real_packets, generated_packets = list_real_packets(), list_generated_packets()
    print(f"{len(real_packets)} real and {len(generated_packets)} generated packets")
    print(dict(run_fuzzer(real_packets + 3 * generated_packets, count=options.count, seed=options.seed)))
