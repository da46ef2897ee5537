"""Decompress a file or a pipe as it is read, and reject files whose bytes are not samples."""

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from dronewatch.errors import RecordingError, create_missing_extra_error

STDIN_NAME = "-"
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
SIGNATURE_BYTES = 512
_COMPRESSION_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08[\x00-\x1f]",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "Zstandard": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",  # pzstd starts with a skippable frame
}
CAPTURE_SIGNATURES = {
    "pcap": rb"(\xd4\xc3|\x4d\x3c)\xb2\xa1\x02\x00|\xa1\xb2(\xc3\xd4|\x3c\x4d)\x00\x02",
    "pcapng": rb"\n\r\r\n....(\x4d\x3c\x2b\x1a|\x1a\x2b\x3c\x4d)",
    "btsnoop": rb"btsnoop\x00",
}
_UNSUPPORTED_SIGNATURES = {
    "a packet capture and has no samples; name it in a [[packets]] table": b"|".join(CAPTURE_SIGNATURES.values()),
    "a ZIP, 7z, RAR or tar archive; extract the file first": rb"PK\x03\x04|7z\xbc\xaf\x27\x1c|Rar!\x1a\x07|.{257}ustar",
    "compressed with LZ4, lzip or LZMA; decompress the file first": rb"\x04\x22\x4d\x18|LZIP\x01|\x5d\x00\x00..\xff{8}",
    "a NumPy, MAT or HDF5 file; export the samples as raw IQ": rb"\x93NUMPY|MATLAB \d\.\d MAT|\x89HDF\r\n",
    "text; export the samples as raw IQ": rb"([^\n]{0,200}\n)?([-+(]?\d[-+\d.eEij)]*[,; \t\r\n]+){32}",
}
# Zstandard expands by up to 32,768 to 1, and its streaming decoder has no output limit: this bounds it at 32 MB.
_ZSTD_INPUT_BYTES = 1024
_READ_BUFFER_BYTES = 1 << 16


def detect_compression(header: bytes) -> str | None:
    """Return the name of the compression format of a file that starts with `header`, or None."""
    return _match_signature(_COMPRESSION_SIGNATURES, header)


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without a final .gz, .bz2, .xz or .zst."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def open_file_or_stdin(path: Path | None) -> io.BufferedReader:
    """Standard input gets a separate reader: Python aborts at exit if a thread is blocked in that of `sys.stdin`."""
    return io.BufferedReader(io.FileIO(path or sys.stdin.fileno(), closefd=path is not None), _READ_BUFFER_BYTES)


def open_decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Return a reader of the decompressed content of `file`, or `file` itself if it is not compressed."""
    compression = detect_compression(file.peek(SIGNATURE_BYTES))
    return _DECOMPRESSORS[compression](file) if compression else file


@contextmanager
def open_samples(open_file: Callable[[], io.BufferedReader]) -> Iterator[IO[bytes]]:
    """Yield the decompressed content of a file or pipe. Raise RecordingError if it is not raw samples."""
    with open_file() as file, open_decompressed(file) as stream:
        if problem := _match_signature(_UNSUPPORTED_SIGNATURES, stream.peek(SIGNATURE_BYTES)):
            raise RecordingError(f"the file is {problem}")
        yield stream


def _match_signature(signatures: dict[str, bytes], header: bytes) -> str | None:
    return next((name for name, pattern in signatures.items() if re.match(pattern, header, re.DOTALL)), None)


class _ZstdReader(io.RawIOBase):
    """Raises EOFError for a truncated frame, which zstandard's own reader treats as the end of the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._chunks = self._decompress_chunks(file)
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pending:
            self._pending = memoryview(next(self._chunks, b""))
        byte_count = min(len(buffer), len(self._pending))
        buffer[:byte_count] = self._pending[:byte_count]
        self._pending = self._pending[byte_count:]
        return byte_count

    @staticmethod
    def _decompress_chunks(file: IO[bytes]) -> Iterator[bytes]:
        try:
            import zstandard
        except ImportError:
            raise create_missing_extra_error("Zstandard decompression", "media") from None
        decoder = zstandard.ZstdDecompressor().decompressobj()
        data = file.read(_ZSTD_INPUT_BYTES)
        while data:
            if decoder.eof:
                decoder = zstandard.ZstdDecompressor().decompressobj()
            try:
                chunk = decoder.decompress(data)
            except zstandard.ZstdError as error:
                raise EOFError(str(error)) from None
            if chunk:
                yield chunk
            data = decoder.unused_data or file.read(_ZSTD_INPUT_BYTES)
        if not decoder.eof:
            raise EOFError("the last Zstandard frame is incomplete")


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "Zstandard": lambda file: io.BufferedReader(_ZstdReader(file)),
}
