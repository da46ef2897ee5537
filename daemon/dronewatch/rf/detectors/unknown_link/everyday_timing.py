"""The everyday systems that hop at a steady interval, each identified by its time grid and its burst dimensions.

A control link with the grid and the dimensions of one of them cannot be told from it, and does not alert unless a link
definition lists it. LoRa bursts are exempt from all but the test for an oven.
"""

import numpy as np

from dronewatch.rf.detectors.links.bluetooth_rejection import SLOT_S
from dronewatch.rf.detectors.links.train_subsets import SENSOR_SLOT_UNIT_S, USB_FRAME_S, keeps_to_frame
from dronewatch.rf.detectors.unknown_link.groups import BurstGroup
from dronewatch.rf.detectors.unknown_link.interval_search import (
    IntervalFit,
    compute_grid_coherence,
    is_multiple,
    is_on_grid,
)

# Relative errors of an interval. Each includes 100 ppm for the receiver's clock.
_NETWORK_CLOCK_ERROR = 1e-4
_CRYSTAL_CLOCK_ERROR = 2e-4
_SLEEP_CLOCK_ERROR = 6e-4  # Bluetooth LE and USB both allow 500 ppm
_TELEVISION_CLOCK_ERROR = 1.5e-3  # NTSC's fields are 0.1% slower than the mains
_MAINS_CLOCK_ERROR = 4e-3

_BAND_2G4_HZ = (2.395e9, 2.489e9)
# Half of the highest sample rate. A smaller frequency is an offset from an unknown tuning.
_MAX_OFFSET_HZ = 125e6
_MAX_SUB_GHZ_HZ = 1e9
# The measured widths of GFSK at 1 and 2 Mb/s, from 0.24 MHz for Bluetooth Classic, with a margin.
_BLUETOOTH_WIDTHS_HZ = (0.18e6, 2.8e6)
# Bursts are on Bluetooth's slots above this coherence, which half of them reach if the others are at random times.
_MIN_SLOT_COHERENCE = 0.25
_MAX_BLUETOOTH_DURATION_S = 3e-3  # five slots
_BLUETOOTH_CHANNEL_SPACING_HZ = 1e6
_BLE_CHANNEL_SPACING_HZ = 2e6  # on the even megahertz
# Bursts are on a grid of channels if the mean cosine of their phases there exceeds this.
_MIN_CHANNEL_COHERENCE = 0.7
_MIN_BLE_PACKETS_PER_EVENT = 1.3
# On those channels, a hopper of which one hop in eight is visible has a median gap of 6 intervals. Sparser bursts are
# connection events.
_MAX_HOP_GAP_SLOTS_ON_BLE_CHANNELS = 16
_BLE_INTERVAL_UNITS_S = np.array([2 * SLOT_S])

_CONSOLE_FRAME_S = 8e-3
# The longest packet of a mouse's radio lasts 0.33 ms. A console's controller reports less often, and may send more.
_MAX_MOUSE_DURATION_S = 0.37e-3
_MAX_CONSOLE_DURATION_S = 0.6e-3
_MIN_CONSOLE_INTERVAL_S = 3e-3
# Narrower FSK at a multiple of 10 ms is neither an oven nor a channel of 802.15.4.
_MAX_NARROW_FSK_WIDTH_HZ = 0.6e6
_DECT_SLOT_S = 10e-3 / 24
_MAX_CORDLESS_DURATION_S = 1.2e-3
_CELLULAR_SLOT_S = 0.5e-3
_CELLULAR_DURATION_TOLERANCE_S = 0.1e-3  # one symbol may be omitted
_MAX_RESOURCE_BLOCK_WIDTH_HZ = 0.24e6
_GSM_SLOT_S = 15e-3 / 26
_GSM_MAX_WIDTH_HZ = 0.35e6
_TETRA_SLOT_S = 85e-3 / 6
_MAINS_HALF_CYCLES_S = (1 / 100, 1 / 120)
# The steady part of an oven's burst resembles narrow FSK, and moves by up to this much between cycles.
_MAX_OVEN_SPAN_HZ = 4e6
_MAX_OVEN_INTERVAL_S = 21e-3  # one cycle
_MAINS_REASON = "mains or television timing"
_DECT_BAND_HZ = (1880e6, 1930e6)

