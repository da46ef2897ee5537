"""The lowest in-band SNR at which each link alerts, on one tuning in a quiet band. `make docs` publishes this table."""

from typing import NamedTuple


class LinkSensitivity(NamedTuple):
    label: str
    mode: str  # "" for all of the label's modes
    band_names: tuple[str, ...]
    width_hz: float  # to which the SNR refers
    snr_db: float
    basis: str  # what it was measured on

    @property
    def name(self) -> str:
        return f"{self.label} {self.mode}".rstrip()


_SUB_GHZ = ("433MHz", "868MHz", "915MHz")
_868_AND_915 = ("868MHz", "915MHz")
_2G4 = ("2.4GHz",)
_2G4_AND_5G8 = ("2.4GHz", "5.8GHz")
_BURST_LIMIT = "Not measured: the usual limit for visible bursts"

LINK_SENSITIVITIES = (
    LinkSensitivity("dji_droneid", "presence", _2G4_AND_5G8, 9e6, -11, "Real, 40 of 40"),
    LinkSensitivity("dji_droneid", "decoded", _2G4_AND_5G8, 9e6, -2, "Real, 100 of 100"),
    LinkSensitivity("dji_ocusync", "18 MHz video", _2G4_AND_5G8, 18e6, -7, "Real, 60 of 60"),
    LinkSensitivity("dji_ocusync", "9 MHz video", _2G4_AND_5G8, 9e6, -7, "Real, 20 of 20"),
    LinkSensitivity("dji_ocusync", "control", _2G4_AND_5G8, 2.2e6, 3, "Real, 4 of 4"),
    LinkSensitivity("dji_lightbridge", "video", _2G4_AND_5G8, 9.8e6, 0, _BURST_LIMIT),
    LinkSensitivity("dji_lightbridge", "control", _2G4_AND_5G8, 1.4e6, 0, _BURST_LIMIT),
    LinkSensitivity("analog_video", "", ("1.2GHz", *_2G4_AND_5G8), 6e6, -10, "Real, 20 of 20; 18 of 20 at 2.4 MS/s"),
    LinkSensitivity("expresslrs", "50 to 200 Hz", _SUB_GHZ, 500e3, -12, "Simulated, 60 of 60; 100 Hz Full 17 of 20"),
    LinkSensitivity("expresslrs", "250 Hz", _2G4, 812.5e3, -10, "Real, 20 of 20"),
    LinkSensitivity("expresslrs", "500 Hz", _2G4, 812.5e3, -7, "Real, 20 of 20"),
    LinkSensitivity("expresslrs", "FSK", _868_AND_915, 350e3, -5, "Simulated, 19 of 20"),
    LinkSensitivity("expresslrs", "FSK", _2G4, 290e3, -5, "Real, 20 of 20"),
    LinkSensitivity("expresslrs", "FLRC", _2G4, 650e3, -5, "Simulated, 20 of 20"),
    LinkSensitivity("mlrs", "LoRa", _SUB_GHZ, 500e3, 0, _BURST_LIMIT),
    LinkSensitivity("mlrs", "LoRa", _2G4, 812.5e3, 0, _BURST_LIMIT),
    LinkSensitivity("mlrs", "FSK", _SUB_GHZ, 150e3, 0, _BURST_LIMIT),
    LinkSensitivity("mlrs", "FLRC", _2G4, 650e3, 0, _BURST_LIMIT),
    LinkSensitivity("crossfire", "150 Hz", _868_AND_915, 170e3, -5, "Simulated, 20 of 20"),
    LinkSensitivity("frsky", "R9", _868_AND_915, 500e3, 0, _BURST_LIMIT),
    LinkSensitivity("frsky", "D16", _2G4, 150e3, -5, "Simulated, 10 of 10"),
    LinkSensitivity("frsky", "D8", _2G4, 80e3, -3, "Simulated, 5 of 5"),
    LinkSensitivity("flysky", "AFHDS 2A", _2G4, 650e3, -5, "Simulated, 10 of 10"),
    LinkSensitivity("flysky", "AFHDS", _2G4, 620e3, 0, _BURST_LIMIT),
    LinkSensitivity("spektrum", "DSMX", _2G4, 1e6, -5, "Simulated, 20 of 20"),
    LinkSensitivity("spektrum", "DSM2", _2G4, 1e6, 0, _BURST_LIMIT),
    LinkSensitivity("futaba", "S-FHSS", _2G4, 205e3, -5, "Simulated, 10 of 10"),
    LinkSensitivity("futaba", "T14 and T16", _2G4, 2e6, 0, _BURST_LIMIT),
    LinkSensitivity("radiolink", "", _2G4, 3e6, 0, _BURST_LIMIT),
    LinkSensitivity("skydroid", "", _2G4, 1.625e6, 0, _BURST_LIMIT),
    LinkSensitivity("vbar", "", _2G4, 375e3, 0, _BURST_LIMIT),
    LinkSensitivity("walkera", "", _2G4, 1e6, 0, _BURST_LIMIT),
    LinkSensitivity("xn297", "", _2G4, 1e6, 0, _BURST_LIMIT),
    LinkSensitivity("sik", "", _SUB_GHZ, 160e3, 0, _BURST_LIMIT),
)
