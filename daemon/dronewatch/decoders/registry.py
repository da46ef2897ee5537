"""The list of packet decoders."""

from collections import Counter
from collections.abc import Iterable, Sequence
from importlib import import_module

from dronewatch.decoders.base import PacketDecoder
from dronewatch.decoders.wifi_drone.decoder import create_wifi_drone_decoder
from dronewatch.decoders.wifi_drone.rules import WifiRuleFile, load_wifi_rules
from dronewatch.errors import MalformedPacketError
from dronewatch.results import Detection, Packet

DECODER_MODULES = [
    "dronewatch.decoders.dji_droneid",
    "dronewatch.decoders.remote_id.decoder",
]


def load_decoders(wifi_rules: Sequence[WifiRuleFile] | None = None) -> list[PacketDecoder]:
    """Return the decoders in order of precedence. The last one recognises a drone by its network's name alone."""
    decoders = [import_module(module_name).DECODER for module_name in DECODER_MODULES]
    return [*decoders, create_wifi_drone_decoder(wifi_rules or load_wifi_rules())]


def decode_packet(packet: Packet, decoders: Iterable[PacketDecoder], counts: Counter[str]) -> Detection | None:
    """Return the detection of the first of `decoders` that has one. A malformed packet is counted once."""
    for decoder in decoders:
        if packet.link_type in decoder.link_types:
            try:
                detection = decoder.decode_packet(packet)
            except MalformedPacketError:
                counts["malformed_frames"] += 1
                return None
            if detection:
                return detection
    return None