# The frames of game controllers, cordless phones and cellular voice. A few transmitters with one of these periods
# often fit a shorter grid by chance, and occupy only a few of its slots in each frame.
_FRAMES_S = np.array([8e-3, 10e-3, 20e-3, 40e-3, 80e-3])


def identify_everyday_system(train: BurstGroup, group: BurstGroup, fit: IntervalFit) -> str | None:
    """Return the system whose timing `train` has, if any. `train` is the bursts of `group` that are on `fit`."""
    may_be_2g4 = _BAND_2G4_HZ[0] < train.center_hz < _BAND_2G4_HZ[1] or abs(train.center_hz) < _MAX_OFFSET_HZ
    has_oven_span = may_be_2g4 and train.span_hz < _MAX_OVEN_SPAN_HZ
    if train.family == "lora":  # of the everyday systems, only an oven's drifting carrier resembles a chirp
        return _MAINS_REASON if has_oven_span and _has_mains_interval(fit) else None
    has_bluetooth_width = _BLUETOOTH_WIDTHS_HZ[0] < train.width_hz < _BLUETOOTH_WIDTHS_HZ[1]
    # A receiver's image or a wrong tuning shows Bluetooth in any band, where all of its figures must match.
    if has_bluetooth_width and _has_bluetooth_slots_and_channels(train, fit):
        return "Bluetooth timing"
    if may_be_2g4 and has_bluetooth_width:
        if _has_bluetooth_timing(train, group, fit):
            return "Bluetooth timing"
        may_be_console = fit.interval_s > _MIN_CONSOLE_INTERVAL_S or train.width_hz > _MAX_NARROW_FSK_WIDTH_HZ
        is_short = train.duration_s < (_MAX_CONSOLE_DURATION_S if may_be_console else _MAX_MOUSE_DURATION_S)
        # The packets of several controllers in one console frame can fit any fraction of that frame.
        frame_fraction_s = _CONSOLE_FRAME_S / max(1, round(_CONSOLE_FRAME_S / fit.interval_s))
        if is_short and any(is_multiple(fit, unit_s, _SLEEP_CLOCK_ERROR) for unit_s in (USB_FRAME_S, frame_fraction_s)):
            return "mouse or game controller timing"
    is_dect = _DECT_BAND_HZ[0] < train.center_hz < _DECT_BAND_HZ[1] and train.family == "fsk"
    if train.duration_s < _MAX_CORDLESS_DURATION_S and (
        is_dect or is_multiple(fit, _DECT_SLOT_S, _CRYSTAL_CLOCK_ERROR)
    ):
        return "cordless phone timing"
    is_narrow_fsk = train.family == "fsk" and train.width_hz < _MAX_NARROW_FSK_WIDTH_HZ
    if train.center_hz < _MAX_SUB_GHZ_HZ and _is_on_slots(train, fit, SENSOR_SLOT_UNIT_S, _CRYSTAL_CLOCK_ERROR):
        return "meter or sensor network timing"
    if _has_cellular_timing(train, fit):
        return "cellular timing"
    if (has_oven_span or not is_narrow_fsk) and _has_mains_interval(fit):
        return _MAINS_REASON
    may_be_slots = train.duration_s < _MAX_CORDLESS_DURATION_S or fit.interval_s < _FRAMES_S[0] / 2
    if may_be_slots and keeps_to_frame(train.members, fit.interval_s, _FRAMES_S):
        return "cordless phone or cellular frames"
    if may_be_2g4 and _keeps_to_mains_cycle(train, fit):
        return "microwave oven timing"
    return None


def _has_mains_interval(fit: IntervalFit) -> bool:
    clock_error = _MAINS_CLOCK_ERROR if fit.interval_s < _MAX_OVEN_INTERVAL_S else _TELEVISION_CLOCK_ERROR
    return any(is_multiple(fit, period_s, clock_error) for period_s in _MAINS_HALF_CYCLES_S)


