"""The calculated range of one of the node's receivers, for each link that it covers."""

from dronewatch.config.fields import BANDS
from dronewatch.config.inputs import RfConfig
from dronewatch.node import link_budget
from dronewatch.node.coverage import list_covered_labels
from dronewatch.node.link_budget import NoiseFigure, format_distance
from dronewatch.node.link_sensitivities import LINK_SENSITIVITIES
from dronewatch.rf.detectors.base import RfModels
from dronewatch.sources.base import Source
from dronewatch.sources.soapy import parse_driver_name

_RTL_SCHEMES = ("rtlsdr", "rtl_tcp")


def get_noise_figure(config: object) -> NoiseFigure:
    """Return the published noise figure of the receiver that a source's table names, or else the default."""
    if not isinstance(config, RfConfig):
        return link_budget.DEFAULT_NOISE_FIGURE
    if config.scheme in _RTL_SCHEMES:
        return link_budget.NOISE_FIGURES["rtlsdr"]
    driver_name = parse_driver_name(config) if config.scheme == "soapy" else ""
    if driver_name == "hackrf" and isinstance(config.gain, dict) and config.gain.get("AMP"):
        return link_budget.AMPLIFIED_HACKRF_NOISE_FIGURE
    return link_budget.NOISE_FIGURES.get(driver_name, link_budget.DEFAULT_NOISE_FIGURE)


def describe_ranges(source: Source, noise_figure: NoiseFigure, models: RfModels) -> list[str]:
    """Return the assumptions and then a table of ranges, or no lines if `source` covers none of the links."""
    rows = []
    for band_name, power in link_budget.TRANSMIT_POWERS.items():
        labels = list_covered_labels(source, BANDS[band_name], models)
        for link in LINK_SENSITIVITIES:
            if link.label in labels and band_name in link.band_names:
                distances_m = link_budget.compute_link_range(
                    band_name, width_hz=link.width_hz, snr_db=link.snr_db, noise_figure_db=noise_figure.value_db
                )
                rows.append((link.name, band_name, f"{power.eirp_mw:g} mW", *map(format_distance, distances_m)))
    if not rows:
        return []
    rows.insert(0, ("link", "band", "power", "near the ground", "free space"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    is_assumed = noise_figure is link_budget.DEFAULT_NOISE_FIGURE
    origin = "assumed" if is_assumed else f"published for {noise_figure.receiver_name}"
    lines = [
        "calculated, not measured: in a quiet band, with a 0 dBi antenna "
        f"and a noise figure of {noise_figure.value_db:g} dB ({origin})",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
    ]
    if len(source.tunings_hz) > 1:
        lines.append("these are for one tuning; a sweep spends less time on each, and has less range")
    return lines
