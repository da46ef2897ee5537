"""Translation of the exceptions of file readers."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from dronewatch.errors import RecordingError

_DECOMPRESSION_ERRORS = (EOFError, lzma.LZMAError, zlib.error)


@contextmanager
def translate_read_errors(name: str, *corrupt_file_errors: type[Exception]) -> Iterator[None]:
    """Convert any failure to read a file into a RecordingError that starts with `name`."""
    damage_errors: tuple[type[Exception], ...] = (*_DECOMPRESSION_ERRORS, *corrupt_file_errors)
    try:
        yield
    except (RecordingError, OSError) as error:
        raise RecordingError(f"{name}: {getattr(error, 'strerror', None) or error}") from None
    except damage_errors as error:
        cause = getattr(error, "error_string", None) or str(error).splitlines()[0].rstrip(":")
        raise RecordingError(f"{name}: the file is damaged or truncated ({cause})") from None
