"""The supported link types of capture files, in pcap's numbering, and their converters."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dronewatch.errors import RecordingError
from dronewatch.protocols import ble, ieee80211
from dronewatch.results import Packet
from dronewatch.sources.packets.hci_events import HciConverter
from dronewatch.sources.packets.sniffer_frames import SnifferConverter
from dronewatch.sources.packets.wifi_frames import WifiConverter

HCI_UART = 187
HCI_MONITOR = 254
_ETHERNET = 1
_DIRECTION_SIZE = 4
_MONITOR_EVENT_OPCODE = b"\x00\x03"

# Takes a frame, its source time and its Unix time.
Converter = Callable[[bytes, float, float | None], Sequence[Packet]]


class LinkFormat(NamedTuple):
    name: str
    packet_link_type: str
    create_converter: Callable[[Counter[str]], Converter]


def _create_directed_hci_converter(counts: Counter[str]) -> Converter:
    convert = HciConverter(counts).convert_uart_packet
    return lambda data, offset_s, unix_time_s: convert(data[_DIRECTION_SIZE:], offset_s, unix_time_s)


def _create_monitor_converter(counts: Counter[str]) -> Converter:
    """Each record starts with the adapter's index and an opcode. Two adapters' fragments must not be joined."""
    converters: defaultdict[int, HciConverter] = defaultdict(lambda: HciConverter(counts))

    def convert_record(data: bytes, offset_s: float, unix_time_s: float | None) -> Sequence[Packet]:
        if data[2:4] != _MONITOR_EVENT_OPCODE:
            return ()
        return converters[data[1]].convert_event(data[4:], offset_s, unix_time_s)

    return convert_record


LINK_FORMATS = {
    105: LinkFormat("802.11", ieee80211.LINK_TYPE, lambda counts: WifiConverter(counts).convert_bare_frame),
    127: LinkFormat("radiotap", ieee80211.LINK_TYPE, lambda counts: WifiConverter(counts).convert_radiotap_frame),
    HCI_UART: LinkFormat("Bluetooth HCI", ble.LINK_TYPE, lambda counts: HciConverter(counts).convert_uart_packet),
    201: LinkFormat("Bluetooth HCI with direction", ble.LINK_TYPE, _create_directed_hci_converter),
    251: LinkFormat("Bluetooth LE", ble.LINK_TYPE, lambda counts: SnifferConverter(counts).convert_bare_frame),
    HCI_MONITOR: LinkFormat("Bluetooth monitor", ble.LINK_TYPE, _create_monitor_converter),
    256: LinkFormat("Bluetooth LE RF", ble.LINK_TYPE, lambda counts: SnifferConverter(counts).convert_rf_frame),
    272: LinkFormat("nRF Sniffer", ble.LINK_TYPE, lambda counts: SnifferConverter(counts).convert_nordic_frame),
}


def create_converter(link_type: int, counts: Counter[str]) -> Converter:
    """Return the converter for one interface. For an unsupported `link_type`, it only counts the frames."""
    if link_type in LINK_FORMATS:
        return LINK_FORMATS[link_type].create_converter(counts)

    def count_frame(data: bytes, offset_s: float, unix_time_s: float | None) -> Sequence[Packet]:
        counts["frames_of_unsupported_link_types"] += 1
        return ()

    return count_frame


def create_unsupported_error(link_types: Iterable[int]) -> RecordingError:
    """Return the error for a file whose interfaces all have unsupported `link_types`."""
    link_type = next(iter(link_types), None)
    if link_type is None:
        return RecordingError("the file declares no interface")
    name = f"{link_type} (Ethernet)" if link_type == _ETHERNET else link_type
    supported = ", ".join(map(str, LINK_FORMATS))
    return RecordingError(
        f"link type {name} is not supported; capture Wi-Fi in monitor mode, or Bluetooth (link types {supported})"
    )
