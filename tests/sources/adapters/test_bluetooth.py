import errno
import logging
import os
import socket
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest
from bumble import hci
from bumble.transport import hci_socket

from dronewatch.config.inputs import PacketsConfig
from dronewatch.errors import DeviceError
from dronewatch.sources import registry
from dronewatch.sources.adapters import bluetooth, hci_scanner
from dronewatch.sources.base import DriverContext
from virtual_adapters import (
    LE_READ_FEATURES,
    LE_SET_EVENT_MASK,
    SET_EVENT_MASK,
    SET_EXTENDED_SCAN_ENABLE,
    SET_EXTENDED_SCAN_PARAMETERS,
    SET_SCAN_ENABLE,
    SET_SCAN_PARAMETERS,
    VirtualController,
    assert_receive_only,
)

ADDRESS = "c1:02:03:04:05:06"
DATA = b"\x06\x09phone"
CODED_FEATURE = 1 << 11
EXTENDED_FEATURE = 1 << 12


def create_spec(source):
    return registry.create_source_spec(PacketsConfig(source=source), DriverContext(Path()))


def read_packets(batches):
    return next(batch.packets for batch in batches if batch.packets)


def read_until_error(batches):
    with pytest.raises(DeviceError) as raised:
        for batch in batches:
            assert batch.end_s < 60
    return str(raised.value)


@pytest.fixture
def adapter():
    with closing(VirtualController()) as adapter:
        yield adapter


def test_scan_is_passive_and_continuous_on_both_phys_without_duplicate_filter(adapter):
    with closing(create_spec(adapter.source).open_source()) as source:
        adapter.advertise(ADDRESS, DATA)
        (packet,) = read_packets(source.read_batches())
    assert packet.payload.endswith(bytes.fromhex("0605040302c1") + DATA)
    assert source.warnings == []
    assert adapter.list_parameters(SET_EXTENDED_SCAN_PARAMETERS) == [bytes.fromhex("000005" + 2 * "0060006000")]
    assert adapter.list_parameters(SET_EXTENDED_SCAN_ENABLE) == [bytes.fromhex("010000000000")]
    # The virtual controller ignores the masks. A real one needs the bits of the LE meta event and of both reports.
    assert adapter.list_parameters(SET_EVENT_MASK)[0][7] & 0x20
    assert adapter.list_parameters(LE_SET_EVENT_MASK) == [bytes.fromhex("0210000000000000")]
    assert_receive_only(adapter.host_packets)


@pytest.mark.parametrize(
    ("options", "opcode", "expected_parameters"),
    [
        ({"missing_features": CODED_FEATURE}, SET_EXTENDED_SCAN_PARAMETERS, "0000010060006000"),
        ({"missing_features": CODED_FEATURE | EXTENDED_FEATURE}, SET_SCAN_ENABLE, "0100"),
        ({"rejected_opcodes": [SET_EXTENDED_SCAN_PARAMETERS]}, SET_SCAN_PARAMETERS, "00600060000000"),
    ],
)
def test_old_adapter_scans_on_1m_phy_with_warning(options, opcode, expected_parameters):
    with closing(VirtualController(**options)) as adapter, closing(create_spec(adapter.source).open_source()) as source:
        adapter.advertise(ADDRESS, DATA)
        assert read_packets(source.read_batches())[0].payload.endswith(DATA)
    assert "cannot receive the Coded PHY" in source.warnings[0]
    assert adapter.list_parameters(opcode) == [bytes.fromhex(expected_parameters)]
    assert_receive_only(adapter.host_packets)


@pytest.mark.parametrize(
    "packet",
    [
        hci.HCI_LE_Set_Scan_Parameters_Command(1, 96, 96, 0, 0),
        hci.HCI_LE_Set_Extended_Scan_Parameters_Command(0, 0, 5, [0, 1], [96, 96], [96, 96]),
        hci.HCI_LE_Set_Advertising_Enable_Command(1),
        hci.HCI_AclDataPacket(0x0C03, 0, 0, 1, b"x"),
    ],
    ids=lambda packet: type(packet).__name__,
)
def test_receive_only_assertion_fails_for_transmitting_packet(packet):
    with pytest.raises(AssertionError):
        assert_receive_only([bytes(hci.HCI_Reset_Command()), bytes(packet)])


