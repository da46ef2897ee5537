"""Passive Bluetooth LE scanning through Bumble. This module is imported only when an adapter is opened.

Bumble provides the transports, firmware loading and command flow control. It is never given an advertising report.
"""

import asyncio
import errno
import logging
import os
import socket
import time
from contextlib import suppress
from enum import Enum
from typing import Any, TypeVar

from bumble import drivers, hci
from bumble.host import Host
from bumble.transport import open_transport
from bumble.transport.common import Transport, TransportLostError

from dronewatch.errors import DeviceError, format_os_error
from dronewatch.sources.adapters.common import PERMISSION_REMEDY

_OPEN_TIMEOUT_S = 20.0  # includes the firmware download to a USB controller
_COMMAND_TIMEOUT_S = 2.0  # the Linux kernel's value
_CLOSE_TIMEOUT_S = 0.2
# The scan is restarted after this long without a report. That detects an unresponsive controller, and recovers one
# that has reset itself. A restart takes milliseconds.
_IDLE_RESTART_S = 5.0
_SCAN_WINDOW_SLOTS = 96  # 60 ms on each PHY in turn. It is also the scan interval, so the receiver is always on.
_PASSIVE_SCAN = 0  # an active scan transmits a request to every scannable advertiser
_ACCEPT_ALL_POLICY = 0
_LE_META_EVENT_PREFIX = bytes([hci.HCI_EVENT_PACKET, hci.HCI_LE_META_EVENT])
_HARDWARE_ERROR_PREFIX = bytes([hci.HCI_EVENT_PACKET, hci.HCI_HARDWARE_ERROR_EVENT])
_LINUX_SOCKET_CONSTANTS = {"AF_BLUETOOTH": 31, "BTPROTO_HCI": 1}

_DISCONNECTED_MESSAGE = "the adapter was unplugged, or its connection was closed; reconnect it"
_UNRESPONSIVE_MESSAGE = "the adapter does not respond to HCI commands; unplug it and plug it in again"
# By the errno of creating or binding a socket for the user channel.
_USER_CHANNEL_MESSAGES = {
    errno.EBUSY: "hci{index} is powered on, probably by BlueZ; run `sudo btmgmt --index {index} power off`, and set "
    "AutoEnable=false in /etc/bluetooth/main.conf",
    errno.EUSERS: "another program has exclusive use of hci{index}; stop it, or the other dronewatch process",
    errno.ERFKILL: "hci{index} is blocked by rfkill; run `sudo rfkill unblock bluetooth`",
    errno.ENODEV: "there is no Bluetooth adapter hci{index}; plug it in. `dronewatch doctor` lists the adapters",
    errno.EPERM: "opening hci{index} needs the capability CAP_NET_ADMIN; " + PERMISSION_REMEDY,
    errno.EAFNOSUPPORT: "Bluetooth sockets are unavailable: the kernel has no Bluetooth support (use hci:usb:0), or "
    "the service may not use AF_BLUETOOTH (run systemd/install.sh again)",
    errno.ETIMEDOUT: _UNRESPONSIVE_MESSAGE,
}

_Parameters = TypeVar("_Parameters", bound=hci.HCI_ReturnParameters)


class ScanMode(Enum):
    """The value is the LE features that the mode requires. The order is that of preference."""

    CODED = hci.LeFeatureMask.LE_EXTENDED_ADVERTISING | hci.LeFeatureMask.LE_CODED_PHY
    EXTENDED = hci.LeFeatureMask.LE_EXTENDED_ADVERTISING
    LEGACY = hci.LeFeatureMask(0)


