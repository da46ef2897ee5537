"""Alerts and health as Cursor-on-Target XML."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from xml.etree.ElementTree import Element, SubElement, tostring

from dronewatch.messages import Alert, Health, Identity
from dronewatch.outputs.formatting import create_slug, describe_status, escape_control_characters

Position = tuple[float, float]  # latitude and longitude, in degrees

_UNKNOWN = 9999999.0  # CoT's value for an unknown height or error
_SENSOR_TYPE = "a-f-G-E-S"
_AIRCRAFT_TYPE = "a-u-A-M-H-Q"
_SIGNAL_TYPE = "b-m-p-s-s"
_SPOT_TYPE = "b-m-p-s-m"
_DELETE_TYPE = "t-x-d-d"
# The protocols whose altitudes are above the WGS 84 ellipsoid, as CoT's `hae` is.
_ELLIPSOID_PROTOCOLS = ("astm_f3411", "gb46750")
_EVENT_LIFETIME = timedelta(seconds=30)  # of the sensor's marker and of a delete event
# ATAK's icon_filters.xml has no icon for the signal type, so it names one from the "Google" icon set. A marker keeps
# its `usericon` when its type changes, so the aircraft must name its own MIL-STD-2525C symbol.
_ICON_PATHS = {
    _SIGNAL_TYPE: "f7f71666-8b28-4b57-9fbb-e38e61d33b79/Google/caution.png",
    _AIRCRAFT_TYPE: f"COT_MAPPING_2525C/a-u/{_AIRCRAFT_TYPE}",
}


def encode_events(message: Alert | Health, node_position: Position, radius_m: float) -> Iterator[bytes]:
    """Yield one XML document for each event. An alert with no position is at the node, with an error of `radius_m`."""
    if isinstance(message, Health):
        times = (message.time, message.time + _EVENT_LIFETIME)
        sensor = _create_event(f"dronewatch-{create_slug(message.node)}", _SENSOR_TYPE, times, node_position)
        _add_detail(sensor, message.node, message.status)
        events = [sensor]
    else:
        events = list(_create_markers(message, node_position, radius_m))
        if message.state == "end":
            events += [_create_delete_event(marker, node_position) for marker in events]
    for event in events:
        yield tostring(event, "utf-8", xml_declaration=True)


def _create_markers(alert: Alert, node_position: Position, radius_m: float) -> Iterator[Element]:
    identity = alert.identity or Identity()
    times = (alert.time, alert.expires)
    uid = f"dronewatch-{alert.id}"
    aircraft_id = identity.serial or identity.registration or identity.network_name
    callsign = " ".join(filter(None, [identity.model or identity.manufacturer, aircraft_id])) or alert.label
    callsign = callsign if alert.origin == "live" else f"{alert.origin.upper()} {callsign}"
    known_suffix = ", known" if alert.known else ""
    remarks = f"{alert.level}{known_suffix}, from {alert.node}: {alert.reason}"
    if identity.operator_id:
        remarks += f"; operator ID {identity.operator_id}"
    has_datum = identity.protocol in _ELLIPSOID_PROTOCOLS
    status = describe_status(identity)
    aircraft_callsign = f"{callsign} ({status})" if status else callsign
    aircraft_remarks = remarks + _describe_heights(identity, has_datum)
    if identity.latitude is None or identity.longitude is None:
        marker = _create_event(uid, _SIGNAL_TYPE, times, node_position, radius_m)
        _add_detail(marker, aircraft_callsign, aircraft_remarks)
    else:
        position = (identity.latitude, identity.longitude)
        altitude_m = identity.altitude_m if has_datum else None
        marker = _create_event(uid, _AIRCRAFT_TYPE, times, position, identity.position_accuracy_m, altitude_m)
        _add_track(_add_detail(marker, aircraft_callsign, aircraft_remarks), identity)
    yield marker
    for role, latitude, longitude, altitude_m in (
        ("operator", identity.operator_latitude, identity.operator_longitude, identity.operator_altitude_m),
        ("home", identity.home_latitude, identity.home_longitude, None),
    ):
        if latitude is not None and longitude is not None:
            altitude_m = altitude_m if has_datum else None
            marker = _create_event(f"{uid}-{role}", _SPOT_TYPE, times, (latitude, longitude), None, altitude_m)
            _add_detail(marker, f"{callsign} {role}", remarks)
            yield marker


def _describe_heights(identity: Identity, has_datum: bool) -> str:
    """These are also text, because `hae` is above the WGS 84 ellipsoid, and DroneID's datum is not known."""
    heights = (("height", identity.height_m), ("altitude", identity.altitude_m))
    text = ", ".join(f"{name} {value_m:z.0f} m" for name, value_m in heights if value_m is not None)
    return f"; reported {text}{'' if has_datum else ' (datum unknown)'}" if text else ""


def _add_track(detail: Element, identity: Identity) -> None:
    speed_m_s, course_deg = identity.speed_m_s, identity.direction_deg
    north_m_s, east_m_s = identity.speed_north_m_s, identity.speed_east_m_s
    if speed_m_s is None and north_m_s is not None and east_m_s is not None:
        speed_m_s = math.hypot(north_m_s, east_m_s)
        course_deg = math.degrees(math.atan2(east_m_s, north_m_s)) % 360 if speed_m_s else None
    if speed_m_s is not None:
        track = SubElement(detail, "track", speed=f"{speed_m_s:.2f}")
        if course_deg is not None:
            track.set("course", f"{course_deg:.1f}")


def _create_delete_event(marker: Element, position: Position) -> Element:
    """ATAK keeps a stale `a-` marker for 5 minutes. Its CotDeleteImporter needs all three attributes of `link`."""
    uid = marker.attrib["uid"]
    now = datetime.now(UTC)  # not the alert's time, which is stale after an outage
    event = _create_event(f"{uid}-delete", _DELETE_TYPE, (now, now + _EVENT_LIFETIME), position)
    detail = SubElement(event, "detail")
    SubElement(detail, "link", uid=uid, relation="none", type=marker.attrib["type"])
    SubElement(detail, "__forcedelete")
    return event


def _create_event(
    uid: str,
    event_type: str,
    times: tuple[datetime, datetime],
    position: Position,
    error_m: float | None = None,
    altitude_m: float | None = None,
) -> Element:
    start, stale = (f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}" for time in times)
    event = Element("event", version="2.0", uid=uid, type=event_type, time=start, start=start, stale=stale, how="m-g")
    latitude, longitude = position
    point = {"lat": latitude, "lon": longitude, "hae": altitude_m, "ce": error_m, "le": None}
    SubElement(event, "point", {name: f"{_UNKNOWN if value is None else value:.6f}" for name, value in point.items()})
    return event


def _add_detail(event: Element, callsign: str, remarks: str) -> Element:
    detail = SubElement(event, "detail")
    SubElement(detail, "contact", callsign=escape_control_characters(callsign))
    SubElement(detail, "remarks").text = escape_control_characters(remarks)
    if icon_path := _ICON_PATHS.get(event.attrib["type"]):
        SubElement(detail, "usericon", iconsetpath=icon_path)
    return detail
