"""Benchmarks of `replay` on generated capture files."""

from dataclasses import replace

import dpkt

import dronewatch
from capture_writers import add_radiotap, encode_pcapng
from dronewatch.sim.remote_id_frames import AircraftState, create_beacon, create_dji_beacon, create_element
from timing import format_cell, measure_command, measure_min_time, print_row

FRAME_COUNTS = (5_000, 50_000, 500_000)
BEACON_INTERVAL_S = 0.1024
ACCESS_POINT_COUNT = 20
FRAMES_PER_POSITION = 10  # Remote ID requires a new position every second


def generate_ordinary_records(frame_count):
    """Yield only beacons, which are the most expensive ordinary frames, with as many elements as real ones have."""
    elements = create_element(45, bytes(26)) * 6 + create_element(221, b"\x00\x50\xf2\x02" + bytes(20)) * 3
    frames = [
        add_radiotap(create_beacon(f"network {index}", f"02:00:00:00:00:{index:02x}", elements=elements))
        for index in range(ACCESS_POINT_COUNT)
    ]
    for index in range(frame_count):
        yield 0, index * BEACON_INTERVAL_S / ACCESS_POINT_COUNT, frames[index % ACCESS_POINT_COUNT]


def generate_remote_id_records(frame_count):
    start = AircraftState()
    for index in range(frame_count):
        if index % FRAMES_PER_POSITION == 0:
            second = index // FRAMES_PER_POSITION
            state = replace(start, latitude=start.latitude + 1e-5 * second, unix_time_s=start.unix_time_s + second)
            frame = add_radiotap(create_dji_beacon(state, counter=second % 256))
        yield 0, index * BEACON_INTERVAL_S, frame


def count_messages(path):
    return sum(1 for _ in dronewatch.replay(path))


def count_records_with_dpkt(path):
    with path.open("rb") as file:
        return sum(1 for _ in dpkt.pcap.UniversalReader(file))


def measure_capture(path, records):
    """Return the table cells of the Python function and of the command."""
    path.write_bytes(encode_pcapng([(127, 6)], records))
    replay_s = measure_min_time(lambda: count_messages(path), warm_up=False)
    baseline_s = measure_min_time(lambda: count_records_with_dpkt(path), repeat_count=1, warm_up=False)
    command = measure_command("replay", path, repeat_count=1)
    return format_cell(replay_s, baseline_s), format_cell(command.elapsed_s, memory_mb=command.peak_memory_mb)


def run_benchmarks(directory):
    sizes = f"{'; '.join(f'{count:,}' for count in FRAME_COUNTS)} frames"
    for name, generate_records in (
        ("ordinary beacons", generate_ordinary_records),
        ("Remote ID", generate_remote_id_records),
    ):
        cells = [measure_capture(directory / "frames.pcapng", generate_records(count)) for count in FRAME_COUNTS]
        api_cells, command_cells = zip(*cells, strict=True)
        print_row(f"Python `replay`, pcapng of {name}", sizes, api_cells, "dpkt, reading the records only")
        print_row(f"`replay` command, pcapng of {name}", "as above", command_cells)
