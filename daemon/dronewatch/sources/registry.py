"""The table of source drivers, by URI scheme. A driver's module is imported on first use.

Validating a configuration imports its drivers. So a driver imports its native library, and anything in `dsp`, only in
the functions that need them: `dsp` loads numba and pyFFTW, which are slow to import and which load SciPy unless the
command has already blocked it.
"""

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module

from dronewatch.config.inputs import SourceConfig
from dronewatch.sources.base import DriverContext, SourceDriver, SourceKind, SourceSpec

DRIVER_MODULES = {
    "soapy": "dronewatch.sources.soapy",
    "rtlsdr": "dronewatch.sources.rtl_usb",
    "rtl_tcp": "dronewatch.sources.rtl_tcp",
    "mic": "dronewatch.sources.microphone",
    "hci": "dronewatch.sources.adapters.bluetooth",
    "wifi": "dronewatch.sources.adapters.wifi",
    "file": "dronewatch.sources.file_driver",
    "sim": "dronewatch.sim.driver",
}

_COMMON_CONFIG_KEYS = frozenset({"source", "sample_rate", "center_freq"})


def get_driver(scheme: str) -> SourceDriver:
    driver: SourceDriver = import_module(DRIVER_MODULES[scheme]).DRIVER
    return driver


def load_drivers() -> dict[str, SourceDriver]:
    """Import every driver, and return them by scheme."""
    return {scheme: get_driver(scheme) for scheme in DRIVER_MODULES}


def validate_source_config(config: SourceConfig, kind: SourceKind) -> None:
    """Raise ValueError unless a driver for `kind` accepts `config`. No device or file is opened."""
    driver = get_driver(config.scheme) if config.scheme in DRIVER_MODULES else None
    if driver is None or kind not in driver.sensors or not config.target:
        raise ValueError(f"source '{config.source}' is not supported; write {_format_usage(kind)}")
    inapplicable_keys = config.model_fields_set.difference(_COMMON_CONFIG_KEYS, driver.config_keys)
    if inapplicable_keys:
        raise ValueError(f"{min(inapplicable_keys)} does not apply to a {config.scheme}: source; remove the key")
    if driver.validate_config:
        driver.validate_config(config)


def create_source_spec(config: SourceConfig, context: DriverContext) -> SourceSpec:
    """Describe the source of a table that `validate_source_config` has accepted."""
    return replace(get_driver(config.scheme).create_spec(config, context), config=config)


def create_source_specs(configs: Iterable[SourceConfig], context: DriverContext) -> list[SourceSpec]:
    """Describe the source of each table. A repeated name gets a suffix: " (2)", " (3)" and so on."""
    specs: dict[str, SourceSpec] = {}
    for config in configs:
        spec = create_source_spec(config, context)
        name = spec.name
        suffix_number = 1
        while name in specs:
            suffix_number += 1
            name = f"{spec.name} ({suffix_number})"
        specs[name] = replace(spec, name=name)
    return list(specs.values())


def _format_usage(kind: SourceKind) -> str:
    *usages, last_usage = (driver.usage for driver in load_drivers().values() if kind in driver.sensors)
    return f"{', '.join(usages)} or {last_usage}" if usages else last_usage
