"""Writers of capture files and their frames, which share no code with the product's readers."""

import struct
import zlib

START_US = 1_700_000_000 * 10**6
ACCESS_ADDRESS = bytes.fromhex("d6be898e")


def append_fcs(frame):
    return frame + struct.pack("<I", zlib.crc32(frame))


def add_radiotap(frame, *, flags=0x10, frequency_mhz=2437, rssi_dbm=-60):
    """Return `frame` at 6 Mb/s, after a header with flags, rate, channel and signal, and with an FCS if flagged."""
    header = struct.pack("<BxHIBBHHb", 0, 15, 0b101110, flags, 12, frequency_mhz, 0, rssi_dbm)
    return header + (append_fcs(frame) if flags & 0x10 else frame)


def create_legacy_event(*reports):
    """Return an LE Advertising Report event. A report is an event type, an address, data and an RSSI."""
    body = b"".join(
        struct.pack(f"BB6sB{len(data)}sb", event_type, 1, address, len(data), data, rssi_dbm)
        for event_type, address, data, rssi_dbm in reports
    )
    return bytes([0x3E, len(body) + 2, 0x02, len(reports)]) + body


def create_extended_event(address, data, *, event_type=0, set_id=0, rssi_dbm=-70):
    """Return an LE Extended Advertising Report event with one report on the Coded PHY."""
    report = struct.pack("<HB6sBBBbbHB6xB", event_type, 1, address, 3, 3, set_id, 127, rssi_dbm, 0, 0, len(data))
    return bytes([0x3E, len(report) + len(data) + 2, 0x0D, 1]) + report + data


def encode_pcap(link_type, records, *, byte_order="<", is_nanosecond=False):
    """A record is a time in seconds after START_US, and a frame."""
    magic = 0xA1B23C4D if is_nanosecond else 0xA1B2C3D4
    parts = [struct.pack(f"{byte_order}IHH8xII", magic, 2, 4, 65535, link_type)]
    for time_s, frame in records:
        seconds, microseconds = divmod(START_US + round(time_s * 1e6), 10**6)
        fraction = 1000 * microseconds if is_nanosecond else microseconds
        parts += [struct.pack(f"{byte_order}IIII", seconds, fraction, len(frame), len(frame)), frame]
    return b"".join(parts)


def encode_btsnoop(data_link, records, *, flags=3):
    parts = [b"btsnoop\0" + struct.pack(">II", 1, data_link)]
    for time_s, frame in records:
        time_us = 0x00DCDDB30F2F8000 + START_US + round(time_s * 1e6)
        parts += [struct.pack(">IIIIq", len(frame), len(frame), flags, 0, time_us), frame]
    return b"".join(parts)


def encode_block(block_type, body, byte_order="<"):
    body += bytes(-len(body) % 4)
    length = struct.pack(f"{byte_order}I", len(body) + 12)
    return struct.pack(f"{byte_order}I", block_type) + length + body + length


def encode_pcapng(interfaces, records, *, byte_order="<"):
    """Return one section. An interface is a link type and an `if_tsresol`. A record is an index, a time and a frame."""
    parts = [encode_block(0x0A0D0D0A, struct.pack(f"{byte_order}IHHq", 0x1A2B3C4D, 1, 0, -1), byte_order)]
    for link_type, resolution in interfaces:
        parts.append(encode_block(1, struct.pack(f"{byte_order}H2xIHHB7x", link_type, 0, 9, 1, resolution), byte_order))
    for index, time_s, frame in records:
        _, resolution = interfaces[index]
        ticks_per_s = 2 ** (resolution - 128) if resolution >= 128 else 10**resolution
        ticks = (START_US + round(time_s * 1e6)) * ticks_per_s // 10**6
        header = struct.pack(f"{byte_order}IIIII", index, *divmod(ticks, 2**32), len(frame), len(frame))
        parts.append(encode_block(6, header + frame, byte_order))
    return b"".join(parts)
