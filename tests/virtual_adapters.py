"""Adapters without hardware: Bumble's virtual controller on loopback TCP, and a tap device that delivers radiotap."""

import asyncio
import ctypes
import fcntl
import os
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest
from bumble import hci, ll
from bumble.controller import Controller
from bumble.link import LocalLink
from bumble.transport.common import StreamPacketSink, StreamPacketSource

from support import find_free_port, require_programs

# The opcodes and layouts are those of the Bluetooth Core Specification, volume 4, part E, section 7.
RESET = 0x0C03
SET_EVENT_MASK = 0x0C01
LE_SET_EVENT_MASK = 0x2001
LE_READ_FEATURES = 0x2003
SET_SCAN_PARAMETERS = 0x200B
SET_SCAN_ENABLE = 0x200C
SET_EXTENDED_SCAN_PARAMETERS = 0x2041
SET_EXTENDED_SCAN_ENABLE = 0x2042
_RECEIVE_ONLY_OPCODES = {
    *(RESET, SET_EVENT_MASK, LE_SET_EVENT_MASK, LE_READ_FEATURES),
    *(SET_SCAN_PARAMETERS, SET_SCAN_ENABLE, SET_EXTENDED_SCAN_PARAMETERS, SET_EXTENDED_SCAN_ENABLE),
}
_COMMAND_PACKET_TYPE = 1

_CLONE_NEWNET = 0x40000000
_TUNSETIFF = 0x400454CA
_TUNSETLINK = 0x400454CD
_TAP_WITHOUT_PACKET_INFORMATION = 0x1002
RADIOTAP_HARDWARE_TYPE = 803
# The fields are the rate (6 Mb/s), the channel (2437 MHz, with its flags) and the signal (-60 dBm).
RADIOTAP_HEADER = struct.pack("<BxHIBxHHb", 0, 15, 0b101100, 12, 2437, 0xC0, -60)


def assert_receive_only(packets):
    """Assert that none of the HCI `packets` from a host can make its controller transmit."""
    assert packets
    for packet in packets:
        packet_type, opcode, _ = struct.unpack_from("<BHB", packet)
        assert packet_type == _COMMAND_PACKET_TYPE, f"a data packet: {packet.hex()}"
        assert opcode in _RECEIVE_ONLY_OPCODES, f"the command {opcode:#06x} is not on the allow list"
        parameters = packet[4:]
        scan_types = {SET_SCAN_PARAMETERS: parameters[:1], SET_EXTENDED_SCAN_PARAMETERS: parameters[3::5]}
        assert not any(scan_types.get(opcode, b"")), "an active scan"


class VirtualController:
    """A server that gives each client a new controller. `host_packets` is everything that the clients have sent."""

    def __init__(self, *, missing_features=0, rejected_opcodes=()):
        self.port = find_free_port()
        self.source = f"hci:tcp-client:127.0.0.1:{self.port}"
        self.host_packets = []
        self.is_responsive = True
        self.controller = None
        self._missing_features = missing_features
        self._rejected_opcodes = rejected_opcodes
        self._server = self._connection = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self.plug_in()

    def plug_in(self):
        opening = self._loop.create_server(lambda: _ControllerProtocol(self), "127.0.0.1", self.port)
        self._server = asyncio.run_coroutine_threadsafe(opening, self._loop).result()

    def unplug(self):
        async def close_sockets():
            self._server.close()
            if self._connection:
                self._connection.abort()
            await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(close_sockets(), self._loop).result()

    def close(self):
        self.unplug()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def advertise(self, address, data):
        """Put an advertisement on the virtual link. The controller reports it only while it is scanning."""
        pdu = ll.AdvInd(hci.Address(address), data)
        self._loop.call_soon_threadsafe(self.controller.link.send_advertising_pdu, None, pdu)

    def send_event(self, packet):
        self._loop.call_soon_threadsafe(self._connection.write, packet)

    def list_parameters(self, opcode):
        return [packet[4:] for packet in self.host_packets if packet[1:3] == struct.pack("<H", opcode)]

    def accept_connection(self, connection):
        self._connection = connection
        self.controller = Controller("adapter", host_sink=StreamPacketSink(connection), link=LocalLink())
        self.controller.le_features &= ~self._missing_features

    def on_packet(self, packet):
        self.host_packets.append(packet)
        if int.from_bytes(packet[1:3], "little") in self._rejected_opcodes:
            self._connection.write(b"\x04\x0f\x04\x01\x01" + packet[1:3])  # Command Status: Unknown HCI Command
        elif self.is_responsive:
            self.controller.on_packet(packet)


class _ControllerProtocol(StreamPacketSource):
    def __init__(self, server):
        super().__init__()
        self.set_packet_sink(server)

    def connection_made(self, transport):
        self.sink.accept_connection(transport)


@contextmanager
def enter_network_namespace():
    """Move the calling thread, and the threads and processes that it starts, to a new network namespace."""
    require_programs("ip", "iw")
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        if not os.access("/dev/net/tun", os.R_OK | os.W_OK) or libc.unshare(_CLONE_NEWNET):
            pytest.skip("a tap device in a network namespace needs root")
        try:
            run_ip("link set lo up")
            yield
        finally:
            assert libc.setns(descriptor, _CLONE_NEWNET) == 0
    finally:
        os.close(descriptor)


def run_ip(arguments):
    environment = {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    return subprocess.run(
        ["ip", *arguments.split()], env=environment, check=True, capture_output=True, text=True
    ).stdout


class TapDevice:
    """An interface that is initially down. Frames that are written to it are received, as if from the air."""

    def __init__(self, name, *, is_radiotap=True):
        self.name = name
        self._descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(
            self._descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_PACKET_INFORMATION)
        )
        if is_radiotap:
            self.set_radiotap_type()

    @property
    def is_up(self):
        return "UP" in run_ip(f"-brief link show {self.name}").partition("<")[2].strip("> \n").split(",")

    def set_radiotap_type(self):
        fcntl.ioctl(self._descriptor, _TUNSETLINK, RADIOTAP_HARDWARE_TYPE)

    def write_frame(self, frame, header=RADIOTAP_HEADER):
        os.write(self._descriptor, header + frame)

    def read_transmitted_frames(self):
        frames = []
        with suppress(BlockingIOError):
            while True:
                frames.append(os.read(self._descriptor, 65536))
        return frames

    def close(self):
        """Remove the interface."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