def test_bumble_logs_and_stores_nothing(adapter, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("BUMBLE_SNOOPER", f"btsnoop:file:{tmp_path}/capture")
    monkeypatch.setattr(logging.getLogger("bumble"), "propagate", True)
    caplog.set_level(logging.DEBUG)
    with closing(create_spec(adapter.source).open_source()) as source:
        adapter.send_event(bytes.fromhex("04040a0605040302c100000001"))  # a connection request, which Bumble logs
        adapter.advertise(ADDRESS, DATA)
        read_packets(source.read_batches())
    assert [record for record in caplog.records if record.name.startswith("bumble")] == []
    assert list(tmp_path.iterdir()) == []
    assert_receive_only(adapter.host_packets)


def test_scan_is_restarted_after_controller_resets_itself(adapter, monkeypatch):
    monkeypatch.setattr(hci_scanner, "_IDLE_RESTART_S", 0.05)
    with closing(create_spec(adapter.source).open_source()) as source:
        adapter.controller.le_scan_enable = False
        for batch in source.read_batches():
            if batch.packets:
                break
            assert batch.end_s < 60
            adapter.advertise(ADDRESS, DATA)
    assert_receive_only(adapter.host_packets)


def test_adapter_that_stops_responding_is_lost(adapter, monkeypatch):
    monkeypatch.setattr(hci_scanner, "_IDLE_RESTART_S", 0.05)
    with closing(create_spec(adapter.source).open_source()) as source:
        adapter.is_responsive = False
        monkeypatch.setattr(hci_scanner, "_COMMAND_TIMEOUT_S", 0.1)
        assert "does not respond" in read_until_error(source.read_batches())
    with pytest.raises(DeviceError, match="does not respond"):
        create_spec(adapter.source).open_source()


def test_hardware_error_is_device_loss(adapter):
    with closing(create_spec(adapter.source).open_source()) as source:
        adapter.send_event(bytes.fromhex("04100100"))
        assert "hardware error" in read_until_error(source.read_batches())


def test_unplugged_adapter_is_lost_and_then_absent(adapter):
    with closing(create_spec(adapter.source).open_source()) as source:
        adapter.unplug()
        assert "unplugged" in read_until_error(source.read_batches())
    with pytest.raises(DeviceError, match="cannot open the adapter: Connection refused"):
        create_spec(adapter.source).open_source()


def test_adapter_without_bluetooth_le_is_refused():
    adapter = VirtualController(rejected_opcodes=[LE_READ_FEATURES])
    with closing(adapter), pytest.raises(DeviceError, match="use an adapter that supports Bluetooth LE"):
        create_spec(adapter.source).open_source()


@pytest.fixture
def user_channel(monkeypatch):
    """Replace the kernel beneath Bumble's `hci-socket` transport, on a Python that lacks the Bluetooth constants."""
    for name in ("AF_BLUETOOTH", "BTPROTO_HCI"):
        monkeypatch.setattr(socket, name, None, raising=False)
        monkeypatch.delattr(socket, name)
    kernel = Mock()
    kernel.libc.bind.return_value = 0

    class SocketModule:
        def __getattr__(self, name):
            return kernel.create_socket if name == "socket" else getattr(socket, name)

    monkeypatch.setattr(hci_socket, "socket", SocketModule())
    monkeypatch.setattr(hci_socket, "ctypes", kernel.ctypes)
    kernel.ctypes.CDLL.return_value = kernel.libc
    return kernel


def test_user_channel_works_without_socket_constants_and_detects_unplugging(user_channel, adapter):
    connection = Mock(wraps=socket.create_connection(("127.0.0.1", adapter.port)))
    connection.setblocking(False)
    user_channel.create_socket.return_value = connection
    with closing(create_spec("hci:2").open_source()) as source:
        user_channel.create_socket.assert_called_once_with(31, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 1)
        user_channel.ctypes.create_string_buffer.assert_called_once_with(bytes.fromhex("1f0002000100"))
        batches = source.read_batches()
        adapter.advertise(ADDRESS, DATA)
        assert read_packets(batches)[0].payload.endswith(DATA)
        connection.recv.side_effect = BrokenPipeError
        adapter.advertise(ADDRESS, DATA)
        assert "unplugged" in read_until_error(batches)
    connection.close.assert_called_once()


@pytest.mark.parametrize(
    ("error_number", "expected_text"),
    [
        (errno.EBUSY, "by BlueZ; run `sudo btmgmt --index 1 power off`"),
        (errno.EUSERS, "another program has exclusive use of hci1"),
        (errno.ERFKILL, "`sudo rfkill unblock bluetooth`"),
        (errno.ENODEV, "there is no Bluetooth adapter hci1"),
        (errno.EPERM, "CAP_NET_ADMIN"),
        (errno.EAFNOSUPPORT, "AF_BLUETOOTH"),
        (errno.ETIMEDOUT, "does not respond"),
        (errno.EIO, os.strerror(errno.EIO)),
    ],
)
def test_user_channel_error_names_cause(error_number, expected_text, user_channel):
    user_channel.libc.bind.return_value = -1
    user_channel.ctypes.get_errno.return_value = error_number
    with pytest.raises(DeviceError) as raised:
        create_spec("hci:1").open_source()
    assert expected_text in str(raised.value)


def test_absent_serial_port_is_one_error(tmp_path):
    with pytest.raises(DeviceError, match="cannot open the adapter: No such file or directory"):
        create_spec(f"hci:serial:{tmp_path}/tty").open_source()


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "bumble.host", None)
    spec = create_spec("hci:0")
    assert "pip install '.[bluetooth]'" in spec.error
    with pytest.raises(DeviceError, match="needs the extra 'bluetooth'"):
        spec.open_source()


@pytest.mark.parametrize("source", ["hci:hci0", "hci:-1", "hci:99999", "hci:usb:", "hci:vhci", "hci:tcp-client:x"])
def test_invalid_adapter_name_is_rejected(source):
    with pytest.raises(ValueError, match=r"is not a Bluetooth adapter|is not an address"):
        registry.validate_source_config(PacketsConfig(source=source), "packets")


def test_adapters_are_listed_without_their_connections(monkeypatch, tmp_path):
    monkeypatch.setattr(bluetooth, "_ADAPTER_DIRECTORY", tmp_path)
    for directory in ("hci0/device", "hci0/rfkill3", "hci0:11", "hci1", "btusb"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "hci0/device/driver").symlink_to(tmp_path / "btusb")
    (tmp_path / "hci0/rfkill3/soft").write_text("1\n")
    assert bluetooth.DRIVER.list_devices() == [("hci:0", "driver btusb, blocked by rfkill"), ("hci:1", "virtual")]
