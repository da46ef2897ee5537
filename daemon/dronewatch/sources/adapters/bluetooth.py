"""The `hci:` driver: a Bluetooth adapter that scans passively."""

import re
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from dronewatch.config.fields import parse_address
from dronewatch.config.inputs import PacketsConfig
from dronewatch.errors import DeviceError, create_missing_extra_error
from dronewatch.protocols import ble
from dronewatch.sources.adapters.common import POLL_INTERVAL_S, create_adapter_spec, describe_device
from dronewatch.sources.base import DeviceInfo, DriverContext, PacketBatch, PacketSource, SourceDriver, SourceSpec
from dronewatch.sources.packets.hci_events import HciConverter

_ADAPTER_DIRECTORY = Path("/sys/class/bluetooth")
# An adapter's index, or one of Bumble's transports that opens a controller.
_TARGET_PATTERN = re.compile(r"[0-9]{1,4}|(usb|serial|tcp-client|unix):.+")
_CODED_WARNING = "the adapter cannot receive the Coded PHY, so it misses long-range Remote ID; an RTL8761 can"


class BluetoothSource(PacketSource):
    def __init__(self, config: PacketsConfig) -> None:
        super().__init__(config.source, {ble.LINK_TYPE})
        _import_bumble()
        from dronewatch.sources.adapters.hci_scanner import HciScanner, ScanMode

        self._scanner = HciScanner(config.target)
        self.description = {
            ScanMode.CODED: "passive scan on the 1M and Coded PHYs",
            ScanMode.EXTENDED: "passive scan on the 1M PHY",
            ScanMode.LEGACY: "passive scan on the 1M PHY, for legacy advertisements only",
        }[self._scanner.mode]
        self.warnings = [] if self._scanner.mode is ScanMode.CODED else [_CODED_WARNING]

    def read_batches(self) -> Iterator[PacketBatch]:
        converter = HciConverter(self.counts)
        start_s = time.monotonic()
        while True:
            events = self._scanner.read_events(POLL_INTERVAL_S)
            end_s = time.monotonic() - start_s
            unix_time_s = time.time()
            packets = [
                packet for event in events for packet in converter.convert_uart_packet(event, end_s, unix_time_s)
            ]
            yield PacketBatch(packets, end_s)

    def close(self) -> None:
        self._scanner.close()


def _import_bumble() -> None:
    try:
        import_module("bumble.host")
    except ImportError:
        raise DeviceError(str(create_missing_extra_error("a Bluetooth adapter", "bluetooth"))) from None


def _validate_config(config: PacketsConfig) -> None:
    if not _TARGET_PATTERN.fullmatch(config.target):
        raise ValueError(
            f"'{config.source}' is not a Bluetooth adapter; write hci:0, hci:usb:0, hci:serial:/dev/ttyACM0, "
            "hci:tcp-client:HOST:PORT or hci:unix:PATH"
        )
    transport, _, address = config.target.partition(":")
    if transport == "tcp-client":
        parse_address(address)


def _create_spec(config: PacketsConfig, context: DriverContext) -> SourceSpec:
    spec = create_adapter_spec(config, partial(BluetoothSource, config))
    try:
        _import_bumble()  # before capture starts, because the import would delay a receiver's thread
    except DeviceError as error:
        return replace(spec, error=str(error))
    return spec


def _list_devices() -> list[DeviceInfo]:
    paths = sorted(path for path in _ADAPTER_DIRECTORY.glob("hci*") if path.name[3:].isdecimal())
    return [DeviceInfo(f"hci:{path.name[3:]}", describe_device(path, "rfkill*")) for path in paths]


DRIVER = SourceDriver(
    sensors={"packets"},
    usage="hci:0",
    create_spec=_create_spec,
    validate_config=_validate_config,
    is_exclusive=True,
    device_name="Bluetooth adapter",
    list_devices=_list_devices,
)
