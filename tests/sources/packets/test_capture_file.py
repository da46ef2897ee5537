"""Reading of pcap, pcapng and btsnoop files."""

import gzip
import json
import lzma
import os
import struct
import tracemalloc
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capture_writers import (
    START_US,
    add_radiotap,
    create_legacy_event,
    encode_block,
    encode_btsnoop,
    encode_pcap,
    encode_pcapng,
)
from dronewatch.errors import RecordingError
from dronewatch.sources.packets.capture_file import CaptureFile
from dronewatch.sources.recording import Recording
from recordings import DATA_DIRECTORY
from support import needs_data

BEACON = b"\x80" + bytes(range(42))
FRAME = add_radiotap(BEACON)
EVENT = create_legacy_event((3, bytes(6), b"data", -50))
TIMES_S = [0, 0.25, 3.5]
WIFI_RECORDS = [(time_s, FRAME) for time_s in TIMES_S]
PCAP = encode_pcap(127, WIFI_RECORDS)
PCAPNG = encode_pcapng([(127, 6)], [(0, *record) for record in WIFI_RECORDS])
BTSNOOP = encode_btsnoop(1002, [(time_s, b"\x04" + EVENT) for time_s in TIMES_S])
CONTAINERS = {"pcap": PCAP, "pcapng": PCAPNG, "btsnoop": BTSNOOP}


@pytest.fixture(scope="module")
def open_capture(tmp_path_factory):
    path = tmp_path_factory.mktemp("captures") / "no_suffix"

    def open_content(content, **options):
        path.write_bytes(content)
        return CaptureFile(path, **options)

    return open_content


def read_packets(capture):
    return [packet for batch in capture.read_batches() for packet in batch.packets]


def read_offsets_s(capture):
    return [packet.offset_s for packet in read_packets(capture)]


VARIANTS = CONTAINERS | {
    "big-endian pcap": encode_pcap(127, WIFI_RECORDS, byte_order=">"),
    "nanosecond pcap": encode_pcap(127, WIFI_RECORDS, is_nanosecond=True),
    "big-endian nanosecond pcap": encode_pcap(127, WIFI_RECORDS, byte_order=">", is_nanosecond=True),
    "pcap with FCS length bits": encode_pcap(0x2400_0000 | 127, WIFI_RECORDS),
    "big-endian pcapng": encode_pcapng([(127, 9)], [(0, *record) for record in WIFI_RECORDS], byte_order=">"),
    "unencapsulated btsnoop": encode_btsnoop(1001, [(time_s, EVENT) for time_s in TIMES_S]),
    "btmon": encode_btsnoop(2001, [(time_s, EVENT) for time_s in TIMES_S], flags=0x0001_0003),
    "gzip": gzip.compress(PCAP),
    "xz": lzma.compress(PCAPNG),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_container_is_recognised_by_content(open_capture, variant):
    packets = read_packets(open_capture(VARIANTS[variant]))
    assert [packet.offset_s for packet in packets] == TIMES_S
    assert [packet.unix_time_s for packet in packets] == pytest.approx([START_US / 1e6 + t for t in TIMES_S], abs=1e-6)


def test_pcapng_interfaces_and_sections_keep_their_own_formats(open_capture):
    first = encode_pcapng([(1, 6), (127, 9), (187, 0x8A)], [(0, 0, FRAME), (1, 1, FRAME), (2, 1.5, b"\x04" + EVENT)])
    second = encode_pcapng([(105, 3)], [(0, 2.25, BEACON)], byte_order=">")
    statistics_block = encode_block(5, bytes(12), ">")
    simple_block = encode_block(3, struct.pack(">I", len(BEACON)) + BEACON, ">")
    capture = open_capture(first + second + statistics_block + simple_block)
    packets = read_packets(capture)
    assert [(packet.link_type, packet.offset_s) for packet in packets] == [
        ("ieee80211", 1),
        ("ble", 1.5),
        ("ieee80211", 2.25),
        ("ieee80211", 2.25),
    ]
    assert packets[-1].payload == BEACON
    assert capture.link_types == {"ble", "ieee80211"}
    assert capture.counts["frames_of_unsupported_link_types"] == 1


def test_supported_section_after_unsupported_one_is_read(open_capture):
    capture = open_capture(encode_pcapng([(1, 6)], [(0, 0, FRAME)] * 2) + PCAPNG)
    assert read_offsets_s(capture) == TIMES_S
    assert capture.counts["frames_of_unsupported_link_types"] == 2


@pytest.mark.parametrize("container", CONTAINERS)
def test_truncated_file_yields_its_whole_frames(open_capture, container):
    for missing_size in range(1, 40):
        capture = open_capture(CONTAINERS[container][:-missing_size])
        assert read_offsets_s(capture) == TIMES_S[:-1]
        assert capture.counts["cut_off_frames"] == 1


def test_truncated_compressed_file_yields_its_whole_frames(open_capture):
    capture = open_capture(gzip.compress(PCAP, compresslevel=0)[:-20])
    assert read_offsets_s(capture) == TIMES_S[:-1]
    assert capture.counts["cut_off_frames"] == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b"some text", "not a pcap, pcapng or btsnoop"),
        (PCAP[:20], "cut off in its header"),
        (encode_pcap(1, WIFI_RECORDS), r"link type 1 \(Ethernet\) is not supported"),
        (encode_pcap(113, []), "link type 113 is not supported"),
        (encode_pcapng([(1, 6)], [(0, 0, FRAME)]), "link type 1 "),
        (encode_pcapng([], []), "declares no interface"),
        (encode_btsnoop(1003, []), "btsnoop link type 1003"),
    ],
    ids=range(8),
)
def test_unusable_file_is_refused_on_opening(open_capture, content, cause):
    with pytest.raises(RecordingError, match=f"no_suffix: .*{cause}"):
        open_capture(content)


