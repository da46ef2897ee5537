"""Identification of known aircraft, and attribution of other tracks to them."""

from collections.abc import Iterable, Sequence

from dronewatch.decoders.dji_droneid import LABEL as DRONEID_LABEL
from dronewatch.decoders.dji_droneid import MANUFACTURER as DJI
from dronewatch.decoders.serial_numbers import find_product, is_valid_serial
from dronewatch.decoders.wifi_drone.decoder import LABEL as WIFI_DRONE_LABEL
from dronewatch.results import Detection
from dronewatch.tracking.aircraft import Aircraft, normalise_serial
from dronewatch.tracking.track import OCUSYNC_LABEL, Track, is_unknown_link

# A Remote ID transmitter sends its serial number at least every 3 s.
BASIC_ID_TIMEOUT_S = 3.2
# Video is detected in 0.1 s, but DroneID is sent only every 0.6 s. This leaves time for two frames.
_FIRST_FRAME_TIMEOUT_S = 1.5
_DJI_LABELS = (DRONEID_LABEL, OCUSYNC_LABEL)
# An aircraft that declares no type is taken for a multirotor.
_WINGED_TYPES = ("aeroplane", "glider", "hybrid lift")
_TYPES_WITHOUT_ROTORS = ("aeroplane", "glider")


class KnownAircraft:
    """Maintains `is_known` and `related_id` of tracks. An aircraft accounts for one track of each emission type.

    When an aircraft's track expires, the tracks attributed to it keep `related_id` until their next observation. So a
    link that stops with its aircraft ends as `possible`, and only one that outlasts the aircraft is confirmed.
    """

    def __init__(self, serials: Iterable[str]) -> None:
        self.set_serials(serials)
        self.track_count = 0  # of the known tracks
        self._aircraft: dict[Track, Aircraft] = {}  # those that have not expired
        self._assignments: dict[tuple[str, Track], Track] = {}  # (emission type, aircraft) -> the attributed track

    def set_serials(self, serials: Iterable[str]) -> None:
        self._serials = {normalise_serial(serial): serial.strip().upper() for serial in serials}
        self.has_serials = bool(self._serials)
        self.needs_update = True

    def clear(self) -> None:
        self.track_count = 0
        self._aircraft = {}
        self._assignments = {}

    def has_serial(self, normalised_serial: str | None) -> bool:
        return normalised_serial in self._serials

    def is_listed(self, detection: Detection) -> bool:
        """Return whether `detection` is a decoded frame with a listed serial number."""
        serial = detection.serial if self.has_serials else None
        return serial is not None and normalise_serial(serial) in self._serials

    def is_attributable(self, detection: Detection) -> bool:
        """Return whether a known aircraft is present, and could have caused `detection`."""
        has_emission_type = _get_emission_type(detection) is not None
        return has_emission_type and any(_can_emit(aircraft, detection) for aircraft in self._aircraft.values())

    def update_aircraft(self, tracks: Sequence[Track], now_s: float) -> None:
        """Mark the known tracks, and reassign the others if an aircraft has appeared or expired."""
        self.needs_update = False
        previous_aircraft = self._aircraft
        self._aircraft = {}
        self.track_count = 0
        for track in tracks:
            track.is_known = track.aircraft is not None and track.aircraft.serial in self._serials
            self.track_count += track.is_known
            if track.is_known and track.aircraft and track.has_rf(now_s):
                self._aircraft[track] = track.aircraft
        if previous_aircraft.keys() - self._aircraft.keys():
            # The links of the expired aircraft cannot be identified, so every link must be detected again.
            self._assignments = {}
        else:
            self._assignments = {
                (emission_type, owner): track
                for (emission_type, owner), track in self._assignments.items()
                if track in tracks
                and _get_track_emission_type(track) == emission_type
                and _can_emit(self._aircraft[owner], track.primary_observation.detection)
            }
        if self._aircraft.keys() - previous_aircraft.keys():
            for track in tracks:
                self._assign_aircraft(track)

    def update_track(self, track: Track, *, is_new_link: bool) -> None:
        """Set or clear `related_id` of a track that has just been observed."""
        if track in self._assignments.values():
            return
        if is_new_link or track.related_id or track.rf is None:  # a second link is not demoted when the first ends
            track.related_id = None
            self._assign_aircraft(track)
        if not is_new_link or track.rf is None or track.related_id or track.aircraft:
            return
        if timeout_s := self._get_first_frame_timeout_s(track.rf.detection):
            track.deferred_until_s = track.rf.time_s + timeout_s

    def _get_first_frame_timeout_s(self, detection: Detection) -> float:
        """Return how long an absent listed aircraft that could have caused `detection` needs to identify itself."""
        present_serials = {aircraft.serial for aircraft in self._aircraft.values()}
        absent_serials = [serial for key, serial in self._serials.items() if key not in present_serials]
        if detection.label == OCUSYNC_LABEL:
            return _FIRST_FRAME_TIMEOUT_S if absent_serials else 0.0
        # Only a Remote ID serial number shows its manufacturer.
        products = [find_product(serial) for serial in absent_serials if is_valid_serial(serial)]
        are_dji = [product is not None and product.manufacturer == DJI for product in products]
        if detection.label == DRONEID_LABEL:
            return _FIRST_FRAME_TIMEOUT_S if any(are_dji) else 0.0
        return 0.0 if all(are_dji) else BASIC_ID_TIMEOUT_S

    def _assign_aircraft(self, track: Track) -> None:
        """Attribute `track` to the first aircraft that could cause it, and has no track of the same emission type."""
        emission_type = _get_track_emission_type(track)
        if emission_type is None or track in self._assignments.values():
            return
        detection = track.primary_observation.detection
        for owner, aircraft in self._aircraft.items():
            if (emission_type, owner) not in self._assignments and _can_emit(aircraft, detection):
                self._assignments[emission_type, owner] = track
                track.related_id = owner.id
                return


def _can_emit(aircraft: Aircraft, detection: Detection) -> bool:
    """Return whether an aircraft of this manufacturer and type could cause `detection`, which has an emission type."""
    if "acoustic" in detection.sensors:
        aircraft_type = aircraft.identity.get_value("aircraft_type")
        if detection.label == "fixed_wing":
            return aircraft_type in _WINGED_TYPES
        return detection.label != "multirotor" or aircraft_type not in _TYPES_WITHOUT_ROTORS
    manufacturer = aircraft.identity.get_value("manufacturer")
    frame = detection.frame
    if aircraft.has_droneid or manufacturer == DJI:
        is_encrypted = frame is not None and frame.kind == "encrypted"
        return detection.label in _DJI_LABELS and not (is_encrypted and aircraft.has_droneid)
    if frame and frame.identity:  # a network's name shows its manufacturer
        return manufacturer is not None and frame.identity.manufacturer == manufacturer
    return detection.label not in _DJI_LABELS


def _get_emission_type(detection: Detection) -> str | None:
    """Return the type of emission that `detection` is, or None if it identifies an aircraft itself."""
    if "acoustic" in detection.sensors:
        return "audio"
    frame = detection.frame
    if frame and (frame.identity or frame.address) and (detection.label != WIFI_DRONE_LABEL or detection.serial):
        return None
    has_own_type = detection.label in _DJI_LABELS or is_unknown_link(detection)
    return f"{detection.label if has_own_type else 'link'} {detection.kind}"


def _get_track_emission_type(track: Track) -> str | None:
    aircraft = track.aircraft
    if track.is_test or (aircraft and (aircraft.label != WIFI_DRONE_LABEL or aircraft.serial or aircraft.is_shared)):
        return None
    return _get_emission_type(track.primary_observation.detection)