def _keeps_to_mains_cycle(train: BurstGroup, fit: IntervalFit) -> bool:
    """Return whether a mains cycle is a whole number of intervals, of which `train` occupies only a few."""
    slot_counts = 2 * np.array(_MAINS_HALF_CYCLES_S) / fit.interval_s
    is_whole = np.abs(slot_counts - np.rint(slot_counts)) < _MAINS_CLOCK_ERROR * slot_counts
    cycles_s = fit.interval_s * np.rint(slot_counts[is_whole])
    return len(cycles_s) > 0 and keeps_to_frame(train.members, fit.interval_s, cycles_s)


def _has_bluetooth_slots_and_channels(train: BurstGroup, fit: IntervalFit) -> bool:
    if train.duration_s > _MAX_BLUETOOTH_DURATION_S or not is_multiple(fit, SLOT_S, _CRYSTAL_CLOCK_ERROR):
        return False
    channel_phasors = np.exp(2j * np.pi * train.select_exact_centers_hz() / _BLUETOOTH_CHANNEL_SPACING_HZ)
    return bool(abs(channel_phasors.mean()) > _MIN_CHANNEL_COHERENCE)


def _has_bluetooth_timing(train: BurstGroup, group: BurstGroup, fit: IntervalFit) -> bool:
    if is_multiple(fit, SLOT_S, _SLEEP_CLOCK_ERROR):
        return True
    # Some subset of Bluetooth's slots fits almost any interval, and so do the later packets of a connection event.
    hop_starts_s = group.members["start_s"][fit.is_hop_start & fit.is_on_grid]
    if compute_grid_coherence(hop_starts_s, SLOT_S) > _MIN_SLOT_COHERENCE:
        return True
    channel_phases = 2 * np.pi * train.select_exact_centers_hz() / _BLE_CHANNEL_SPACING_HZ
    if np.cos(channel_phases).mean() < _MIN_CHANNEL_COHERENCE:
        return False
    has_events = len(train.members) >= _MIN_BLE_PACKETS_PER_EVENT * len(hop_starts_s)
    if has_events or len(hop_starts_s) < 2:
        return True
    is_sparse = np.median(np.diff(hop_starts_s)) > _MAX_HOP_GAP_SLOTS_ON_BLE_CHANNELS * fit.interval_s
    return bool(is_sparse) or keeps_to_frame(train.members, fit.interval_s, _BLE_INTERVAL_UNITS_S)


def _has_cellular_timing(train: BurstGroup, fit: IntervalFit) -> bool:
    if train.width_hz < _GSM_MAX_WIDTH_HZ and is_multiple(fit, _TETRA_SLOT_S, _NETWORK_CLOCK_ERROR):
        return True
    if train.width_hz < _GSM_MAX_WIDTH_HZ and _fills_slots(train, fit, _GSM_SLOT_S):
        return True
    # A single resource block has an almost constant envelope, and can be classified as FSK. It lasts for one slot,
    # or for whole subframes.
    if train.family == "fsk":
        unit_s = _CELLULAR_SLOT_S if train.duration_s < 1.5 * _CELLULAR_SLOT_S else 2 * _CELLULAR_SLOT_S
        return train.width_hz < _MAX_RESOURCE_BLOCK_WIDTH_HZ and _fills_slots(train, fit, unit_s)
    # A downlink's resource blocks start with or without the control region, which biases the fitted interval.
    is_on_slots = _is_on_slots(train, fit, _CELLULAR_SLOT_S, _NETWORK_CLOCK_ERROR)
    return is_on_slots or _fills_slots(train, fit, 2 * _CELLULAR_SLOT_S, _SLEEP_CLOCK_ERROR)


def _is_on_slots(train: BurstGroup, fit: IntervalFit, slot_s: float, clock_error: float) -> bool:
    """Return whether the interval is a multiple of `slot_s`, or most gaps are, so that the interval is a divisor."""
    return is_multiple(fit, slot_s, clock_error) or is_on_grid(train.members, slot_s)


def _fills_slots(train: BurstGroup, fit: IntervalFit, slot_s: float, clock_error: float = _NETWORK_CLOCK_ERROR) -> bool:
    """Return whether both the interval and the burst duration are whole numbers of `slot_s`."""
    duration_error_s = abs(train.duration_s - max(1, round(train.duration_s / slot_s)) * slot_s)
    return duration_error_s < _CELLULAR_DURATION_TOLERANCE_S and is_multiple(fit, slot_s, clock_error)
