"""The distance at which a link falls to a given SNR. It is calculated from stated assumptions, and never measured."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from dronewatch.config.fields import BANDS

_THERMAL_NOISE_DBM_PER_HZ = -174.0  # at 290 K
_SPEED_OF_LIGHT_M_S = 299_792_458.0
# The loss is that of free space up to 1 m, and then rises by 10 times the exponent for each decade of distance.
FREE_SPACE_EXPONENT = 2.0
NEAR_GROUND_EXPONENT = 3.0  # towns have 2.7 to 3.5 (Rappaport, Wireless Communications, table 4.2)
RADIO_HORIZON_M = 50e3  # between an aircraft at 120 m and an antenna at 2 m


class TransmitPower(NamedTuple):
    eirp_mw: float
    source: str


class NoiseFigure(NamedTuple):
    receiver_name: str
    value_db: float
    source: str


class LinkRange(NamedTuple):
    near_ground_m: float
    free_space_m: float


# By the name of a band in BANDS. The European limits are the lower ones, and so give the shorter ranges.
TRANSMIT_POWERS: Mapping[str, TransmitPower] = {
    "433MHz": TransmitPower(10, "The European limit on ERP (ETSI EN 300 220)"),
    "868MHz": TransmitPower(25, "The European limit on ERP in most of the band (ETSI EN 300 220)"),
    "915MHz": TransmitPower(100, "Assumed; the United States allow 1 W (47 CFR 15.247)"),
    "1.2GHz": TransmitPower(100, "Assumed; the band needs a licence"),
    "2.4GHz": TransmitPower(100, "The European limit (ETSI EN 300 328)"),
    "5.8GHz": TransmitPower(25, "The European limit (ETSI EN 300 440)"),
}

_LIBRE_SPACE_SOURCE = "Libre Space Foundation, at 1280 MHz"
_HACKRF_SOURCE = "hackrf-dev mailing list, January 2015, at 435 MHz"
DEFAULT_NOISE_FIGURE = NoiseFigure("any other receiver", 10, "Assumed")
AMPLIFIED_HACKRF_NOISE_FIGURE = NoiseFigure("a HackRF with AMP on", 11, _HACKRF_SOURCE)
# By the name of the SoapySDR module.
NOISE_FIGURES: Mapping[str, NoiseFigure] = {
    "rtlsdr": NoiseFigure("an RTL-SDR", 12, _LIBRE_SPACE_SOURCE),
    "airspy": NoiseFigure("an Airspy", 12, _LIBRE_SPACE_SOURCE),
    "plutosdr": NoiseFigure("a Pluto", 5, _LIBRE_SPACE_SOURCE),
    "lime": NoiseFigure("a LimeSDR", 15, _LIBRE_SPACE_SOURCE),
    "hackrf": NoiseFigure("a HackRF with AMP off", 22, _HACKRF_SOURCE),
}


def compute_link_range(band_name: str, *, width_hz: float, snr_db: float, noise_figure_db: float) -> LinkRange:
    """Return the distances at which a link in the middle of a band has `snr_db` in `width_hz`, with a 0 dBi antenna."""
    sensitivity_dbm = _THERMAL_NOISE_DBM_PER_HZ + 10 * math.log10(width_hz) + noise_figure_db + snr_db
    wavelength_m = _SPEED_OF_LIGHT_M_S / (sum(BANDS[band_name]) / 2)
    first_metre_loss_db = 20 * math.log10(4 * math.pi / wavelength_m)
    margin_db = 10 * math.log10(TRANSMIT_POWERS[band_name].eirp_mw) - first_metre_loss_db - sensitivity_dbm
    return LinkRange(
        near_ground_m=10 ** (margin_db / (10 * NEAR_GROUND_EXPONENT)),
        free_space_m=10 ** (margin_db / (10 * FREE_SPACE_EXPONENT)),
    )


def format_distance(distance_m: float) -> str:
    """Return `distance_m` to two significant digits, or as a bound if it is beyond the radio horizon."""
    if distance_m > RADIO_HORIZON_M:
        return f"over {RADIO_HORIZON_M / 1e3:g} km"
    rounded_m = float(f"{distance_m:.2g}")
    return f"{rounded_m / 1e3:g} km" if rounded_m >= 1e3 else f"{rounded_m:g} m"
