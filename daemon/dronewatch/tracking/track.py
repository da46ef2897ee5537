"""The state of one open alert."""

import math
import uuid
from dataclasses import dataclass, field, replace
from typing import get_args

from dronewatch.messages import Identity, Level, Sensor
from dronewatch.results import Detection
from dronewatch.tracking.aircraft import Aircraft
from dronewatch.tracking.merged_identity import COUNTER_FIELDS
from dronewatch.tracking.observation import Observation

OCUSYNC_LABEL = "dji_ocusync"
UNKNOWN_LINK_LABEL = "unknown_link"
# An open alert is repeated at this interval, so that a late subscriber receives it.
UPDATE_INTERVAL_S = 2.0

_SENSORS: tuple[Sensor, ...] = get_args(Sensor)
# A broadcast can change ten times a second. Its changes are published at the mean interval at which a position is
# due, with credit for the first few messages of an aircraft and for jitter.
_CHANGE_INTERVAL_S = 1.0
_CHANGE_CREDIT_S = 3.0
# An alert that is about to end keeps its positions, so that its `end` message has them.
_MIN_REMAINING_S = 1.0
_CLEARED_COUNTERS = dict.fromkeys(COUNTER_FIELDS)


def is_unknown_link(detection: Detection) -> bool:
    return detection.label == UNKNOWN_LINK_LABEL


@dataclass(eq=False)
class Track:
    """The latest observation of an RF link, of audio, or of both. Times are node time."""

    rf: Observation | None = None
    audio: Observation | None = None  # a fused detection is stored here
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    aircraft: Aircraft | None = None  # set once a frame has been decoded; `rf` is then its reference observation
    # The last observation on each channel that the link has left, oldest first.
    earlier_channels: list[Observation] = field(default_factory=list)
    is_known: bool = False
    related_id: str | None = None  # of the known aircraft's track to which it is attributed
    partner_id: str | None = None  # of the track of its aircraft's other OcuSync link
    deferred_until_s: float = -math.inf  # it is not confirmed before this time
    last_published_s: float = 0.0
    next_change_s = -math.inf  # a changed identity is not published before this time
    due_s = -math.inf  # until this time, only a detection or another track can change or end the alert
    _published_state: object = None  # None until `new` is published
    _published_identity: object = None

    @property
    def observations(self) -> list[Observation]:
        return [observation for observation in (self.rf, self.audio) if observation]

    @property
    def primary_observation(self) -> Observation:
        """The observation that gives the alert its label and source."""
        observation = self.rf or self.audio
        assert observation is not None
        return observation

    @property
    def link(self) -> Observation | None:
        """The latest RF observation, except for frames with an address, which say nothing about other bursts."""
        return self.aircraft.link if self.aircraft else self.rf

    @property
    def label(self) -> str:
        return self.aircraft.label if self.aircraft else self.primary_observation.detection.label

    @property
    def identity(self) -> Identity | None:
        return self.aircraft.identity.get_identity() if self.aircraft else None

    @property
    def reason(self) -> str:
        reasons = [observation.detection.reason for observation in self.observations]
        if self.aircraft:
            reasons[0] = self.aircraft.get_reason()
        return "; and ".join(reasons)

    @property
    def is_published(self) -> bool:
        return self._published_state is not None

    @property
    def sensors(self) -> list[Sensor]:
        used_sensors = {sensor for observation in self.observations for sensor in observation.detection.sensors}
        return [sensor for sensor in _SENSORS if sensor in used_sensors]

    @property
    def is_test(self) -> bool:
        return self.primary_observation.context.origin == "test"

    @property
    def has_unknown_link(self) -> bool:
        return self.rf is not None and is_unknown_link(self.rf.detection)

    @property
    def related_ids(self) -> list[str]:
        return [track_id for track_id in (self.related_id, self.partner_id) if track_id]

    def add_rf_observation(self, observation: Observation) -> None:
        """Renew the link. A detection without an association key inherits the previous key and reason."""
        detection = observation.detection
        if self.link and self.link.detection.association_key and not detection.association_key:
            previous = self.link.detection
            detection = replace(
                detection,
                transmitter_id=previous.transmitter_id,
                mode_id=previous.mode_id,
                instance_index=previous.instance_index,
                reason=previous.reason,
                frame=detection.frame if self.aircraft else previous.frame,
            )
        self.rf = observation._replace(detection=detection)
        if self.aircraft:
            self.aircraft.add_observation(self.rf, observation.time_s)
            self.rf = self.aircraft.reference

    def remove_rf_observation(self) -> None:
        self.rf = None
        self.aircraft = None
        self.related_id = None
        self.partner_id = None
        self.earlier_channels = []

    def has_rf(self, now_s: float) -> bool:
        """Return whether there is an RF observation that has not expired."""
        if self.aircraft:
            return now_s < self._get_expiry_s(self.aircraft)
        return self.rf is not None and not self.rf.has_expired(now_s)

    def get_level(self, now_s: float) -> Level:
        if self.is_test:
            return "confirmed"
        primary = self.primary_observation.detection
        is_deferred = now_s < self.deferred_until_s or (self.aircraft and self.aircraft.is_confirmation_deferred)
        if "rf" not in primary.sensors or self.related_id or is_deferred:
            return "possible"
        if self.audio:
            return "confirmed"
        is_aircraft_signal = primary.kind == "aircraft" and not is_unknown_link(primary)
        return (self.aircraft or primary).max_level if is_aircraft_signal else "possible"

    def prepare_publication(self, now_s: float, latest_s: float, *, is_repeating: bool) -> bool:
        """Return whether to publish the alert at `now_s`, and if so record it as published.

        `latest_s` is the latest time of any source. With `is_repeating`, an unchanged alert is published if it is due.
        """
        aircraft = self.aircraft
        if aircraft and aircraft.expiry_s - latest_s > _MIN_REMAINING_S:
            aircraft.identity.remove_expired_values(latest_s)
        identity = self.identity
        identity_values = identity and vars(identity) | _CLEARED_COUNTERS
        has_identity_changed = identity_values != self._published_identity
        state = (
            self.label,
            self.audio and (self.rf is None, self.audio.detection.label),
            identity and identity.serial,
            self.get_level(latest_s),
            self.is_known,
            self.related_ids,
        )
        is_published = (
            state != self._published_state
            or (has_identity_changed and latest_s >= self.next_change_s)
            or (is_repeating and now_s - self.last_published_s >= UPDATE_INTERVAL_S)
        )
        if is_published:
            self._published_state, self._published_identity = state, identity_values
            self.last_published_s = now_s
        self.due_s = -math.inf
        if aircraft and aircraft.address:
            if is_published and has_identity_changed:
                self.next_change_s = min(max(self.next_change_s, latest_s - _CHANGE_CREDIT_S), latest_s)
                self.next_change_s += _CHANGE_INTERVAL_S
            aircraft.has_changed = has_identity_changed and not is_published
            if self.audio is None:
                change_s = self.next_change_s if aircraft.has_changed else math.inf
                self.due_s = min(self.last_published_s + UPDATE_INTERVAL_S, self._get_expiry_s(aircraft), change_s)
        return is_published

    def _get_expiry_s(self, aircraft: Aircraft) -> float:
        """Only its serial number renews a known aircraft."""
        return aircraft.serial_expiry_s if self.is_known else aircraft.expiry_s
