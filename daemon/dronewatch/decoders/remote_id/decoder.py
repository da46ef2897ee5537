"""The `remote_id` decoder: one detection for each frame, whatever its transport and protocols."""

from contextlib import suppress
from functools import lru_cache

from dronewatch.decoders.base import PacketDecoder
from dronewatch.decoders.fields import IdentityFields, decode_text
from dronewatch.decoders.remote_id import dji_element, f3411, french, gb46750
from dronewatch.decoders.remote_id.transports import Broadcast, Content, extract_ble_broadcast, extract_wifi_broadcast
from dronewatch.decoders.reports import CACHE_SIZE, Report, create_detection, format_product, format_transmitter_id
from dronewatch.decoders.serial_numbers import find_product
from dronewatch.decoders.wifi_frames import remove_destination
from dronewatch.errors import MalformedPacketError
from dronewatch.messages import FrameKind, Identity
from dronewatch.protocols import ble, ieee80211
from dronewatch.results import DecodedFrame, Detection, Packet

LABEL = "remote_id"

_CONFIDENCE = 0.999
# Where a frame has several protocols, the value of a field comes from the first of these that has one.
_PROTOCOL_PRECEDENCE = (f3411.PROTOCOL, gb46750.PROTOCOL, french.PROTOCOL, dji_element.PROTOCOL)
_STATUS_CLAUSES: dict[str | None, str] = {
    "ground": "; it reports that it is on the ground",
    "emergency": "; it reports an emergency",
    "failure": "; it reports that its Remote ID system has failed",
}


def decode_packet(packet: Packet) -> Detection | None:
    if packet.link_type == ble.LINK_TYPE:
        broadcast = extract_ble_broadcast(packet.payload)
        return create_detection(_create_report(broadcast), packet) if broadcast else None
    broadcast = extract_wifi_broadcast(packet.payload)
    return create_detection(_create_report(broadcast), remove_destination(packet)) if broadcast else None


def format_reason(identity: Identity) -> str:
    """Return the reason for an alert. `identity` may be that of one frame, or merged from several."""
    sender = _format_sender(identity.manufacturer, identity.model, identity.serial, identity.registration)
    return f"a Remote ID broadcast from {sender}{_STATUS_CLAUSES.get(identity.status, '')}"


@lru_cache(CACHE_SIZE)
def _format_sender(manufacturer: str | None, model: str | None, serial: str | None, registration: str | None) -> str:
    product = find_product(serial) if serial else None
    if product and product.is_module:
        sender = f"an aircraft with {format_product(manufacturer, model, 'module')}"
    else:
        sender = format_product(manufacturer, model, "" if model else "aircraft")
    if serial:
        return f"{sender}, serial {serial}"
    return f"{sender}, ID {registration}" if registration else sender


@lru_cache(CACHE_SIZE)
def _create_report(broadcast: Broadcast) -> Report:
    transport, raw_address, ssid, contents = broadcast
    if len(contents) == 1:
        ((parser, payload),) = contents
        fields = parser(payload)
    else:
        payload = b"".join(content for _, content in contents)
        fields = _merge_contents(contents)
    serial = fields.get("serial")
    if serial and (product := find_product(serial)):
        fields["manufacturer"] = product.manufacturer
        if product.model:
            fields["model"] = product.model
    if network_name := decode_text(ssid):
        fields["network_name"] = network_name
    identity = Identity.model_validate(fields)
    kind: FrameKind = "flight" if "latitude" in fields else "serial" if serial else "unknown"
    address = raw_address.hex(":") or None
    frame = DecodedFrame(kind, identity, payload, fields["protocol"], transport, address)
    return Report(LABEL, frame, format_reason(identity), format_transmitter_id(serial, address), _CONFIDENCE)


def _merge_contents(contents: tuple[Content, ...]) -> IdentityFields:
    """Return the fields of all the well-formed `contents`, so that one faulty element does not hide an aircraft."""
    field_sets = []
    for parser, content in contents:
        with suppress(MalformedPacketError):
            field_sets.append(parser(content))
    if not field_sets:
        raise MalformedPacketError(f"all {len(contents)} elements are malformed")
    merged_fields: IdentityFields = {}
    for fields in sorted(field_sets, key=lambda fields: _PROTOCOL_PRECEDENCE.index(fields["protocol"])):
        merged_fields |= {name: value for name, value in fields.items() if merged_fields.get(name) is None}
    return merged_fields


DECODER = PacketDecoder(link_types=(ble.LINK_TYPE, ieee80211.LINK_TYPE), labels=(LABEL,), decode_packet=decode_packet)
