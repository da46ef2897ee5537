"""Control of a Linux Wi-Fi interface: its state through ioctls, and its mode and frequency through `iw`."""

import errno
import fcntl
import os
import re
import shutil
import socket
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dronewatch.errors import DeviceError, format_os_error
from dronewatch.sources.adapters.common import PERMISSION_REMEDY, describe_device, read_attribute

_INTERFACE_DIRECTORY = Path("/sys/class/net")
_RADIOTAP_HARDWARE_TYPE = 803
_INTERFACE_REQUEST = struct.Struct("16sH22x")  # struct ifreq: the name, then the flags or the hardware type
_SIOCGIFFLAGS = 0x8913
_SIOCSIFFLAGS = 0x8914
_SIOCGIFADDR = 0x8915
_SIOCGIFHWADDR = 0x8927
_IFF_UP = 0x01
_IFF_RUNNING = 0x40
_DORMANT_LINK_MODE = "1"  # set by wpa_supplicant and iwd on an interface that they control
_IW_TIMEOUT_S = 3.0
# The kernel's default flags. Setting them clears the flag `active`, with which an adapter acknowledges frames.
_PASSIVE_MONITOR_FLAGS = ("control", "otherbss")

_MESSAGES = {
    errno.ENODEV: "there is no Wi-Fi interface {name}; plug the adapter in. `dronewatch doctor` lists the adapters",
    errno.ENETDOWN: "{name} was unplugged, or another program brought it down; reconnect it, or stop that program",
    errno.ERFKILL: "{name} is blocked by rfkill; run `sudo rfkill unblock wifi`",
    errno.EPERM: "{name} needs the capabilities CAP_NET_RAW and CAP_NET_ADMIN; " + PERMISSION_REMEDY,
    errno.EAFNOSUPPORT: "the service may not use AF_PACKET sockets; run systemd/install.sh again",
    errno.EOPNOTSUPP: "the driver of {name} does not support monitor mode; use another adapter",
    errno.ENOPKG: "the program iw is not installed; run `sudo apt-get install iw`",
    errno.ETIMEDOUT: "{name} does not respond; unplug the adapter and plug it in again",
}


@contextmanager
def translate_errors(name: str) -> Iterator[None]:
    """Convert an OSError of the interface `name` to a DeviceError that gives the remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in _MESSAGES:
            raise DeviceError(_MESSAGES[error.errno].format(name=name)) from None
        raise DeviceError(f"cannot use {name}: {format_os_error(error)}") from None


def list_interfaces() -> Iterator[tuple[str, str]]:
    """Yield the name and a description of each Wi-Fi or radiotap interface."""
    for path in sorted(_INTERFACE_DIRECTORY.glob("*")):
        description = describe_device(path, "phy80211/rfkill*")
        if read_attribute(path / "type") == str(_RADIOTAP_HARDWARE_TYPE):
            yield path.name, f"{description}, in monitor mode"
        elif (path / "phy80211").exists():
            with suppress(OSError):  # it has been removed
                yield path.name, f"{description}, in use for a network" if _is_in_use(path.name) else description


def enter_monitor_mode(name: str) -> None:
    """Leave the interface `name` up in passive monitor mode. It is never brought up in any other mode.

    Raise DeviceError if the interface is in use, and OSError if an operation fails.
    """
    is_up = bool(_request_interface(name, _SIOCGIFFLAGS) & _IFF_UP)
    if _is_radiotap(name):
        _clear_active_flag(name, is_up=is_up)
    else:
        if _is_in_use(name):
            raise DeviceError(
                f"{name} is in use for a network connection; name another adapter. If it is a spare, release it with "
                f"`sudo nmcli device set {name} managed no` and `sudo ip link set {name} down`"
            )
        _run_iw(name, "info")  # fails for any other kind of interface, which must not be brought down
        _set_up_flag(name, is_up=False)
        _run_iw(name, "set", "monitor", *_PASSIVE_MONITOR_FLAGS)
        if not _is_radiotap(name):
            raise OSError(errno.EOPNOTSUPP, "the hardware type is not radiotap")
        is_up = False
    if not is_up:
        _set_up_flag(name, is_up=True)


def set_frequency(name: str, center_hz: float) -> None:
    """Tune a monitor interface. The errno is EINVAL for a channel that the adapter or its regulatory domain lacks."""
    _run_iw(name, "set", "freq", str(round(center_hz / 1e6)))


def _clear_active_flag(name: str, *, is_up: bool) -> None:
    try:
        _run_iw(name, "set", "monitor", *_PASSIVE_MONITOR_FLAGS)
    except OSError as error:
        if is_up and error.errno == errno.EBUSY:  # the kernel does not change that flag while the interface is up
            raise DeviceError(
                f"{name} is in active monitor mode, which transmits; run `sudo ip link set {name} down`"
            ) from None
        if not is_up and error.errno != errno.ENODEV:  # an interface without a radio, such as a tap, has no flags
            raise


def _is_radiotap(name: str) -> bool:
    return _request_interface(name, _SIOCGIFHWADDR) == _RADIOTAP_HARDWARE_TYPE


def _is_in_use(name: str) -> bool:
    """Return whether the interface is up, and has a connection, has an address, or is waiting to reconnect."""
    flags = _request_interface(name, _SIOCGIFFLAGS)
    if not flags & _IFF_UP:
        return False
    if flags & _IFF_RUNNING:
        return True
    with suppress(OSError):  # it has no address
        _request_interface(name, _SIOCGIFADDR)
        return True
    return read_attribute(_INTERFACE_DIRECTORY / name / "link_mode") == _DORMANT_LINK_MODE


def _set_up_flag(name: str, *, is_up: bool) -> None:
    flags = _request_interface(name, _SIOCGIFFLAGS)
    _request_interface(name, _SIOCSIFFLAGS, flags | _IFF_UP if is_up else flags & ~_IFF_UP)


def _request_interface(name: str, request: int, value: int = 0) -> int:
    """Run the ioctl `request`, and return the first 16 bits of its result."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control_socket:
        response = fcntl.ioctl(control_socket, request, _INTERFACE_REQUEST.pack(name.encode(), value))
    return int(_INTERFACE_REQUEST.unpack(response)[1])


def _run_iw(name: str, *arguments: str) -> None:
    """Run `iw dev NAME ARGUMENTS`. Raise OSError with the kernel's errno, or with ENOPKG if iw is not installed."""
    program = shutil.which("iw") or shutil.which("iw", path="/usr/sbin:/sbin")
    if program is None:
        raise OSError(errno.ENOPKG, "the program iw is not installed")
    command = [program, "dev", name, *arguments]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_IW_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise OSError(errno.ETIMEDOUT, f"iw did not finish within {_IW_TIMEOUT_S:g} s") from None
    if result.returncode == 0:
        return
    if match := re.search(r"command failed: .* \(-(\d+)\)", result.stderr):
        raise OSError(int(match[1]), os.strerror(int(match[1])))
    if "nl80211 not found" in result.stderr:  # the kernel has no Wi-Fi driver at all
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))
    raise OSError(errno.EIO, f"iw exited with status {result.returncode}: {' '.join(result.stderr.split())}")
