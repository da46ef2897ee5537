"""One identity from the partial identities in an aircraft's frames. Times are node time."""

import math
from typing import Any

from dronewatch.messages import Identity
from dronewatch.results import DecodedFrame

_FLIGHT_FIELDS = frozenset({
    "sequence", "latitude", "longitude", "altitude_m", "pressure_altitude_m", "height_m", "height_reference",
    "speed_m_s", "direction_deg", "speed_north_m_s", "speed_east_m_s", "speed_up_m_s", "yaw_deg", "motors_on",
    "airborne", "status", "position_accuracy_m", "position_time_s", "phone_time",
})  # fmt: skip
# The groups of fields that expire together, by the field whose presence in a frame renews them.
_EXPIRING_GROUPS = {
    "latitude": _FLIGHT_FIELDS,
    "operator_latitude": frozenset({"operator_latitude", "operator_longitude", "operator_altitude_m"}),
    "home_latitude": frozenset({"home_latitude", "home_longitude"}),
}
_EXPIRING_FIELDS = frozenset[str]().union(*_EXPIRING_GROUPS.values())
# An aircraft can send several values of these in turn, so the first one is kept.
_WRITE_ONCE_FIELDS = frozenset({"serial", "registration", "network_name", "protocol"})
# These change in every frame, so a change of them alone is not published.
COUNTER_FIELDS = frozenset({"sequence", "phone_time", "position_time_s"})
# Positions are due every second. The lag between two transports or protocols is below this, and a fade is above it.
_MAX_POSITION_LAG_S = 3.0
_SECONDS_PER_HOUR = 3600
_EMPTY_VALUES = vars(Identity())


class _ProtocolValues:
    """The latest value of each field, from the frames of one protocol."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.values: dict[str, Any] = _EMPTY_VALUES.copy()
        self.flight_s = -math.inf  # of the last frame with flight fields
        self._expiry_times_s: dict[str, float] = {}  # by the key in _EXPIRING_GROUPS
        self.last_identity: Identity | None = None

    def add_identity(self, identity: Identity, time_s: float, expiry_s: float) -> bool:
        """Return whether a field has changed that is not in COUNTER_FIELDS.

        A frame that declares a field unknown erases only a field that expires.
        """
        names = identity.model_fields_set
        is_repeat = identity is self.last_identity
        self.last_identity = identity
        if "latitude" in names:
            if is_repeat or not self._is_superseded(identity, time_s):
                self.flight_s = time_s
            else:
                names = names - _FLIGHT_FIELDS
                self.last_identity = None
        for name in _EXPIRING_GROUPS:
            if name in names:
                self._expiry_times_s[name] = expiry_s
        if is_repeat:
            return False
        has_changed = False
        values, new_values = self.values, identity.__dict__
        for name in [name for name in names if new_values[name] != values[name]]:
            is_kept = values[name] is not None and (new_values[name] is None or name in _WRITE_ONCE_FIELDS)
            if name in _EXPIRING_FIELDS or not is_kept:
                values[name] = new_values[name]
                has_changed = has_changed or name not in COUNTER_FIELDS
        return has_changed

    def fill_values(self, other: "_ProtocolValues") -> None:
        """Copy from `other` the fields that this has not received."""
        names = {name for name, value in self.values.items() if value is None} - _EXPIRING_FIELDS
        if self.flight_s == -math.inf:
            self.flight_s = other.flight_s
        for group_name in other._expiry_times_s.keys() - self._expiry_times_s.keys():
            names |= _EXPIRING_GROUPS[group_name]
            self._expiry_times_s[group_name] = other._expiry_times_s[group_name]
        self.values.update({name: other.values[name] for name in names})

    def remove_expired_values(self, now_s: float) -> bool:
        """Return whether any value has expired."""
        group_names = [name for name, expiry_s in self._expiry_times_s.items() if now_s >= expiry_s]
        for group_name in group_names:
            del self._expiry_times_s[group_name]
            self.values.update(dict.fromkeys(_EXPIRING_GROUPS[group_name]))
            self.last_identity = None
        return bool(group_names)

    def _is_superseded(self, identity: Identity, time_s: float) -> bool:
        """Return whether another transport has just delivered a later position than that of `identity`."""
        latest_s, new_s = self.values["position_time_s"], identity.position_time_s
        if latest_s is None or new_s is None or time_s - self.flight_s > _MAX_POSITION_LAG_S:
            return False
        return bool(0 < (latest_s - new_s) % _SECONDS_PER_HOUR <= _MAX_POSITION_LAG_S)


class MergedIdentity:
    """Protocols differ in units, datums and names, so their values are kept apart and the highest rank is preferred."""

    def __init__(self) -> None:
        self._protocols: dict[str, _ProtocolValues] = {}  # by descending rank
        self._identity: Identity | None = None  # the cached result

    def add_frame(self, frame: DecodedFrame, rank: int, time_s: float, expiry_s: float) -> bool:
        """Merge the identity of `frame`, and return whether that may have changed a field not in COUNTER_FIELDS."""
        if frame.identity is None:
            return False
        protocol = self._protocols.get(frame.protocol) or self._add_protocol(frame.protocol, rank)
        self._identity = None
        return protocol.add_identity(frame.identity, time_s, expiry_s)

    def fill_values(self, other: "MergedIdentity") -> None:
        """Copy from `other` the fields that this has not received."""
        for name, other_protocol in other._protocols.items():
            protocol = self._protocols.get(name) or self._add_protocol(name, other_protocol.rank)
            protocol.fill_values(other_protocol)
        self._identity = None

    def remove_expired_values(self, now_s: float) -> None:
        for protocol in self._protocols.values():
            if protocol.remove_expired_values(now_s):
                self._identity = None

    def get_value(self, name: str) -> Any:
        """Return a field that does not expire, without building the identity."""
        for protocol in self._protocols.values():
            if protocol.values[name] is not None:
                return protocol.values[name]
        return None

    def get_identity(self) -> Identity | None:
        if self._identity is None and self._protocols:
            values = self._merge_protocols()
            received = next(iter(self._protocols.values())).last_identity
            self._identity = received if received and vars(received) == values else Identity.model_validate(values)
        return self._identity

    def _add_protocol(self, name: str, rank: int) -> _ProtocolValues:
        self._protocols[name] = _ProtocolValues(rank)
        self._protocols = dict(sorted(self._protocols.items(), key=lambda item: -item[1].rank))
        return self._protocols[name]

    def _merge_protocols(self) -> dict[str, Any]:
        """The flight fields and `protocol` are from the first protocol with a current position, if there is one."""
        protocols = list(self._protocols.values())
        if len(protocols) == 1:
            return protocols[0].values
        values = {name: self.get_value(name) for name in _EMPTY_VALUES}
        oldest_s = max(protocol.flight_s for protocol in protocols) - _MAX_POSITION_LAG_S
        preferred = max(protocols, key=lambda item: (item.flight_s >= oldest_s, item.values["latitude"] is not None))
        return values | {name: preferred.values[name] for name in (*_FLIGHT_FIELDS, "protocol")}
