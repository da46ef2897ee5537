"""The exception hierarchy, and formatting of error messages. A message names the cause and, if any, the remedy."""

import re
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError
    from pydantic_core import ErrorDetails

# The entry in the context of an `extra_forbidden` error that lists the keys which the table accepts.
VALID_KEYS_CONTEXT = "valid_keys"
_MAX_REPORTED_ERRORS = 5


class DronewatchError(Exception):
    """The base class of every error that the user can correct."""


class InputError(DronewatchError, ValueError):
    """An invalid argument or array."""


class ConfigError(DronewatchError):
    """An invalid configuration file or link definition."""


class RecordingError(DronewatchError):
    """A recording that cannot be read."""


class DeviceError(DronewatchError):
    """A receiver or microphone that is absent, does not support the requested settings, or has stopped."""


class ModelError(DronewatchError):
    """A model bundle that is missing, damaged or trained on different features."""


class OutputError(DronewatchError):
    """An endpoint or file that cannot be opened for output."""


class OutputUnavailableError(OutputError):
    """An address or directory that is valid but currently unavailable. At boot it may not exist yet."""


class MalformedPacketError(Exception):
    """A packet claims to be a drone's, but is truncated or inconsistent."""


class ThreadStallError(Exception):
    """A thread that no longer responds. This is not a user error, and only a restart recovers from it."""


class PermanentDeliveryError(Exception):
    """An item whose delivery would fail again on every retry."""


def create_missing_extra_error(purpose: str, extra: str) -> RecordingError:
    """Return the error for a recording whose reader is in the optional dependency group `extra`."""
    return RecordingError(
        f"{purpose} needs the extra '{extra}'; in dronewatch's source directory, run `pip install '.[{extra}]'`"
    )


def escape_surrogates(text: str) -> str:
    """Return `text` as valid Unicode. Bytes of a file name that are not UTF-8 become escapes such as `\\xe9`."""
    return re.sub("[\udc80-\udcff]", lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)


def format_os_error(error: BaseException) -> str:
    """Return the operating system's description of `error`, or else its message, or else its class name."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def format_validation_error(error: "ValidationError") -> str:
    """Return the first few of pydantic's errors as one line."""
    return "; ".join(_format_error_details(details) for details in error.errors()[:_MAX_REPORTED_ERRORS])


def _format_error_details(details: "ErrorDetails") -> str:
    key = _format_location(details["loc"])
    if details["type"] == "extra_forbidden":
        return f"unknown key '{key}'{_format_key_hint(details)}"
    if details["type"] == "missing":
        return f"'{key}' is missing"
    if details["type"] == "list_type" and isinstance(details["input"], dict):
        return f"'{key}' must be a list; in TOML, write [[{key}]] with double brackets"
    message = details["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def _format_location(location: tuple[int | str, ...]) -> str:
    """Return a key path such as `rf[1].gain`, with indices that start at 1."""
    return "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)[1:]


def _format_key_hint(details: "ErrorDetails") -> str:
    """Return a suffix that names the valid key closest to an unknown one, or else all valid keys, if they are known."""
    valid_keys = sorted(details.get("ctx", {}).get(VALID_KEYS_CONTEXT, ()))
    if not valid_keys:
        return ""
    close_matches = get_close_matches(str(details["loc"][-1]).lower(), valid_keys, n=1)
    if close_matches:
        return f" (did you mean '{close_matches[0]}'?)"
    return f" (its table takes {', '.join(valid_keys)})"
