"""What the Bluetooth and Wi-Fi drivers share."""

from collections.abc import Callable
from pathlib import Path

from dronewatch.config.inputs import PacketsConfig
from dronewatch.sources.base import BATCH_INTERVAL_S, PacketSource, SourceSpec

POLL_INTERVAL_S = BATCH_INTERVAL_S / 2  # also the resolution of the packets' times
PERMISSION_REMEDY = "for the service, run systemd/install.sh again; otherwise run this command as root"


def create_adapter_spec(config: PacketsConfig, open_source: Callable[[], PacketSource]) -> SourceSpec:
    return SourceSpec(config.source, "rf", "live", 0.0, open_source, is_device=True, is_packet_source=True)


def read_attribute(path: Path) -> str:
    """Return the value of a sysfs attribute, or "" if the device lacks it or has been removed."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def describe_device(directory: Path, rfkill_pattern: str) -> str:
    """Return the kernel driver of the adapter at the sysfs `directory`, and whether rfkill blocks it."""
    driver_link = directory / "device/driver"
    description = f"driver {driver_link.resolve().name}" if driver_link.exists() else "virtual"
    switches = [path / name for path in directory.glob(rfkill_pattern) for name in ("soft", "hard")]
    return f"{description}, blocked by rfkill" if "1" in map(read_attribute, switches) else description
