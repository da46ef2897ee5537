"""Both kinds of adapter, from the air to a subscriber, in a process that has only the service's capabilities."""

import re
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

import support
from dronewatch.cli import diagnostics
from dronewatch.sim import remote_id_frames as frames
from support import ROOT, Subscriber, require_programs, start_command
from virtual_adapters import TapDevice, VirtualController, assert_receive_only, enter_network_namespace

INTERFACE_NAME = "wlantest"
BYSTANDER_ADDRESS = "c2:bb:cc:dd:ee:01"
BYSTANDER_NAME = "bystander"


def transmit_bluetooth_frames(controller, serial, address):
    pdu = frames.create_legacy_pdu(frames.encode_basic_id(frames.AircraftState(serial=serial)))
    controller.advertise(BYSTANDER_ADDRESS, b"\x0a\x09" + BYSTANDER_NAME.encode())
    controller.advertise(address, pdu[8:])  # after the header and the address


def transmit_wifi_frames(tap, serial, address):
    tap.write_frame(frames.create_beacon(BYSTANDER_NAME, BYSTANDER_ADDRESS))
    tap.write_frame(frames.create_dji_beacon(frames.AircraftState(serial=serial), address=address))


def assert_no_bystander(text):
    for trace in (BYSTANDER_NAME, BYSTANDER_NAME.encode().hex(), BYSTANDER_ADDRESS, "c2bbccddee01", "01eeddccbbc2"):
        assert trace not in text.lower()


def restrict_capabilities(monkeypatch):
    """Make commands run with the capabilities of the drop-ins, and no others."""
    require_programs("setpriv")
    text = "".join(path.read_text() for path in (ROOT / "systemd/adapters").glob("*.conf"))
    names = " ".join(re.findall("^AmbientCapabilities=(.*)", text, re.MULTILINE)).lower().replace("cap_", "+").split()
    prefix = ["setpriv", "--no-new-privs", "--bounding-set", ",".join(["-all", *names])]
    monkeypatch.setattr(support, "COMMAND", [*prefix, *support.COMMAND])


@pytest.fixture
def site(tmp_path):
    """Two adapters in a network namespace, and a configuration that names them."""
    endpoint = f"ipc://{tmp_path}/feed"
    subscriber = Subscriber(endpoint)  # ZeroMQ's shared I/O thread must start outside the namespace
    with enter_network_namespace(), closing(VirtualController()) as controller, ExitStack() as taps:
        config_path = tmp_path / "node.toml"
        config_path.write_text(
            f'[node]\nstate_dir = "state"\n[zmq]\nbind = "{endpoint}"\n'
            f'[[packets]]\nsource = "{controller.source}"\n[[packets]]\nsource = "wifi:{INTERFACE_NAME}"\n'
        )
        yield SimpleNamespace(
            subscriber=subscriber,
            controller=controller,
            config_path=config_path,
            create_tap=lambda: taps.enter_context(closing(TapDevice(INTERFACE_NAME))),
        )
    subscriber.drain_messages()


def test_adapters_raise_alerts_and_recover_without_transmitting(site, monkeypatch, tmp_path):
    restrict_capabilities(monkeypatch)
    subscriber, controller = site.subscriber, site.controller

    def wait_for_state(state):
        return subscriber.wait_for_health(lambda source: source["state"] == state)

    def wait_for_aircraft(serial):
        return subscriber.wait_for_message(
            lambda message: message["type"] == "alert" and message["identity"]["serial"] == serial
        )

    def detect_aircraft(tap, number):
        transmit_bluetooth_frames(controller, f"1596FBLE{number:012d}", f"c0:00:00:00:00:0{number}")
        assert wait_for_aircraft(f"1596FBLE{number:012d}")["label"] == "remote_id"
        transmit_wifi_frames(tap, f"1581FWLN{number:012d}", f"60:60:1f:00:00:0{number}")
        assert wait_for_aircraft(f"1581FWLN{number:012d}")["label"] == "remote_id"

    tap = site.create_tap()
    with start_command("run", "--config", site.config_path) as daemon:
        health = wait_for_state("running")
        assert health["status"] == "ok"
        assert [warning.partition(" (")[0] for warning in health["warnings"]] == [
            f"wifi:{INTERFACE_NAME}: the interface cannot be tuned"
        ]
        detect_aircraft(tap, 1)
        assert tap.read_transmitted_frames() == []

        controller.unplug()
        tap.close()
        assert wait_for_state("absent")["status"] == "degraded"

        controller.plug_in()
        tap = site.create_tap()
        health = wait_for_state("running")
        assert [source["counts"]["device_losses"] for source in health["sources"]] == [1, 1]
        detect_aircraft(tap, 2)

        daemon.terminate()
        assert daemon.wait() == 0
        log = daemon.read_log()
    assert tap.read_transmitted_frames() == []
    assert_receive_only(controller.host_packets)
    assert "Traceback" not in log
    stored_files = [path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file()]
    assert any(b"1581FWLN" in content for content in stored_files)
    assert_no_bystander(f"{log}{subscriber.messages}{stored_files}{[content.hex() for content in stored_files]}")


def test_doctor_reports_adapters_and_only_drones(site, monkeypatch):
    tap = site.create_tap()
    capture_results = diagnostics._capture_results

    def capture_with_traffic(pipeline, duration_s):
        if pipeline.source.name.startswith("hci:"):
            transmit_bluetooth_frames(site.controller, "1596FBLE000000000001", "c0:00:00:00:00:01")
        else:
            transmit_wifi_frames(tap, "1581FWLN000000000001", "60:60:1f:00:00:01")
        return capture_results(pipeline, duration_s)

    monkeypatch.setattr(diagnostics, "_capture_results", capture_with_traffic)
    monkeypatch.setattr(diagnostics, "_list_devices", list)
    monkeypatch.setattr(diagnostics, "_measure_throughput", lambda: 1e8)
    report = "\n".join(f"{kind} {text}" for kind, text in diagnostics.run_diagnostics(site.config_path, 0.3))
    print(report)
    for expected in (
        "ok passive scan on the 1M and Coded PHYs",
        "advice the interface cannot be tuned",
        "frames a second",
        "1596FBLE000000000001",
        "1581FWLN000000000001",
        "sees remote_id",
    ):
        assert expected in report
    assert "PROBLEM" not in report
    assert_no_bystander(report)
    assert tap.read_transmitted_frames() == []
    assert_receive_only(site.controller.host_packets)
