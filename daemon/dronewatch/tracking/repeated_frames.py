"""A shortcut for the most frequent detection: a frame that its address has just sent already."""

from typing import NamedTuple

from dronewatch.results import DecodedFrame, Detection, SourceContext
from dronewatch.tracking.aircraft import Aircraft
from dronewatch.tracking.observation import Observation

# After this time a repeat is associated in full, which renews its signal and its positions. It is just under the
# interval at which a position is due.
_REPEAT_TIMEOUT_S = 0.95
_MAX_ADDRESS_COUNT = 1024


class _Entry(NamedTuple):
    frame: DecodedFrame
    context: SourceContext
    aircraft: Aircraft
    alert_id: str
    has_serial: bool
    timeout_offset_s: float  # source time


class RepeatedFrames:
    """Remembers the last frame of each address. A decoder returns the same object for a frame with equal contents."""

    def __init__(self) -> None:
        self._entries: dict[str | None, _Entry] = {}  # by address

    def clear(self) -> None:
        self._entries.clear()

    def remove_address(self, address: str | None) -> None:
        self._entries.pop(address, None)

    def add_frame(self, observation: Observation, frame: DecodedFrame, aircraft: Aircraft, alert_id: str) -> None:
        detection, context = observation
        if len(self._entries) >= _MAX_ADDRESS_COUNT:
            self._entries.clear()
        has_serial = bool(frame.identity and frame.identity.serial)
        timeout_offset_s = detection.offset_s + _REPEAT_TIMEOUT_S
        self._entries[frame.address] = _Entry(frame, context, aircraft, alert_id, has_serial, timeout_offset_s)

    def renew_alert(self, detection: Detection, frame: DecodedFrame, context: SourceContext) -> str | None:
        """If `frame` is a repeat, extend the hold time of its alert and return the alert's id."""
        entry = self._entries.get(frame.address)
        if entry is None or entry.frame is not frame:
            return None
        _, entry_context, aircraft, alert_id, has_serial, timeout_offset_s = entry
        if entry_context is not context or detection.offset_s >= timeout_offset_s:
            return None
        expiry_s = context.clock_offset_s + detection.offset_s + context.hold_time_s * detection.hold_time_factor
        if expiry_s > aircraft.expiry_s:
            aircraft.expiry_s = expiry_s
        if has_serial and expiry_s > aircraft.serial_expiry_s:
            aircraft.serial_expiry_s = expiry_s
        return alert_id
