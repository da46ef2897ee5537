"""Regenerate docs/range.md from the link budget and the table of sensitivities, which `doctor` also uses."""

from dronewatch.node import link_budget
from dronewatch.node.link_sensitivities import LINK_SENSITIVITIES
from dronewatch.units import format_hz
from write_reference import REFERENCE_PATH, format_table

RANGE_PATH = REFERENCE_PATH.with_name("range.md")
DEFAULT_NOISE_FIGURE_DB = link_budget.DEFAULT_NOISE_FIGURE.value_db

INTRODUCTION = f"""# Range

`tools/write_range.py` generates this page from the code. **Every distance is calculated. None has been measured.**
`dronewatch doctor --config FILE` makes the same calculation for the node's own receivers and bands.

The SNR is the lowest tested in-band level at which at least 90% of trials alert within 3 s, on one tuning in a quiet
band. "Real" is a recorded signal with simulated noise and a simulated receiver; [Results](results.md) has the methods.
A figure that was measured in one band is applied to the link's other bands. A sweep, other traffic and man-made noise
all reduce the range. The distances are for each band in turn, and for a noise figure of {DEFAULT_NOISE_FIGURE_DB:g} dB.
"""
BUDGET = f"""## The link budget

The weakest usable signal is -174 dBm + 10 log10(width in Hz) + noise figure + SNR. The receiving antenna has 0 dBi and
no cable loss, and there is no margin for fading.

- **Free space** needs a clear line of sight: 6 dB doubles the range. Beyond {link_budget.RADIO_HORIZON_M / 1e3:g} km,
  an aircraft at 120 m is below the radio horizon.
- **Near the ground** has a path loss exponent of {link_budget.NEAR_GROUND_EXPONENT:g} beyond the first metre, as among
  houses and trees: 9 dB doubles the range. Use it for a handset. A site can differ from it by 10 dB or more.

Many transmitters exceed the following powers. Ten times the power gives 3.2 times the range in free space, and 2.2
times near the ground.
"""
NOISE_FIGURE_NOTE = """`doctor` uses the following noise figures at every frequency. Expect worse at low gain and at
5.8 GHz. A low-noise amplifier at the antenna brings any of them to a few decibels.
"""


def format_link_row(link):
    ranges = [
        link_budget.compute_link_range(
            name, width_hz=link.width_hz, snr_db=link.snr_db, noise_figure_db=DEFAULT_NOISE_FIGURE_DB
        )
        for name in link.band_names
    ]
    distances = ("; ".join(map(link_budget.format_distance, column)) for column in zip(*ranges, strict=True))
    name = f"`{link.label}` {link.mode}".rstrip()
    return name, f"{link.snr_db:g} dB", format_hz(link.width_hz), link.basis, "; ".join(link.band_names), *distances


def format_range_page():
    link_header = ("Link", "Lowest SNR", "Width", "Basis", "Bands", "Near the ground (calculated)")
    power_rows = [(name, f"{power.eirp_mw:g} mW", power.source) for name, power in link_budget.TRANSMIT_POWERS.items()]
    noise_figures = (
        *link_budget.NOISE_FIGURES.values(),
        link_budget.AMPLIFIED_HACKRF_NOISE_FIGURE,
        link_budget.DEFAULT_NOISE_FIGURE,
    )
    noise_rows = [(f"{figure.value_db:g} dB", figure.receiver_name, figure.source) for figure in noise_figures]
    sections = (
        INTRODUCTION,
        format_table((*link_header, "Free space (calculated)"), map(format_link_row, LINK_SENSITIVITIES)),
        BUDGET,
        format_table(("Band", "Radiated power (EIRP)", "Source"), power_rows),
        NOISE_FIGURE_NOTE,
        format_table(("Noise figure", "For", "Source"), noise_rows),
    )
    return "\n".join(sections)


if __name__ == "__main__":
    RANGE_PATH.write_text(format_range_page())
