"""The interface of a packet decoder. A decoder is one module that exports `DECODER`, and one line in `registry.py`."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from dronewatch.results import Detection, Packet


class PacketDecoder(NamedTuple):
    """A stateless parser. It does not know which demodulator or adapter a packet came from."""

    link_types: Collection[str]
    labels: Collection[str]  # every label that its detections can have
    # Returns None for a packet that is not a drone's, and may raise MalformedPacketError.
    decode_packet: Callable[[Packet], Detection | None]
