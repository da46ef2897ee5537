import os
import socket
import struct
from contextlib import closing
from pathlib import Path

import pytest

from dronewatch.config.inputs import PacketsConfig
from dronewatch.errors import DeviceError
from dronewatch.sim.remote_id_frames import create_beacon
from dronewatch.sources import registry
from dronewatch.sources.adapters import channel_hopper, monitor_socket, wifi, wifi_interface
from dronewatch.sources.base import DriverContext
from virtual_adapters import RADIOTAP_HEADER, TapDevice, enter_network_namespace, run_ip

NAME = "wlantest"
BEACON = create_beacon("home", "02:00:00:00:00:01")
DATA_FRAME = b"\x08" + BEACON[1:]
CONTROL_FRAME = b"\xd4" + bytes(9)
MONITOR_COMMAND = f"dev {NAME} set monitor control otherbss"


def open_source(**fields):
    config = PacketsConfig(source=f"wifi:{NAME}", **fields)
    return closing(registry.create_source_spec(config, DriverContext(Path())).open_source())


def read_packets(batches):
    return next(batch.packets for batch in batches if batch.packets)


@pytest.fixture
def namespace():
    with enter_network_namespace():
        yield


@pytest.fixture
def tap(namespace):
    with closing(TapDevice(NAME)) as tap:
        yield tap


@pytest.fixture
def managed_tap(namespace):
    with closing(TapDevice(NAME, is_radiotap=False)) as tap:
        yield tap


@pytest.fixture
def install_iw(monkeypatch, tmp_path):
    """Return a function that installs a stub of iw, and returns a function that lists the stub's invocations.

    Arguments that match a shell pattern in `errors` fail with that errno, in iw's format.
    """

    def install_stub(errors):
        cases = "".join(
            f'{pattern}) echo "command failed: Text (-{number})" >&2; exit {256 - number};;'
            for pattern, number in errors.items()
        )
        (tmp_path / "iw").write_text(f'#!/bin/sh\necho "$*" >>{tmp_path}/commands\ncase "$*" in {cases} esac\n')
        (tmp_path / "iw").chmod(0o755)
        (tmp_path / "commands").touch()
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        return lambda: (tmp_path / "commands").read_text().splitlines()

    return install_stub


def test_untunable_interface_delivers_only_management_frames(tap):
    long_header = struct.pack("<BxHI", 0, 300, 0).ljust(300, b"\x08")
    with open_source() as source:
        tap.write_frame(DATA_FRAME)
        tap.write_frame(CONTROL_FRAME)
        tap.write_frame(DATA_FRAME, long_header)
        tap.write_frame(BEACON)
        tap.write_frame(BEACON, long_header)
        tap.write_frame(b"", long_header[:50])
        packets = read_packets(source.read_batches())
    assert [packet.payload for packet in packets] == [BEACON, BEACON]
    assert (packets[0].signal.center_hz, packets[0].signal.rssi_dbm) == (2437e6, -60)
    assert +source.counts == {"frames": 3, "invalid_frames": 1}
    assert "cannot be tuned (it has no radio)" in source.warnings[0]
    assert tap.read_transmitted_frames() == []


