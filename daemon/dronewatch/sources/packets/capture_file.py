"""A pcap, pcapng or btsnoop file, as a packet source."""

import select
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain
from os import PathLike, fsdecode
from pathlib import Path

from dronewatch.errors import RecordingError, escape_surrogates
from dronewatch.messages import Origin
from dronewatch.results import Packet
from dronewatch.sources.base import PacketBatch, PacketSource
from dronewatch.sources.formats.compression import (
    SIGNATURE_BYTES,
    STDIN_NAME,
    open_decompressed,
    open_file_or_stdin,
    strip_compression_suffix,
)
from dronewatch.sources.formats.read_errors import translate_read_errors
from dronewatch.sources.packets.containers import CaptureRecord, ContainerReader, Interface, detect_container
from dronewatch.sources.packets.link_types import LINK_FORMATS, Converter, create_converter, create_unsupported_error
from dronewatch.sources.packets.timeline import InterfaceClock, Timeline

_SUFFIXES = (".pcap", ".pcapng", ".btsnoop")
_BATCH_FRAME_COUNT = 500
# A pcapng may declare an interface at any point. It is refused if this many frames precede a supported one.
_MAX_LEADING_UNSUPPORTED_FRAMES = 10_000
_LOOP_GAP_S = 1.0  # between two passes, so that a file of one frame repeats at Remote ID's rate
_MAX_UNIX_TIME_NS = (1 << 32) * 10**9  # the limit of a pcap, in which evidence is stored


class NotCaptureError(RecordingError):
    """A file or pipe whose content is not pcap, pcapng or btsnoop."""


def has_capture_suffix(path: Path) -> bool:
    return strip_compression_suffix(path).suffix.lower() in _SUFFIXES


def has_capture_signature(path: Path) -> bool:
    """Return whether `path` is a regular file whose content, after any decompression, starts like a capture."""
    with suppress(RecordingError), translate_read_errors(path.name):  # the file's reader reports the error
        if path.is_file():
            with path.open("rb") as file, open_decompressed(file) as stream:
                return detect_container(stream.peek(SIGNATURE_BYTES)) is not None
    return False


class CaptureFile(PacketSource):
    """Streams a file, which may be compressed, in constant memory. The path "-" is standard input.

    The constructor reads the header of a regular file. That of a pipe is read by `read_header`, or else on first use.
    """

    origin: Origin = "replay"
    duration_s: float | None = None  # it is not known before the last frame

    def __init__(self, path: str | PathLike[str], *, loop: bool = False) -> None:
        file_name = fsdecode(path)
        super().__init__(escape_surrogates(file_name), link_types=())
        self.description = "packet capture"
        self._path = None if file_name == STDIN_NAME else Path(file_name)
        self._resources = ExitStack()
        self._records: Iterator[CaptureRecord] | None = None  # the rest of the open stream
        self._pipe_descriptor: int | None = None
        with translate_read_errors(self.name):
            if "\0" in file_name:
                raise RecordingError("a file name cannot contain a NUL character")
            self._is_pipe = self._path is None or self._path.is_fifo() or self._path.is_char_device()
        self._is_looping = loop and not self._is_pipe
        if not self._is_pipe:
            with closing(self):
                self.read_header()
            self.counts.clear()

    def read_header(self) -> Iterator[CaptureRecord]:
        """Open the stream unless it is open, set `description` and `link_types`, and return the stream's records."""
        if self._records is not None:
            return self._records
        with ExitStack() as resources:
            with translate_read_errors(self.name):
                file = resources.enter_context(open_file_or_stdin(self._path))
                self._pipe_descriptor = file.fileno() if self._is_pipe else None
                reader = ContainerReader(resources.enter_context(open_decompressed(file)), self.counts)
            if reader.container is None:
                cause = "the file is empty, and so" if reader.is_empty else "the content is"
                raise NotCaptureError(f"{self.name}: {cause} not a pcap, pcapng or btsnoop capture")
            with translate_read_errors(self.name):
                self._records = _skip_to_supported_interface(reader, self.counts)
            self._resources = resources.pop_all()
        formats = [LINK_FORMATS[link_type] for link_type in reader.link_types if link_type in LINK_FORMATS]
        self.link_types = {link_format.packet_link_type for link_format in formats}
        self.description = ", ".join([reader.container, *(link_format.name for link_format in formats)])
        return self._records

    def read_batches(self) -> Iterator[PacketBatch]:
        """Yield the packets as fast as they can be read. Source time continues through repetitions when looping."""
        start_s = 0.0
        while True:
            with closing(self):
                records = self.read_header()
                with translate_read_errors(self.name):
                    end_s = yield from self._convert_records(records, start_s)
            if not self._is_looping:
                return
            start_s = end_s + _LOOP_GAP_S

    def close(self) -> None:
        self._records = None
        self._resources.close()

    def _convert_records(self, records: Iterator[CaptureRecord], start_s: float) -> Generator[PacketBatch, None, float]:
        """Yield the batches of one pass, also before an error is raised, and return the time of its last frame."""
        timeline = Timeline(start_s, self.counts)
        interfaces: dict[Interface, tuple[InterfaceClock, Converter]] = {}
        previous_interface = None
        packets: list[Packet] = []
        pipe_descriptor = self._pipe_descriptor
        frame_count = 0
        offset_s = start_s
        try:
            for interface, time_ns, data in records:
                if interface is not previous_interface:
                    if interface not in interfaces:
                        converter = create_converter(interface.link_type, self.counts)
                        interfaces[interface] = InterfaceClock(timeline), converter
                    clock, convert = interfaces[interface]
                    previous_interface = interface
                offset_s = clock.advance_time(time_ns)
                unix_time_s = time_ns / 1e9 if time_ns is not None and 0 <= time_ns < _MAX_UNIX_TIME_NS else None
                packets += convert(data, offset_s, unix_time_s)
                frame_count += 1
                if frame_count == _BATCH_FRAME_COUNT or (pipe_descriptor is not None and _is_empty(pipe_descriptor)):
                    yield PacketBatch(packets, offset_s)
                    packets = []
                    frame_count = 0
        except Exception:
            yield PacketBatch(packets, offset_s)
            raise
        yield PacketBatch(packets, offset_s)
        return offset_s


def _is_empty(pipe_descriptor: int) -> bool:
    """Return whether the next read may block."""
    readable_descriptors, _, _ = select.select([pipe_descriptor], [], [], 0)
    return not readable_descriptors


def _skip_to_supported_interface(reader: ContainerReader, counts: Counter[str]) -> Iterator[CaptureRecord]:
    """Return the records, from the first one by which a supported interface has been declared."""
    records = reader.read_records()
    for _, record in zip(range(_MAX_LEADING_UNSUPPORTED_FRAMES), records, strict=False):
        if not LINK_FORMATS.keys().isdisjoint(reader.link_types):
            return chain([record], records)
        if reader.container != "pcapng":
            break
        counts["frames_of_unsupported_link_types"] += 1
    if LINK_FORMATS.keys().isdisjoint(reader.link_types):
        raise create_unsupported_error(reader.link_types)
    return records