@pytest.mark.parametrize(
    "content",
    [
        PCAP + b"\xff" * 16,
        BTSNOOP + b"\xff" * 24,
        PCAPNG + bytes(12),
        PCAPNG + encode_block(6, bytes(40))[:-1] + b"?",
        PCAPNG + encode_block(6, struct.pack("<I8xII", 1, 0, 0)),
        PCAPNG + encode_block(6, struct.pack("<I8xII", 0, 100, 100)),
        PCAPNG + encode_block(6, b""),
    ],
    ids=range(7),
)
def test_damage_is_raised_after_the_frames_before_it(open_capture, content):
    batches = open_capture(content).read_batches()
    assert len(next(batches).packets) == len(TIMES_S)
    with pytest.raises(RecordingError, match="no_suffix: the file is damaged"):
        next(batches)


@given(st.sampled_from(list(CONTAINERS)), st.dictionaries(st.integers(8, 170), st.integers(0, 255), max_size=6))
def test_mutated_file_gives_ordered_times_or_one_error(open_capture, container, mutations):
    content = bytes(mutations.get(index, value) for index, value in enumerate(CONTAINERS[container]))
    try:
        offsets_s = read_offsets_s(open_capture(content))
    except RecordingError as error:
        assert "no_suffix: " in str(error)
    else:
        assert offsets_s == sorted(offsets_s)
        assert all(0 <= offset_s <= 2 * 86_400 for offset_s in offsets_s)


@pytest.mark.parametrize(
    ("times_s", "expected_s", "jump_count"),
    [
        ([0, 0.5, 0.25, 1], [0, 0.5, 0.5, 1], 0),
        ([0, 5, 0, 5], [0, 5, 5, 10], 1),
        ([0, 3600, 3601], [0, 3600, 3601], 0),
        ([0, 1e9, 1e9 + 1], [0, 60, 61], 1),
        ([0, 1e9, 2, 3], [0, 60, 60, 61], 2),
    ],
    ids=["reordering", "repetition", "gap", "clock set", "one wrong timestamp"],
)
def test_time_never_decreases_and_no_frame_is_lost(open_capture, times_s, expected_s, jump_count):
    capture = open_capture(encode_pcap(127, [(time_s, FRAME) for time_s in times_s]))
    assert read_offsets_s(capture) == expected_s
    assert capture.counts["timestamp_jumps"] == jump_count


@pytest.mark.parametrize(
    ("times_s", "expected_s"),
    [([0, 1e8, 1, 1e8 + 1, 2, 1e8 + 2], [0, 60, 60, 61, 61, 62]), ([0, 1, 1e8, 1e8 + 1, 1e8 + 2], [0, 1, 61, 62, 63])],
    ids=["separate clocks", "one clock that is set"],
)
def test_alternating_interfaces_jump_only_once(open_capture, times_s, expected_s):
    records = [(index % 2, time_s, FRAME) for index, time_s in enumerate(times_s)]
    assert read_offsets_s(open_capture(encode_pcapng([(127, 6)] * 2, records))) == pytest.approx(expected_s, abs=1)


def test_loop_continues_the_time(open_capture):
    batches = islice(open_capture(PCAP, loop=True).read_batches(), 2)
    assert [packet.offset_s for batch in batches for packet in batch.packets] == [*TIMES_S, 4.5, 4.75, 8]


def test_frame_on_a_pipe_is_delivered_before_the_next_arrives():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb"), os.fdopen(write_descriptor, "wb", buffering=0) as pipe:
        pipe.write(encode_pcap(127, WIFI_RECORDS[:1]))
        batches = CaptureFile(f"/dev/fd/{read_descriptor}").read_batches()
        assert [packet.payload for packet in next(batches).packets] == [BEACON]


def test_memory_does_not_grow_with_the_file(open_capture):
    capture = open_capture(encode_pcap(127, [(0, add_radiotap(BEACON + bytes(1000)))] * 6000))
    tracemalloc.start()
    try:
        packet_count = sum(len(batch.packets) for batch in capture.read_batches())
        _, peak_size = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert packet_count == 6000
    assert peak_size < 2e6


def test_capture_is_not_read_as_samples(tmp_path):
    (tmp_path / "x.cu8").write_bytes(PCAP)
    with pytest.raises(RecordingError, match=r"packet capture .* \[\[packets\]\]"):
        Recording(tmp_path / "x.cu8", sample_rate=1e6)


@needs_data
def test_real_captures_have_the_frame_counts_of_an_independent_reader():
    directory = DATA_DIRECTORY / "remote_id"
    expected_files = json.loads((directory / "expected.json").read_text())["files"]
    assert expected_files
    for name, expected in expected_files.items():
        capture = CaptureFile(directory / name)
        read_packets(capture)
        bad_checksum_count = 30 if name == "bench/bt5_coded.pcapng" else 0
        expected_counts = {"frames": expected["frames"], "frames_with_bad_checksum": bad_checksum_count}
        assert +capture.counts == {key: count for key, count in expected_counts.items() if count}, name
