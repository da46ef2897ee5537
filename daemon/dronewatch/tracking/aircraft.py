"""What the decoded frames of one aircraft have shown, over all of its addresses, transports and sources."""

import math
import uuid
from collections.abc import Hashable

from dronewatch.decoders.dji_droneid import LABEL as DRONEID_LABEL
from dronewatch.decoders.remote_id.decoder import LABEL as REMOTE_ID_LABEL
from dronewatch.decoders.remote_id.decoder import format_reason
from dronewatch.decoders.serial_numbers import expand_serial
from dronewatch.decoders.wifi_drone.decoder import LABEL as WIFI_DRONE_LABEL
from dronewatch.messages import Level
from dronewatch.tracking.merged_identity import MergedIdentity
from dronewatch.tracking.observation import Observation

# The preference for the values of a label's frames. Any other label ranks between these two.
_LABEL_RANKS = {REMOTE_ID_LABEL: 2, WIFI_DRONE_LABEL: 0}
_DEFAULT_LABEL_RANK = 1
# An alert's source and signal follow one receiver, address and channel until that has had no frame for this long.
_REFERENCE_TIMEOUT_S = 3.0


def normalise_serial(serial: str) -> str:
    """Return a form of `serial` that is the same in Remote ID, in DroneID and in the configuration."""
    return expand_serial(serial.strip().upper())


class Aircraft:
    """Times are node time. With `shared_reason`, it stands for many aircraft, and has that reason and no identity."""

    def __init__(self, observation: Observation, *, shared_reason: str | None = None) -> None:
        self.id = uuid.uuid4().hex  # of its alert, unless it joins an existing one
        self.key: tuple[int, str] | None = None  # under which FrameAssociation finds it, once it has an alert
        self.identity = MergedIdentity()
        self.is_shared = shared_reason is not None
        self.label = observation.detection.label
        self.max_level: Level = "possible"
        self.serial: str | None = None  # normalised
        self.address: str | None = None  # of its latest frame that has one
        self.reference = observation  # gives the alert its source and signal
        self.link: Observation | None = None  # its latest observation without an address: a DroneID burst
        self.has_changed = False  # since it was last compared with the published alert
        self.first_s = observation.time_s
        self.last_frame_s = -math.inf
        self.expiry_s = -math.inf
        self.serial_expiry_s = -math.inf  # the hold time after its serial number was last decoded
        self.min_confirmation_s = -math.inf  # it is confirmed by its first frame at or after this time
        self._reason = shared_reason or observation.detection.reason
        self._reason_rank = (False, False, False)
        self._reference_key: Hashable = None
        self._reference_s = -math.inf

    @property
    def is_confirmation_deferred(self) -> bool:
        return self.serial is None and self.last_frame_s < self.min_confirmation_s

    @property
    def has_droneid(self) -> bool:
        """Whether it sends DroneID without encryption."""
        return self.link is not None and self.link.detection.label == DRONEID_LABEL

    def get_reason(self) -> str:
        identity = self.identity.get_identity()
        return format_reason(identity) if identity and self.label == REMOTE_ID_LABEL else self._reason

    def add_observation(self, observation: Observation, time_s: float) -> None:
        """Add a frame or an undecoded burst. This runs for every frame, so the caller passes `observation.time_s`."""
        detection, context = observation
        frame, signal = detection.frame, detection.signal
        expiry_s = time_s + context.hold_time_s * detection.hold_time_factor
        if expiry_s > self.expiry_s:
            self.expiry_s = expiry_s
        if frame and frame.address:
            self.address = frame.address
            reference_key: Hashable = (context.name, frame.address, signal and signal.center_hz)
        else:
            self.link = observation
            reference_key = context.name
        if reference_key == self._reference_key or time_s - self._reference_s >= _REFERENCE_TIMEOUT_S:
            self.reference, self._reference_key, self._reference_s = observation, reference_key, time_s
        if frame is None:
            return
        if time_s > self.last_frame_s:
            if self.last_frame_s < self.min_confirmation_s <= time_s:
                self.has_changed = True
            self.last_frame_s = time_s
        label_rank = _LABEL_RANKS.get(detection.label, _DEFAULT_LABEL_RANK)
        reason_rank = (label_rank > 0, detection.max_level == "confirmed", frame.kind == "flight")
        if reason_rank > self._reason_rank:
            self._raise_rank(detection.label, detection.reason, reason_rank)
        if self.is_shared or frame.identity is None:
            return
        if self.identity.add_frame(frame, label_rank, time_s, expiry_s):
            self.has_changed = True
        if frame.identity.serial:
            self.serial = self.serial or normalise_serial(frame.identity.serial)
            if expiry_s > self.serial_expiry_s:
                self.serial_expiry_s = expiry_s

    def merge_aircraft(self, other: "Aircraft") -> None:
        """Add what `other` has shown, whose frames have turned out to be this aircraft's."""
        self.identity.fill_values(other.identity)
        self.expiry_s = max(self.expiry_s, other.expiry_s)
        self.has_changed = True
        if other._reason_rank > self._reason_rank:
            self._raise_rank(other.label, other._reason, other._reason_rank)

    def _raise_rank(self, label: str, reason: str, rank: tuple[bool, bool, bool]) -> None:
        """The label changes only from `wifi_drone`, and the level and the reason only to better evidence."""
        _, is_confirmed, _ = self._reason_rank = rank
        self.has_changed = True
        if self.label == WIFI_DRONE_LABEL:
            self.label = label
        if is_confirmed:
            self.max_level = "confirmed"
        if label == self.label and not self.is_shared:
            self._reason = reason
