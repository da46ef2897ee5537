"""The encodings and derived values that the Remote ID protocols share."""

import math

from dronewatch.decoders.fields import IdentityFields, Position

HORIZONTAL_ACCURACIES_M = dict(enumerate((18520, 7408, 3704, 1852, 926, 555.6, 185.2, 92.6, 30, 10, 3, 1), start=1))
OPERATION_CATEGORIES = {1: "open", 2: "specific", 3: "certified"}
GROUND_STATUS = 1
AIRBORNE_STATUS = 2

_STATUS_NAMES = {GROUND_STATUS: "ground", AIRBORNE_STATUS: "airborne", 3: "emergency", 4: "failure"}
_IS_AIRBORNE_BY_STATUS = {GROUND_STATUS: False, AIRBORNE_STATUS: True}  # the other codes imply neither


def convert_altitude(raw_altitude: int, zero_m: int = -1000) -> float | None:
    """Return an altitude in metres from half metres above `zero_m`. A raw value of 0 means unknown."""
    return raw_altitude / 2 + zero_m if raw_altitude else None


def create_status_fields(status_code: int) -> IdentityFields:
    return {"status": _STATUS_NAMES.get(status_code), "airborne": _IS_AIRBORNE_BY_STATUS.get(status_code)}


def create_velocity_fields(speed_m_s: float | None, direction_deg: float | None) -> IdentityFields:
    """Return a horizontal velocity in polar and Cartesian form. A `direction_deg` above 360 means unknown."""
    direction_deg = None if direction_deg is None or direction_deg > 360 else direction_deg % 360
    north_m_s = east_m_s = None
    if speed_m_s == 0:
        north_m_s = east_m_s = 0.0
    elif speed_m_s is not None and direction_deg is not None:
        angle = math.radians(direction_deg)
        north_m_s = round(100 * speed_m_s * math.cos(angle)) / 100
        east_m_s = round(100 * speed_m_s * math.sin(angle)) / 100
    return {
        "speed_m_s": speed_m_s,
        "direction_deg": direction_deg,
        "speed_north_m_s": north_m_s,
        "speed_east_m_s": east_m_s,
    }


def create_station_fields(position: Position, altitude_m: float | None, *, is_takeoff_point: bool) -> IdentityFields:
    """Return the operator's position, or the home position if the transmitter knows only where it took off."""
    latitude, longitude = position
    if is_takeoff_point:
        return {"home_latitude": latitude, "home_longitude": longitude}
    return {"operator_latitude": latitude, "operator_longitude": longitude, "operator_altitude_m": altitude_m}