def test_tap_device_reveals_transmitted_frame(tap):
    with open_source(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
        sender.sendto(RADIOTAP_HEADER + BEACON, (NAME, 0))
    assert tap.read_transmitted_frames() == [RADIOTAP_HEADER + BEACON]


def test_every_frame_that_kernel_drops_is_counted(tap, monkeypatch):
    monkeypatch.setattr(monitor_socket, "_RECEIVE_BUFFER_BYTES", 4096)
    with open_source() as source:
        for _ in range(100):
            tap.write_frame(BEACON)
        received_count = len(read_packets(source.read_batches()))
    assert source.counts["packets_lost"] == 100 - received_count > 0


def test_interface_is_silent_until_next_frame(tap, monkeypatch):
    with open_source() as source:
        batches = source.read_batches()
        assert not next(batches).is_silent
        monkeypatch.setattr(wifi, "_SILENCE_TIMEOUT_S", 0.01)
        assert next(batches).is_silent
        tap.write_frame(BEACON)
        assert not next(batches).is_silent


def test_removed_interface_is_lost_and_then_absent(tap):
    with open_source() as source:
        tap.close()
        with pytest.raises(DeviceError, match="was unplugged"):
            next(source.read_batches())
    with pytest.raises(DeviceError, match=f"there is no Wi-Fi interface {NAME}"):
        open_source()


def test_idle_managed_interface_is_down_until_it_is_in_monitor_mode(managed_tap, install_iw, monkeypatch):
    list_commands = install_iw({"*freq?5???": 22})
    run_iw = wifi_interface._run_iw

    def change_hardware_type(name, *arguments):
        if "monitor" in arguments:
            managed_tap.set_radiotap_type()  # the kernel refuses this while the interface is up
        run_iw(name, *arguments)

    monkeypatch.setattr(wifi_interface, "_run_iw", change_hardware_type)
    run_ip(f"link set {NAME} up mode dormant state dormant")
    with open_source() as source:
        managed_tap.write_frame(BEACON)
        assert read_packets(source.read_batches())[0].payload == BEACON
    assert [command for command in list_commands() if " set freq " not in command] == [
        f"dev {NAME} info",
        MONITOR_COMMAND,
    ]
    assert f"dev {NAME} set freq 2437" in list_commands()
    assert source.tunings_hz == [megahertz * 1e6 for megahertz in range(2412, 2473, 5)]
    assert "refuses channel 149" in source.warnings[0]


@pytest.mark.parametrize("errors", [{"*monitor*": 95}, {}], ids=["refused", "ignored"])
def test_interface_without_monitor_mode_is_not_brought_up(errors, managed_tap, install_iw):
    install_iw(errors)
    with pytest.raises(DeviceError, match="does not support monitor mode"):
        open_source()
    assert not managed_tap.is_up


@pytest.mark.parametrize("use", ["connection", "address", "supplicant"])
def test_interface_in_use_is_not_changed(use, managed_tap, install_iw, monkeypatch, tmp_path):
    list_commands = install_iw({})
    run_ip(f"link set {NAME} up" if use == "connection" else f"link set {NAME} up mode dormant state dormant")
    if use == "address":
        run_ip(f"address add 192.0.2.1/24 dev {NAME}")
    if use == "supplicant":  # sysfs shows the initial network namespace
        (tmp_path / NAME).mkdir()
        (tmp_path / NAME / "link_mode").write_text("1\n")
        monkeypatch.setattr(wifi_interface, "_INTERFACE_DIRECTORY", tmp_path)
    with pytest.raises(DeviceError, match="is in use for a network connection"):
        open_source()
    assert managed_tap.is_up
    assert list_commands() == []


def test_wired_interface_is_not_brought_down(managed_tap):
    run_ip(f"link set {NAME} up mode dormant state dormant")
    with pytest.raises(DeviceError, match="there is no Wi-Fi interface"):
        open_source()
    assert managed_tap.is_up


def test_active_monitor_interface_is_refused(tap, install_iw):
    install_iw({"*monitor*": 16})
    run_ip(f"link set {NAME} up")
    with pytest.raises(DeviceError, match="active monitor mode"):
        open_source()


@pytest.mark.parametrize(("error_number", "cause"), [(1, "CAP_NET_ADMIN"), (132, "rfkill unblock wifi")])
def test_monitor_interface_with_unknown_flags_is_not_brought_up(error_number, cause, tap, install_iw):
    install_iw({"*": error_number})
    with pytest.raises(DeviceError, match=cause):
        open_source()
    assert not tap.is_up


def test_missing_iw_is_named(managed_tap, monkeypatch):
    monkeypatch.setattr(wifi_interface.shutil, "which", lambda *arguments, **options: None)
    with pytest.raises(DeviceError, match="apt-get install iw"):
        open_source()


def test_configured_channels_replace_default_ones(tap, install_iw, monkeypatch):
    list_commands = install_iw({})
    monkeypatch.setattr(channel_hopper, "_OTHER_DWELL_S", 0.01)
    with open_source(channels=[1, 36]) as source:
        next(batch for batch in source.read_batches() if source.counts["retunes"] >= 4)
    assert list_commands()[:5] == [MONITOR_COMMAND, *2 * [f"dev {NAME} set freq 2412", f"dev {NAME} set freq 5180"]]
    assert (source.description, source.warnings) == ("monitor mode on channels 1, 36", [])


def test_empty_channel_list_leaves_tuning_to_another_program(tap, install_iw):
    list_commands = install_iw({})
    with open_source(channels=[]) as source:
        tap.write_frame(BEACON)
        assert read_packets(source.read_batches())[0].payload == BEACON
    assert list_commands() == [MONITOR_COMMAND]
    assert (source.description, source.warnings) == ("monitor mode on its current channel", [])


@pytest.mark.parametrize("name", ["-x", "a b", "../lo", "sixteen-letters0", "wlän0"])
def test_invalid_interface_name_is_rejected(name):
    with pytest.raises(ValueError, match="is not the name of a network interface"):
        registry.validate_source_config(PacketsConfig(source=f"wifi:{name}"), "packets")


def test_only_wireless_interfaces_are_listed(managed_tap, monkeypatch, tmp_path):
    monkeypatch.setattr(wifi_interface, "_INTERFACE_DIRECTORY", tmp_path)
    for directory in ("lo", "mon0", f"{NAME}/phy80211"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "mon0/type").write_text("803\n")
    run_ip(f"link set {NAME} up")
    assert wifi.DRIVER.list_devices() == [
        ("wifi:mon0", "virtual, in monitor mode"),
        (f"wifi:{NAME}", "virtual, in use for a network"),
    ]