class HciScanner:
    """Scans on the controller at `target`: an adapter index, or the name of a Bumble transport.

    The event loop runs only during a call, on the caller's thread. Every failure raises DeviceError.
    """

    def __init__(self, target: str) -> None:
        self.mode = ScanMode.LEGACY
        self._target = target
        self._events: list[bytes] = []
        self._last_report_s = time.monotonic()
        self._failure: str | None = None
        self._transport: Transport | None = None
        self._restart_task: asyncio.Task[None] | None = None
        self._is_closed = False
        self._host = Host()
        _configure_bumble()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._runner.get_loop().set_exception_handler(self._handle_loop_exception)
        try:
            self._runner.run(self._open())
        except Exception as error:  # Bumble's transports raise the exceptions of libusb, pyserial and asyncio
            self._record_failure(self._describe_error(error))
            self.close()
            raise DeviceError(self._failure) from None

    def read_events(self, duration_s: float) -> list[bytes]:
        """Wait for `duration_s`, and return the LE meta events since the previous call, each with its type byte."""
        if self._failure:
            raise DeviceError(self._failure)
        self._runner.run(asyncio.sleep(duration_s))
        events, self._events = self._events, []
        return events

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with self._runner:
                self._runner.run(self._close())

    def on_packet(self, packet: bytes) -> None:
        """Receive a packet from the controller. This is Bumble's `TransportSink` interface."""
        if packet.startswith(_LE_META_EVENT_PREFIX):
            self._events.append(packet)
            self._last_report_s = time.monotonic()
        elif packet.startswith(_HARDWARE_ERROR_PREFIX):
            self._record_failure("the adapter reported a hardware error; replace it if this recurs")
        else:
            self._host.on_packet(packet)

    def on_transport_lost(self) -> None:
        self._record_failure(_DISCONNECTED_MESSAGE)
        response = self._host.pending_response
        if response and not response.done():
            response.set_exception(TransportLostError())

    async def _open(self) -> None:
        async with asyncio.timeout(_OPEN_TIMEOUT_S):
            transport_name = f"hci-socket:{self._target}" if self._target.isdecimal() else self._target
            self._transport = await open_transport(transport_name)
            self._host.set_packet_source(self._transport.source)  # which reads the USB identifiers
            self._host.set_packet_sink(self._transport.sink)
            self._transport.source.set_packet_sink(self)
            if firmware_driver := await drivers.get_driver_for_host(self._host):
                await firmware_driver.init_controller()  # type: ignore[no-untyped-call]
            await self._select_mode()
        self._restart_task = asyncio.create_task(self._restart_idle_scan())

    async def _close(self) -> None:
        if self._restart_task:
            self._restart_task.cancel()
        if self._transport is None:
            return
        # The device may have been removed, in which case each transport fails in its own way.
        with suppress(Exception):
            if not self._failure:
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    await self._reset_controller()  # which ends the scan
        with suppress(Exception):
            async with asyncio.timeout(_COMMAND_TIMEOUT_S):
                await self._transport.close()

    async def _select_mode(self) -> None:
        """Start scanning in the first mode that the controller both declares and accepts."""
        await self._reset_controller()
        response = await self._send_command(hci.HCI_LE_Read_Local_Supported_Features_Command())
        features = int.from_bytes(response.le_features, "little")
        for mode in (mode for mode in ScanMode if features & mode.value == mode.value):
            self.mode = mode
            try:
                await self._start_scan()
                return
            except hci.HCI_Error:
                if self.mode is ScanMode.LEGACY:
                    raise
            await self._reset_controller()  # after an extended command, a controller rejects the legacy commands

    async def _reset_controller(self) -> None:
        await self._send_command(hci.HCI_Reset_Command())
        self._host.ready = True  # until then, the host discards every other response

    async def _start_scan(self) -> None:
        report_events = [hci.HCI_LE_ADVERTISING_REPORT_EVENT]
        if self.mode is not ScanMode.LEGACY:  # some old controllers reject a mask with unknown bits
            report_events.append(hci.HCI_LE_EXTENDED_ADVERTISING_REPORT_EVENT)
        event_mask = hci.HCI_Set_Event_Mask_Command.mask([hci.HCI_HARDWARE_ERROR_EVENT, hci.HCI_LE_META_EVENT])
        await self._send_command(hci.HCI_Set_Event_Mask_Command(event_mask=event_mask))
        le_event_mask = hci.HCI_LE_Set_Event_Mask_Command.mask(report_events)
        await self._send_command(hci.HCI_LE_Set_Event_Mask_Command(le_event_mask=le_event_mask))
        await self._send_command(_create_parameters_command(self.mode))
        await self._send_command(_create_enable_command(self.mode, is_enabled=True))
        self._last_report_s = time.monotonic()

    async def _restart_idle_scan(self) -> None:
        try:
            while True:
                remaining_s = self._last_report_s + _IDLE_RESTART_S - time.monotonic()
                if remaining_s > 0:
                    await asyncio.sleep(remaining_s)
                    continue
                with suppress(hci.HCI_Error):  # a controller that is not scanning may reject the command
                    await self._send_command(_create_enable_command(self.mode, is_enabled=False))
                await self._start_scan()
        except Exception as error:
            self._record_failure(self._describe_error(error))

    async def _send_command(self, command: hci.HCI_SyncCommand[_Parameters]) -> _Parameters:
        async with asyncio.timeout(_COMMAND_TIMEOUT_S):
            return await self._host.send_sync_command(command)

    def _handle_loop_exception(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Handle an exception in a transport's callback. The user channel reports an unplugged adapter this way."""
        self.on_transport_lost()

    def _record_failure(self, message: str) -> None:
        self._failure = self._failure or message

    def _describe_error(self, error: Exception) -> str:
        if isinstance(error, hci.HCI_Error):
            return f"the adapter refused to scan ({error.error_name}); use an adapter that supports Bluetooth LE"
        if self._transport is not None:
            return _DISCONNECTED_MESSAGE if isinstance(error, ConnectionError) else _UNRESPONSIVE_MESSAGE
        error_number = getattr(error, "errno", None)
        if self._target.isdecimal() and error_number in _USER_CHANNEL_MESSAGES:
            return _USER_CHANNEL_MESSAGES[error_number].format(index=self._target)
        # asyncio and pyserial replace `strerror` with a text of their own. A resolver's errno is negative.
        cause = os.strerror(error_number) if error_number and error_number > 0 else format_os_error(error)
        if error_number in (errno.EACCES, errno.EPERM) or "LIBUSB_ERROR_ACCESS" in cause:
            return f"no permission to open the adapter; {PERMISSION_REMEDY}"
        return f"cannot open the adapter: {cause}; check that it is connected, and that no other program uses it"


def _configure_bumble() -> None:
    """Disable Bumble's log and its packet capture, which may contain the addresses of other devices."""
    logger = logging.getLogger("bumble")
    logger.propagate = False
    logger.handlers = [logging.NullHandler()]
    os.environ.pop("BUMBLE_SNOOPER", None)
    # A Python that was built without the BlueZ headers lacks these names. Bumble binds through libc, so it needs
    # no other Bluetooth support from the socket module.
    for name, value in _LINUX_SOCKET_CONSTANTS.items():
        vars(socket).setdefault(name, value)


def _create_parameters_command(mode: ScanMode) -> hci.HCI_SyncCommand[hci.HCI_StatusReturnParameters]:
    if mode is ScanMode.LEGACY:
        return hci.HCI_LE_Set_Scan_Parameters_Command(
            le_scan_type=_PASSIVE_SCAN,
            le_scan_interval=_SCAN_WINDOW_SLOTS,
            le_scan_window=_SCAN_WINDOW_SLOTS,
            own_address_type=hci.OwnAddressType.PUBLIC,
            scanning_filter_policy=_ACCEPT_ALL_POLICY,
        )
    phys = hci.PhyBit.LE_1M | hci.PhyBit.LE_CODED if mode is ScanMode.CODED else hci.PhyBit.LE_1M
    phy_count = phys.bit_count()
    return hci.HCI_LE_Set_Extended_Scan_Parameters_Command(
        own_address_type=hci.OwnAddressType.PUBLIC,
        scanning_filter_policy=_ACCEPT_ALL_POLICY,
        scanning_phys=phys,
        scan_types=[_PASSIVE_SCAN] * phy_count,
        scan_intervals=[_SCAN_WINDOW_SLOTS] * phy_count,
        scan_windows=[_SCAN_WINDOW_SLOTS] * phy_count,
    )


def _create_enable_command(mode: ScanMode, *, is_enabled: bool) -> hci.HCI_SyncCommand[hci.HCI_StatusReturnParameters]:
    """Duplicates are not filtered: a filter compares addresses, so it would pass one message of each aircraft."""
    if mode is ScanMode.LEGACY:
        return hci.HCI_LE_Set_Scan_Enable_Command(le_scan_enable=is_enabled, filter_duplicates=False)
    return hci.HCI_LE_Set_Extended_Scan_Enable_Command(enable=is_enabled, filter_duplicates=False, duration=0, period=0)
