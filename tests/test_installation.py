"""The systemd unit, the udev rules, and the installer with every system path moved into a temporary directory."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support import ROOT, require_programs

STUBBED_COMMANDS = ("apt-get", "systemd-sysusers", "udevadm", "systemctl", "modprobe", "python3", "pip")


@pytest.fixture
def run_installer(tmp_path):
    """Return a function that runs install.sh with `tmp_path` as the root, and returns the stubbed commands it ran."""
    for directory in ("systemd", "config"):
        shutil.copytree(ROOT / directory, tmp_path / "checkout" / directory)
    script = tmp_path / "checkout/systemd/install.sh"
    text = re.sub(r"(?<![\w.~/!])/(?=\w)", f"{tmp_path}/", script.read_text())  # every absolute path
    script.write_text(re.sub(r" -[og] dronewatch", "", text))  # that user and group do not exist
    for directory in ("usr/bin", "usr/local/bin", "opt/dronewatch/bin", "run/systemd/system"):
        (tmp_path / directory).mkdir(parents=True)
    for name in STUBBED_COMMANDS:
        stub = tmp_path / ("opt/dronewatch/bin" if name == "pip" else "usr/bin") / name
        stub.write_text(f'#!/bin/sh\necho {name} "$@" >>{tmp_path}/commands\n')
        stub.chmod(0o755)

    def run_script():
        subprocess.run(["sh", script], env={"PATH": f"{tmp_path}/usr/bin:{os.defpath}"}, check=True)
        return (tmp_path / "commands").read_text().splitlines()

    return run_script


def read_unit_values(key):
    unit = (ROOT / "systemd/dronewatch.service").read_text()
    return " ".join(re.findall(f"^{key}=(.*)", unit, re.MULTILINE)).split()


def test_installer_blacklists_and_unloads_dvb_driver_before_restart(run_installer, tmp_path):
    (tmp_path / "sys/module/dvb_usb_rtl28xxu").mkdir(parents=True)
    commands = run_installer()
    assert "blacklist dvb_usb_rtl28xxu" in (tmp_path / "etc/modprobe.d/dronewatch.conf").read_text().splitlines()
    assert commands.index("modprobe -r dvb_usb_rtl28xxu") < commands.index("systemctl try-restart dronewatch")


def test_upgrade_deletes_only_compiled_kernels(run_installer, tmp_path):
    cache = tmp_path / "var/cache/dronewatch/rf_0123"
    cache.mkdir(parents=True)
    outside = tmp_path / "outside"
    outside.mkdir()
    (cache / "link").symlink_to(outside)
    for path in (cache / "stft.py311.nbi", cache / "stft.py311.1.nbc", cache / "fonts.json", outside / "other.nbi"):
        path.touch()
    run_installer()
    assert sorted(path.name for path in cache.iterdir()) == ["fonts.json", "link"]
    assert (outside / "other.nbi").exists()


def list_adapter_files(root):
    paths = [*root.glob("etc/systemd/system/dronewatch.service.d/*"), *root.glob("etc/udev/rules.d/61-*")]
    return sorted(path.name for path in paths)


def write_node_config(root, text):
    (root / "etc/dronewatch").mkdir(parents=True, exist_ok=True)
    (root / "etc/dronewatch/node.toml").write_text(text)


@pytest.mark.parametrize(
    ("config_text", "expected_files", "expected_requirement"),
    [
        ('[[packets]]\nsource = "wifi:wlan1"', ["dronewatch-wifi.conf"], "."),
        ("[[packets]]\n  source='hci:0'  # or wifi:wlan1", ["dronewatch-bluetooth.conf"], ".[bluetooth]"),
        ('packets = [{ source = "hci:serial:/dev/ttyACM0" }]', ["dronewatch-serial.conf"], ".[bluetooth]"),
        ('[[packets]]\nsource = "hci:usb:0"', ["61-dronewatch-bluetooth.rules"], ".[bluetooth]"),
        ('[[packets]]\nsource = "hci:tcp-client:127.0.0.1:9000"', [], ".[bluetooth]"),
        ('[[rf]]\nsource = "rtlsdr:0"\n# source = "wifi:wlan1"\n# source = "hci:0"', [], "."),
    ],
)
def test_installer_grants_only_permissions_of_configured_adapters(
    config_text, expected_files, expected_requirement, run_installer, tmp_path
):
    write_node_config(tmp_path, config_text)
    assert f"pip install --quiet {expected_requirement}" in run_installer()
    assert list_adapter_files(tmp_path) == expected_files


def test_installer_revokes_permissions_of_removed_adapters(run_installer, tmp_path):
    write_node_config(tmp_path, (ROOT / "config/rtl-sdr-adapters.toml").read_text())
    run_installer()
    assert list_adapter_files(tmp_path) == ["dronewatch-bluetooth.conf", "dronewatch-wifi.conf"]
    (tmp_path / "etc/dronewatch/node.toml").unlink()
    run_installer()
    assert list_adapter_files(tmp_path) == []


def test_unit_has_no_adapter_permission_without_drop_ins():
    assert read_unit_values("CapabilityBoundingSet") == read_unit_values("AmbientCapabilities") == []
    assert read_unit_values("RestrictAddressFamilies") == ["AF_UNIX", "AF_INET", "AF_INET6", "AF_NETLINK"]


def test_drop_ins_are_valid_and_add_to_restrictions_of_unit(tmp_path):
    require_programs("systemd-analyze")
    unit_path = tmp_path / "dronewatch.service"
    unit_path.write_text((ROOT / "systemd/dronewatch.service").read_text().replace("/opt/dronewatch", sys.prefix))
    shutil.copytree(ROOT / "systemd/adapters", tmp_path / "dronewatch.service.d")
    result = subprocess.run(
        ["systemd-analyze", "verify", "--recursive-errors=yes", unit_path],
        env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"},  # which prints the merged settings
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0
    for key in ("CapabilityBoundingSet", "AmbientCapabilities"):
        assert f"{key}: cap_net_admin cap_net_raw\n" in result.stdout
    assert "dronewatch-serial.conf" in result.stdout
    assert not re.search(r"dronewatch-\w+\.conf:\d+:", result.stderr)  # a warning about one line


@pytest.mark.parametrize("key", ["Wants", "After"])
@pytest.mark.parametrize("dependency", ["network-online.target", "modprobe@snd.service"])
def test_unit_starts_after_network_and_alsa_module(key, dependency):
    assert dependency in read_unit_values(key)


def test_unit_reloads_with_sighup():
    assert read_unit_values("ExecReload") == ["/bin/kill", "-HUP", "$MAINPID"]


@pytest.mark.parametrize(
    ("vendor", "product"), [("2500", "0020"), ("2500", "0021"), ("3923", "7813"), ("3923", "7814")]
)
def test_udev_rules_match_every_usrp_b2xx_id_of_uhd(vendor, product):
    rules = (ROOT / "systemd/60-dronewatch.rules").read_text()
    products = re.findall(f'idVendor}}=="{vendor}", ATTR{{idProduct}}=="([^"]*)"', rules)
    assert product in "|".join(products).split("|")
