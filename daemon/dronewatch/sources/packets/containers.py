"""The records of pcap, pcapng and btsnoop streams.

dpkt is not used. It reads no btsnoop, applies the link type and time resolution of a pcapng's first interface to every
frame, returns a truncated last record as if it were whole, and allocates whatever length a damaged record states.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from typing import IO, NamedTuple

from dronewatch.errors import RecordingError
from dronewatch.sources.formats.compression import CAPTURE_SIGNATURES
from dronewatch.sources.packets.link_types import HCI_MONITOR, HCI_UART

_NS_PER_S = 10**9
_MAX_FRAME_SIZE = 1 << 18  # libpcap's largest snap length

_PCAP_HEADER_SIZE = 24
_PCAP_LINK_TYPE_MASK = 0xFFFF  # the upper bits describe the FCS
_PCAP_NANOSECOND_MAGIC = 0xA1B23C4D

_SECTION_BLOCK = 0x0A0D0D0A  # the same in both byte orders
_INTERFACE_BLOCK = 1
_OBSOLETE_PACKET_BLOCK = 2
_SIMPLE_PACKET_BLOCK = 3
_ENHANCED_PACKET_BLOCK = 6
_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_BLOCK_START_SIZE = 12  # the type, the length and one more word, which every block has
_MAX_BLOCK_SIZE = 1 << 24
_MAX_INTERFACE_COUNT = 256  # of one section
_RESOLUTION_OPTION = 9
_TIME_OFFSET_OPTION = 14

_BTSNOOP_HEADER_SIZE = 16
_BTSNOOP_RECORD = struct.Struct(">II4s4xq")
_BTSNOOP_UNIX_EPOCH_US = 0x00DCDDB30F2F8000
_BTSNOOP_UNENCAPSULATED = 1001
_BTSNOOP_MONITOR = 2001
_BTSNOOP_LINK_TYPES = {_BTSNOOP_UNENCAPSULATED: HCI_UART, 1002: HCI_UART, _BTSNOOP_MONITOR: HCI_MONITOR}
_BTSNOOP_EVENT_FLAGS = 0x03  # received, and a command or an event


class Interface(NamedTuple):
    number: int  # within its section
    link_type: int  # in pcap's numbering


# The interface, the Unix time in nanoseconds if the file states one, and the frame.
CaptureRecord = tuple[Interface, int | None, bytes]


class _InterfaceDescription(NamedTuple):
    interface: Interface
    ticks_per_s: int
    time_offset_ns: int


def detect_container(header: bytes) -> str | None:
    """Return "pcap", "pcapng" or "btsnoop" for a stream that starts with `header`, or None."""
    return next((name for name, pattern in CAPTURE_SIGNATURES.items() if re.match(pattern, header, re.DOTALL)), None)


class ContainerReader:
    """Reads `stream` once, in constant memory. It counts `cut_off_frames` and `frames_cut_by_snap_length`."""

    def __init__(self, stream: IO[bytes], counts: Counter[str]) -> None:
        self.link_types: dict[int, None] = {}  # those that have been declared so far, in order
        self._stream = stream
        self._counts = counts
        self._header = stream.read(_BLOCK_START_SIZE)
        self.is_empty = not self._header
        self.container = detect_container(self._header)

    def read_records(self) -> Iterator[CaptureRecord]:
        """Yield the records up to the end, or up to a truncation. Raise RecordingError at a damaged one."""
        readers = {"pcap": self._read_pcap, "pcapng": self._read_pcapng, "btsnoop": self._read_btsnoop}
        try:
            yield from readers[str(self.container)]()
        except EOFError:  # a decompressor raises it too
            if not self.link_types:
                raise RecordingError(f"the {self.container} file is cut off in its header") from None
            self._counts["cut_off_frames"] += 1
        except struct.error:
            raise _create_damage_error("a record is shorter than its fields") from None

    def _read_exactly(self, size: int) -> bytes:
        data = self._stream.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _read_frame(self, size: int, original_size: int) -> bytes:
        if size > _MAX_FRAME_SIZE:
            raise _create_damage_error(f"a frame has a length of {size:,} bytes")
        data = self._read_exactly(size)
        if size < original_size:
            self._counts["frames_cut_by_snap_length"] += 1
        return data

    def _read_record_headers(self, size: int) -> Iterator[bytes]:
        read = self._stream.read
        while header := read(size):
            if len(header) < size:
                raise EOFError
            yield header

    def _declare_interface(self, number: int, link_type: int) -> Interface:
        self.link_types[link_type] = None
        return Interface(number, link_type)

    def _read_pcap(self) -> Iterator[CaptureRecord]:
        header = self._header + self._read_exactly(_PCAP_HEADER_SIZE - len(self._header))
        byte_order = ">" if header[0] == 0xA1 else "<"
        magic, link_type = struct.unpack(f"{byte_order}I16xI", header)
        interface = self._declare_interface(0, link_type & _PCAP_LINK_TYPE_MASK)
        fraction_ns = 1 if magic == _PCAP_NANOSECOND_MAGIC else 1000
        record_format = struct.Struct(f"{byte_order}IIII")
        for record_header in self._read_record_headers(record_format.size):
            seconds, fraction, size, original_size = record_format.unpack(record_header)
            yield interface, seconds * _NS_PER_S + fraction * fraction_ns, self._read_frame(size, original_size)

    def _read_btsnoop(self) -> Iterator[CaptureRecord]:
        header = self._header + self._read_exactly(_BTSNOOP_HEADER_SIZE - len(self._header))
        data_link = int.from_bytes(header[-4:])
        if data_link not in _BTSNOOP_LINK_TYPES:
            supported = ", ".join(map(str, _BTSNOOP_LINK_TYPES))
            raise RecordingError(f"btsnoop link type {data_link} is not supported; the supported ones are {supported}")
        interface = self._declare_interface(0, _BTSNOOP_LINK_TYPES[data_link])
        for record_header in self._read_record_headers(_BTSNOOP_RECORD.size):
            original_size, size, flags, time_us = _BTSNOOP_RECORD.unpack(record_header)
            data = self._read_frame(size, original_size)
            if data_link == _BTSNOOP_MONITOR:
                data = flags + data  # the adapter's index and the opcode, as in pcap's pseudo-header
            elif data_link == _BTSNOOP_UNENCAPSULATED:
                data = b"\x04" + data if flags[-1] & _BTSNOOP_EVENT_FLAGS == _BTSNOOP_EVENT_FLAGS else b""
            yield interface, (time_us - _BTSNOOP_UNIX_EPOCH_US) * 1000, data

    def _read_pcapng(self) -> Iterator[CaptureRecord]:
        start = self._header
        read = self._stream.read
        while start:  # one section
            byte_order = _BYTE_ORDERS.get(start[8:])
            if byte_order is None:
                raise _create_damage_error("a section has no byte-order mark")
            descriptions: list[_InterfaceDescription] = []
            unpack_start = struct.Struct(f"{byte_order}II").unpack_from
            unpack_enhanced = struct.Struct(f"{byte_order}8xIIIII").unpack_from
            unpack_obsolete = struct.Struct(f"{byte_order}8xH2xIIII").unpack_from
            self._read_block(start, unpack_start(start)[1])
            while start := read(_BLOCK_START_SIZE):
                if len(start) < _BLOCK_START_SIZE:
                    raise EOFError
                block_type, block_size = unpack_start(start)
                if block_type == _SECTION_BLOCK:
                    break
                block = self._read_block(start, block_size)
                if block_type in (_ENHANCED_PACKET_BLOCK, _OBSOLETE_PACKET_BLOCK):
                    unpack = unpack_enhanced if block_type == _ENHANCED_PACKET_BLOCK else unpack_obsolete
                    number, high_ticks, low_ticks, size, original_size = unpack(block)
                    if number >= len(descriptions) or size > block_size - 32:
                        raise _create_damage_error("a frame has an undeclared interface, or exceeds its block")
                    if size < original_size:
                        self._counts["frames_cut_by_snap_length"] += 1
                    interface, ticks_per_s, time_offset_ns = descriptions[number]
                    time_ns = (high_ticks << 32 | low_ticks) * _NS_PER_S // ticks_per_s + time_offset_ns
                    yield interface, time_ns, block[28 : 28 + size]
                elif block_type == _SIMPLE_PACKET_BLOCK and descriptions:
                    (original_size,) = struct.unpack_from(f"{byte_order}8xI", block)
                    yield descriptions[0].interface, None, block[12:-4][:original_size]
                elif block_type == _INTERFACE_BLOCK:
                    descriptions.append(self._parse_interface_block(block, byte_order, len(descriptions)))

    def _read_block(self, start: bytes, size: int) -> bytes:
        """Return the whole pcapng block of `size` bytes that begins with `start`."""
        if not _BLOCK_START_SIZE <= size <= _MAX_BLOCK_SIZE:
            raise _create_damage_error(f"a block has a length of {size:,} bytes")
        block = start + self._stream.read(size - _BLOCK_START_SIZE)
        if len(block) < size:
            raise EOFError
        if block[-4:] != start[4:8]:
            raise _create_damage_error("the two lengths of a block differ")
        return block

    def _parse_interface_block(self, block: bytes, byte_order: str, number: int) -> _InterfaceDescription:
        if number == _MAX_INTERFACE_COUNT:
            raise RecordingError(f"a section has more than the limit of {_MAX_INTERFACE_COUNT} interfaces")
        (link_type,) = struct.unpack_from(f"{byte_order}8xH", block)
        ticks_per_s = 10**6
        time_offset_s = 0
        offset = 16
        while offset < len(block) - 4:
            code, size = struct.unpack_from(f"{byte_order}HH", block, offset)
            if code == _RESOLUTION_OPTION:
                (resolution,) = struct.unpack_from("B", block, offset + 4)
                ticks_per_s = (2 if resolution & 0x80 else 10) ** (resolution & 0x7F)
            elif code == _TIME_OFFSET_OPTION:
                (time_offset_s,) = struct.unpack_from(f"{byte_order}q", block, offset + 4)
            offset += 4 + size + -size % 4
        return _InterfaceDescription(self._declare_interface(number, link_type), ticks_per_s, time_offset_s * _NS_PER_S)


def _create_damage_error(cause: str) -> RecordingError:
    return RecordingError(f"the file is damaged ({cause})")
