"""Association of decoded frames with aircraft: by serial number, or else by registration, or else by address."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from dronewatch.decoders.wifi_drone.decoder import LABEL as WIFI_DRONE_LABEL
from dronewatch.messages import Identity
from dronewatch.results import DecodedFrame
from dronewatch.tracking.aircraft import Aircraft, normalise_serial
from dronewatch.tracking.known_aircraft import BASIC_ID_TIMEOUT_S, KnownAircraft
from dronewatch.tracking.observation import Observation
from dronewatch.tracking.serial_limit import MAX_SERIAL_ALERTS, SHARED_REASON, SerialLimit, select_evicted_aircraft

REJECTED_FRAMES_KEY = "frames_beyond_the_limit_of_alerts"
# A drone's own network that also carries Remote ID does so at least once a second.
_NETWORK_TIMEOUT_S = 1.2
_MAX_TRANSMITTER_COUNT = 2048
_MAX_PENDING_COUNT = 256  # beyond this, the oldest transmitter stops waiting for its serial number
_EMPTY_IDENTITY = Identity()
# The types of key, from the least to the most specific.
_ADDRESS, _REGISTRATION, _SERIAL = range(3)

_Key = tuple[int, str]


class AlertCallbacks(NamedTuple):
    on_open: Callable[[Aircraft, Observation], None]
    on_identify: Callable[[], None]  # an aircraft with an alert has been given another key, or more frames
    on_end: Callable[[Aircraft, float], None]  # must call `remove_aircraft`


@dataclass(slots=True)
class _Transmitter:
    """One address. Its frames without an id belong to the aircraft that it identified last."""

    address: str
    key: _Key | None = None  # None while it waits for a serial number
    expiry_s: float = math.inf
    id_observation: Observation | None = None  # the latest frame that identified an aircraft by itself


class _PendingAircraft(NamedTuple):
    aircraft: Aircraft
    deadline_s: float


class FrameAssociation:
    """Finds the aircraft of a frame. Times are node time.

    A new address has no alert until it sends a serial number or a timeout expires, because that serial number may
    have an alert already, or be a known aircraft's.
    """

    def __init__(self, callbacks: AlertCallbacks, known_aircraft: KnownAircraft, counts: Counter[str]) -> None:
        self.next_deadline_s = math.inf  # not later than the time at which `release_pending` has work
        self._callbacks = callbacks
        self._known_aircraft = known_aircraft
        self._counts = counts
        self._serial_limit = SerialLimit()
        self._open_aircraft: dict[_Key | None, Aircraft] = {}
        self._shared_aircraft: Aircraft | None = None  # of the frames beyond the limit
        self._transmitters: OrderedDict[str, _Transmitter] = OrderedDict()  # by address, least recently received first
        self._pending: dict[str, _PendingAircraft] = {}  # by address, oldest first

    def add_frame(self, observation: Observation, frame: DecodedFrame, time_s: float) -> Aircraft:
        """Add `observation`, which has `frame` and `time_s`, and return its aircraft. That may have no alert yet."""
        detection, context = observation
        identity, address = frame.identity or _EMPTY_IDENTITY, frame.address
        serial_key = _create_serial_key(detection.transmitter_id, identity.serial) if identity.serial else None
        if address is None:
            key = serial_key or (_ADDRESS, detection.transmitter_id or detection.label)
            aircraft = self._find_aircraft(key, observation)
        else:
            transmitter = self._renew_transmitter(address, time_s, context.hold_time_s)
            # A registration in a message of its own may be followed by a serial number. In a pack it is the only id.
            if serial_key or (identity.registration and frame.kind == "flight"):
                aircraft = self._identify_transmitter(transmitter, serial_key, identity.registration, observation)
            elif transmitter.key:
                aircraft = self._find_bound_aircraft(transmitter, transmitter.key, identity.registration, observation)
            else:
                return self._add_pending_frame(address, observation)
        aircraft.add_observation(observation, time_s)
        return aircraft

    def release_pending(self, now_s: float) -> None:
        """Open the alerts of the addresses whose timeout has expired."""
        if now_s >= self.next_deadline_s:
            for address in [address for address, pending in self._pending.items() if now_s >= pending.deadline_s]:
                self._release_address(address)
            self.next_deadline_s = min((pending.deadline_s for pending in self._pending.values()), default=math.inf)

    def remove_aircraft(self, aircraft: Aircraft) -> None:
        """Remove an aircraft whose alert has ended."""
        if aircraft.is_shared:
            self._shared_aircraft = None
        else:
            del self._open_aircraft[aircraft.key]

    def _renew_transmitter(self, address: str, time_s: float, hold_time_s: float) -> _Transmitter:
        transmitter = self._transmitters.get(address)
        if transmitter is None or time_s >= transmitter.expiry_s:
            address_key = (_ADDRESS, address)
            transmitter = _Transmitter(address, address_key if address_key in self._open_aircraft else None)
            self._transmitters[address] = transmitter
            if len(self._transmitters) > _MAX_TRANSMITTER_COUNT:
                self._transmitters.popitem(last=False)
        self._transmitters.move_to_end(address)
        transmitter.expiry_s = time_s + hold_time_s
        return transmitter

    def _identify_transmitter(
        self, transmitter: _Transmitter, serial_key: _Key | None, registration: str | None, observation: Observation
    ) -> Aircraft:
        """Bind `transmitter` to the id in `observation`, and merge the aircraft that this shows to be the same."""
        previous_key, was_identified = transmitter.key, transmitter.id_observation is not None
        key = serial_key or self._resolve_registration(str(registration), transmitter, observation.time_s)
        transmitter.key = key
        if serial_key or key[0] == _REGISTRATION:
            transmitter.id_observation = observation
        elif key != previous_key:
            transmitter.id_observation = None
        registration_key = (_REGISTRATION, registration) if serial_key and registration else None
        if key == previous_key and registration_key not in self._open_aircraft:
            return self._open_aircraft.get(key) or self._find_aircraft(key, observation)

        earlier_keys = [previous_key] if previous_key and previous_key[0] < key[0] and not was_identified else []
        # Another address joins a known aircraft only with the serial number.
        may_merge = registration_key == previous_key or not self._known_aircraft.is_listed(observation.detection)
        if registration_key and may_merge and registration_key not in earlier_keys:
            earlier_keys.append(registration_key)
        earlier = [self._open_aircraft[other] for other in earlier_keys if other in self._open_aircraft]
        if pending := self._pending.pop(transmitter.address, None):
            earlier.append(pending.aircraft)
        return self._find_aircraft(key, observation, earlier)

    def _find_bound_aircraft(
        self, transmitter: _Transmitter, key: _Key, registration: str | None, observation: Observation
    ) -> Aircraft:
        """Return the aircraft of a frame that does not identify one by itself, from a transmitter with `key`."""
        aircraft = self._open_aircraft.get(key)
        if key[0] == _SERIAL:
            if aircraft and self._may_join(aircraft, transmitter, observation.time_s):
                return aircraft
            id_observation = transmitter.id_observation
            if aircraft is None and id_observation and not id_observation.has_expired(observation.time_s):
                rejected_aircraft = Aircraft(id_observation)
                rejected_aircraft.add_observation(id_observation, id_observation.time_s)
                return self._find_aircraft(key, observation, [rejected_aircraft])
            # The address has not sent the serial number for the hold time, so it does not wait for it again.
            transmitter.key, transmitter.id_observation = (_ADDRESS, transmitter.address), None
            return self._find_aircraft(transmitter.key, observation)
        if key[0] == _REGISTRATION and aircraft is None:  # it may have been merged into one with a serial number
            registration = registration or key[1]
        if not registration:
            return aircraft or self._find_aircraft(key, observation)
        transmitter.key = self._resolve_registration(registration, transmitter, observation.time_s)
        if transmitter.key != key:
            transmitter.id_observation = None
        return self._find_aircraft(transmitter.key, observation, [aircraft] if aircraft and key[0] == _ADDRESS else [])

    def _add_pending_frame(self, address: str, observation: Observation) -> Aircraft:
        if address not in self._pending and len(self._pending) == _MAX_PENDING_COUNT:
            self._release_address(next(iter(self._pending)))
        aircraft = self._pending[address].aircraft if address in self._pending else Aircraft(observation)
        aircraft.add_observation(observation, observation.time_s)
        may_be_known = self._known_aircraft.has_serials
        is_network = aircraft.label == WIFI_DRONE_LABEL
        if may_be_known and not is_network:
            aircraft.min_confirmation_s = aircraft.first_s + observation.hold_time_s
        deadline_s = aircraft.first_s + (_NETWORK_TIMEOUT_S if is_network and not may_be_known else BASIC_ID_TIMEOUT_S)
        self.next_deadline_s = min(self.next_deadline_s, deadline_s)
        self._pending[address] = _PendingAircraft(aircraft, deadline_s)
        return aircraft

    def _release_address(self, address: str) -> None:
        aircraft = self._pending.pop(address).aircraft
        transmitter = self._transmitters.get(address) or _Transmitter(address)
        if registration := aircraft.identity.get_value("registration"):
            transmitter.key = self._resolve_registration(registration, transmitter, aircraft.last_frame_s)
        else:
            transmitter.key = (_ADDRESS, address)
        found_aircraft = self._find_aircraft(transmitter.key, aircraft.reference, [aircraft])
        if found_aircraft.is_shared:
            found_aircraft.add_observation(aircraft.reference, aircraft.last_frame_s)

    def _resolve_registration(self, registration: str, transmitter: _Transmitter, time_s: float) -> _Key:
        """Return the key of the aircraft that has sent `registration` and a serial number, or else a key of its own."""
        key = (_REGISTRATION, registration)
        if key not in self._open_aircraft:
            for aircraft in self._open_aircraft.values():
                has_both_ids = aircraft.serial and aircraft.identity.get_value("registration") == registration
                if has_both_ids and aircraft.key and self._may_join(aircraft, transmitter, time_s):
                    return aircraft.key
        return key

    def _may_join(self, aircraft: Aircraft, transmitter: _Transmitter, time_s: float) -> bool:
        """A known aircraft takes a frame without a serial number only from an address that has just sent its own."""
        if not self._known_aircraft.has_serial(aircraft.serial):
            return True
        id_observation = transmitter.id_observation
        return transmitter.key == aircraft.key and id_observation is not None and not id_observation.has_expired(time_s)

    def _find_aircraft(self, key: _Key, observation: Observation, earlier: Sequence[Aircraft] = ()) -> Aircraft:
        """Return the aircraft with an alert for `key`, after merging `earlier` into it.

        Only the last of `earlier` may have no alert. The first is given `key` if that has no aircraft.
        """
        aircraft = self._open_aircraft.get(key)
        for other in earlier:
            if aircraft:
                aircraft.merge_aircraft(other)
                self._callbacks.on_identify()
                if other.key:
                    self._callbacks.on_end(other, observation.time_s)
            elif other.key:
                aircraft = self._open_aircraft[key] = self._open_aircraft.pop(other.key)
                aircraft.key = key
                self._callbacks.on_identify()
            else:
                return self._admit_aircraft(key, observation, other)
        return aircraft or self._admit_aircraft(key, observation, None)

    def _admit_aircraft(self, key: _Key, observation: Observation, aircraft: Aircraft | None) -> Aircraft:
        """Open an alert for `key`, which may end another. Beyond the limit, return the shared aircraft."""
        first_rejection_s = None
        known_aircraft = self._known_aircraft
        is_at_limit = len(self._open_aircraft) - known_aircraft.track_count >= MAX_SERIAL_ALERTS
        if is_at_limit and not known_aircraft.is_listed(observation.detection):
            first_rejection_s = self._serial_limit.record_rejection(key, observation)
            if first_rejection_s is None or not self._evict_aircraft(key, observation):
                self._counts[REJECTED_FRAMES_KEY] += 1
                if self._shared_aircraft is None:
                    self._shared_aircraft = Aircraft(observation, shared_reason=SHARED_REASON)
                    self._callbacks.on_open(self._shared_aircraft, observation)
                return self._shared_aircraft
        aircraft = self._open_aircraft[key] = aircraft or Aircraft(observation)
        aircraft.key = key
        if first_rejection_s is not None:
            aircraft.first_s = first_rejection_s
        self._callbacks.on_open(aircraft, observation)
        return aircraft

    def _evict_aircraft(self, key: _Key, observation: Observation) -> bool:
        """Return whether an alert has been ended in favour of `key`."""
        has_serial = self._known_aircraft.has_serial
        unlisted = [aircraft for aircraft in self._open_aircraft.values() if not has_serial(aircraft.serial)]
        evicted_aircraft = select_evicted_aircraft(observation, unlisted, has_serial=key[0] == _SERIAL)
        if evicted_aircraft:
            self._callbacks.on_end(evicted_aircraft, observation.time_s)
        return evicted_aircraft is not None


@lru_cache(_MAX_TRANSMITTER_COUNT)
def _create_serial_key(transmitter_id: str | None, serial: str) -> _Key:
    """Return `transmitter_id` as a key that is equal for every form of the serial number in it."""
    return _SERIAL, (transmitter_id or "").removesuffix(serial) + normalise_serial(serial)
