"""The part of a detection that depends only on a frame's contents. Most frames repeat, so decoders cache it."""

from typing import NamedTuple

from dronewatch.messages import Kind, Level
from dronewatch.results import DecodedFrame, Detection, Packet

# The entries of each cache: several for each of the transmitters that a node can track at once.
CACHE_SIZE = 1024


class Report(NamedTuple):
    label: str
    frame: DecodedFrame
    reason: str
    transmitter_id: str
    confidence: float
    kind: Kind = "aircraft"
    max_level: Level = "confirmed"


def create_detection(report: Report, packet: Packet) -> Detection:
    """Return the detection for one reception of the frame that `report` describes."""
    label, frame, reason, transmitter_id, confidence, kind, max_level = report
    return Detection(
        label,
        kind,
        ("rf",),
        confidence,
        reason,
        packet.offset_s,
        packet.signal,
        frame=frame,
        packet=packet,
        spans=(packet.span,) if packet.span else (),
        transmitter_id=transmitter_id,
        max_level=max_level,
    )


def format_transmitter_id(serial: str | None, address: str | None) -> str:
    return f"serial {serial}" if serial else f"address {address or 'not given'}"


def format_product(manufacturer: str | None, model: str | None, noun: str = "") -> str:
    """Return a noun phrase with its indefinite article, such as "a DJI Air 3" or "an Autel controller"."""
    name = " ".join(filter(None, (manufacturer, model, noun)))
    return f"{'an' if name[0] in 'AEIOaeio' else 'a'} {name}"
