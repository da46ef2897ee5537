"""Remote ID detections for the tests of tracking and outputs, made by the real encoders and decoders."""

from collections import Counter
from dataclasses import replace
from functools import cache
from operator import attrgetter

from dronewatch.decoders.registry import decode_packet
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.protocols import ble, ieee80211
from dronewatch.results import DEFAULT_HOLD_TIME_S, Packet, SourceContext
from dronewatch.sim import remote_id_frames as frames
from dronewatch.tracking.tracker import AlertTracker

CONTEXT = SourceContext("adapter", "live")
DJI_SERIAL = "1581F6N8A00000000001"  # an Air 3
MODULE_SERIAL = "1787F04BM00000000001"  # a BlueMark module
ADDRESSES = [f"c2:00:00:00:00:{index:02x}" for index in range(1, 5)]
MODULE = frames.AircraftState(serial=MODULE_SERIAL, latitude=51.5, longitude=0.1, operator_id="GBR-OP-1")


@cache
def load_decoders():
    return ModelRegistry().decoders


def decode_payload(link_type, payload, time_s, **packet_fields):
    signal = (
        ble.create_signal(None, rssi_dbm=-70) if link_type == "ble" else ieee80211.create_signal(2437e6, rssi_dbm=-60)
    )
    packet = replace(Packet(link_type, payload, time_s, signal), **packet_fields)
    return decode_packet(packet, load_decoders(), Counter())


def make_legacy_frame(time_s, message, address=ADDRESSES[0], **packet_fields):
    return decode_payload(ble.LINK_TYPE, frames.create_legacy_pdu(message, address=address), time_s, **packet_fields)


def make_beacon(time_s, messages, address=ADDRESSES[1], **packet_fields):
    element = frames.create_remote_id_element(frames.encode_pack(messages))
    payload = frames.create_beacon("RID", address, elements=element)
    return decode_payload(ieee80211.LINK_TYPE, payload, time_s, **packet_fields)


def make_pack(time_s, state=MODULE, address=ADDRESSES[1], **changes):
    """Return a beacon with every message of `state`, after applying `changes` to it."""
    return make_beacon(time_s, frames.encode_messages(replace(state, **changes)), address)


def make_network(time_s, ssid, address):
    return decode_payload(ieee80211.LINK_TYPE, frames.create_beacon(ssid, address), time_s)


def encode_basic_id(text, id_type, aircraft_type=2):
    return bytes([0x02, id_type << 4 | aircraft_type]) + text.encode().ljust(23, b"\0")


def track_detections(detections, known_serials=(), tracker=None):
    """Return each alert's messages, in the order of the alerts' starts. Time advances in ticks of 0.1 s."""
    tracker = tracker or AlertTracker("node", known_serials)
    messages = []
    pending = sorted(detections, key=attrgetter("offset_s"))[::-1]
    for tick in range(round(10 * (pending[0].offset_s + DEFAULT_HOLD_TIME_S)) + 3):
        while pending and pending[-1].offset_s <= tick / 10:
            messages += tracker.add_detection(pending.pop(), CONTEXT).alerts
        messages += tracker.advance_time(tick / 10)
    messages_by_id = {}
    for message in messages:
        messages_by_id.setdefault(message.id, []).append(message)
    for alert in messages_by_id.values():
        assert [message.state for message in alert] == ["new", *["update"] * (len(alert) - 2), "end"]
    return list(messages_by_id.values())


def make_remote_id_alert(**changes):
    """Return the `new` message of MODULE, after applying `changes` to it."""
    (alert,) = AlertTracker("node").add_detection(make_pack(0, **changes), CONTEXT).alerts
    return alert
