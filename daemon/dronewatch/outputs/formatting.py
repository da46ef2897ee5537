"""Messages as lines of text, and a filter for messages that repeat earlier ones."""

import re
import zlib

from dronewatch.messages import Alert, Burst, Classified, Frame, Health, Identity, Message, RadioSignal, Window
from dronewatch.protocols import ble
from dronewatch.units import format_hz, format_seconds

_BLE_BANDWIDTH_HZ = ble.create_signal(None).bandwidth_hz
_STATUS_DESCRIPTIONS: dict[str | None, str] = {
    "ground": "on the ground",
    "emergency": "emergency",
    "failure": "Remote ID system has failed",
}


def describe_status(identity: Identity | None) -> str | None:
    """Return any state other than normal flight. `describeStatus` in the page's `formatting.js` is equivalent."""
    if identity is None:
        return None
    is_on_ground = identity.status is None and identity.airborne is False
    return _STATUS_DESCRIPTIONS.get("ground" if is_on_ground else identity.status)


def format_frequency(signal: RadioSignal) -> str:
    """A Bluetooth adapter reports no channel, so the centre of its signal is not a measurement."""
    is_any_ble_channel = signal.snr_db is None and signal.bandwidth_hz == _BLE_BANDWIDTH_HZ
    return "2.4 GHz (Bluetooth)" if is_any_ble_channel else format_hz(signal.center_hz, digits=6)


def format_message(message: Message) -> str:
    """Return one line. Control characters are escaped, because text can come from a file or from another node."""
    match message:
        case Alert():
            text = _format_alert(message)
        case Frame():
            text = _format_frame(message)
        case Burst():
            text = (
                f"burst  {message.family} at {format_hz(message.center_hz, digits=6)}, "
                f"{format_hz(message.bandwidth_hz, digits=3)} wide, {format_seconds(message.duration_s)}, "
                f"SNR {message.snr_db:.0f} dB"
            )
        case Classified():
            text = f"slice  {message.label} ({message.confidence:.2f})"
        case Window():
            text = f"window drone score {message.drone_score:.3f}"
        case Health():
            text = _format_health(message)
    return escape_control_characters(text)


def _format_alert(alert: Alert) -> str:
    text = f"{alert.state.upper():<6} {alert.label} ({alert.kind}, {alert.level})"
    if alert.rf:
        text += f" at {format_frequency(alert.rf)}"
        if alert.rf.snr_db is not None:
            text += f", SNR {alert.rf.snr_db:.0f} dB"
        elif alert.rf.rssi_dbm is not None:
            text += f", {alert.rf.rssi_dbm:.0f} dBm"
    if alert.state != "end":
        text += f": {alert.reason}"
    elif alert.identity and (name := alert.identity.serial or alert.identity.registration):
        text += f": {name}"
    status = describe_status(alert.identity)
    if status and status not in text:  # a Remote ID alert's reason states it
        text += f"; {status}"
    text += format_identity(alert.identity)
    if alert.known:
        text += " (known)"
    elif alert.related:
        text += f" ({_describe_relation(alert)})"
    return text


def _describe_relation(alert: Alert) -> str:
    """Return what a non-empty `related` means. `describeRelation` in the page's `formatting.js` is equivalent.

    A control link with one related alert may name either a known aircraft or a video link.
    """
    if alert.level == "possible" and (alert.kind == "aircraft" or len(alert.related) > 1):
        return "may be a known aircraft's"
    return "may share an aircraft with another alert"


def _format_frame(frame: Frame) -> str:
    identity = frame.identity or Identity()
    parts = [f"frame  {frame.kind}", identity.model or identity.manufacturer, identity.serial or identity.registration]
    if frame.transport:
        parts.append(f"{frame.protocol} in {frame.transport}" + (f" from {frame.address}" if frame.address else ""))
    if identity.sequence is not None:
        parts.append(f"number {identity.sequence}")
    return ", ".join(filter(None, [*parts, describe_status(identity)])) + format_identity(identity)


def _format_health(health: Health) -> str:
    source_states = [
        f"{source.source} {source.state}" + (f" ({source.error})" if source.error else "") for source in health.sources
    ]
    parts = [f"health {health.status}: {', '.join(source_states)}"]
    parts += [f"{output.output} failing ({output.error})" for output in health.outputs if output.error]
    parts += [f"ignoring {ignored.last_label} ({ignored.rule})" for ignored in health.ignored if ignored.active]
    return "; ".join([*parts, *health.warnings])


def format_identity(identity: Identity | None) -> str:
    """Return the positions, to about a metre, and what the operator has entered, as clauses to append."""
    if identity is None:
        return ""
    text = ""
    if identity.latitude is not None:
        text += f"; at {identity.latitude:.5f}, {identity.longitude:.5f}"
    if identity.height_m is not None:
        text += f"; {identity.height_m:z.0f} m up"
    if identity.operator_latitude is not None:
        text += f"; operator at {identity.operator_latitude:.5f}, {identity.operator_longitude:.5f}"
    elif identity.home_latitude is not None:
        text += f"; took off at {identity.home_latitude:.5f}, {identity.home_longitude:.5f}"
    if identity.operator_id:
        text += f"; operator ID {identity.operator_id}"
    if identity.description:
        text += f"; description '{identity.description}'"
    return text


class ChangeFilter:
    """Rejects an alert update or a health message that has no significant change from the previous one."""

    def __init__(self) -> None:
        self._alert_values: dict[str, tuple[object, ...]] = {}  # by the id of each open alert
        self._health_text: str | None = None

    def accept_message(self, message: Message) -> bool:
        """Record `message`, and return whether to show it."""
        if isinstance(message, Health):
            previous_text = self._health_text
            self._health_text = format_message(message)
            return self._health_text != previous_text
        if not isinstance(message, Alert):
            return True
        previous_values = self._alert_values.pop(message.id, None)
        if message.state == "end":
            return True
        self._alert_values[message.id] = _get_significant_values(message)
        return self._alert_values[message.id] != previous_values


def _get_significant_values(alert: Alert) -> tuple[object, ...]:
    serial = alert.identity.serial if alert.identity else None
    details = (serial, describe_status(alert.identity), format_identity(alert.identity))
    return alert.label, alert.sensors, alert.level, alert.known, alert.related, *details


def create_slug(name: str) -> str:
    """Return `name` in a form that is valid in a topic or an id. A checksum keeps altered names distinct."""
    safe_name = re.sub(r"[^A-Za-z0-9_-]+", "_", name)
    return name if safe_name == name else f"{safe_name.strip('_')}_{zlib.crc32(name.encode()):08x}"


def escape_control_characters(text: str) -> str:
    """Return `text` with every non-printable character written as a Python escape sequence."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
