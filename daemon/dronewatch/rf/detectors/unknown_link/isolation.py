"""Tell packets from fragments. A packet starts and ends in silence; a fragment adjoins the rest of its signal.

The segmenter divides a signal whose spectrum changes, such as an oven's, a cell's or a slow chirp, into several bursts.
These repeat with the signal at several frequencies, so that their timing alone cannot tell them from a hopper.
"""

from dronewatch.dsp.arrays import Array, Records, jit_kernel, jit_without_refcounts

# A neighbour adjoins a burst if it is active within this many rows of the burst's start or end.
_EDGE_TOLERANCE_ROWS = 3
# The gap between their bands must be below the burst's width, or below this many bins.
_MAX_GAP_BINS = 4
# A neighbour with a smaller fraction of the burst's power is the burst's own splatter.
_MIN_POWER_FRACTION = 0.25
# The segmenter may also report one faint burst around a few packets. It has their mean power, and a lower SNR.
_MAX_ENVELOPE_POWER_RATIO = 1.5
_MAX_ENVELOPE_SNR_RATIO = 0.35
_MAX_ENVELOPE_DURATION_RATIO = 10
# After any silence, a neighbour on the same channel is a reply or the next packet. Its centre is within this fraction
# of the burst's width, and its width is within this ratio.
_CHANNEL_TOLERANCE_WIDTHS = 0.25
_MAX_WIDTH_RATIO = 1.5


@jit_kernel
def mark_adjoined_bursts(bursts: Records, is_wifi: Array, row_duration_s: float, bin_hz: float) -> None:
    """Set `is_adjoined` in each of `bursts`, which are in order of start time, that another one adjoins.

    `is_wifi` has one element for each burst.
    """
    for i in range(len(bursts)):
        limit_s = bursts[i]["start_s"] + bursts[i]["duration_s"] + _EDGE_TOLERANCE_ROWS * row_duration_s
        for j in range(i + 1, len(bursts)):
            if bursts[j]["start_s"] > limit_s:
                break
            if bursts[i]["is_new"] or bursts[j]["is_new"]:
                bursts[i]["is_adjoined"] |= _is_adjoined(bursts, i, j, is_wifi[j], row_duration_s, bin_hz)
                bursts[j]["is_adjoined"] |= _is_adjoined(bursts, j, i, is_wifi[i], row_duration_s, bin_hz)


@jit_without_refcounts
def _is_adjoined(
    bursts: Records, index: int, neighbour_index: int, is_wifi: bool, row_duration_s: float, bin_hz: float
) -> bool:
    burst = bursts[index]
    neighbour = bursts[neighbour_index]
    width_hz = burst["width_hz"]
    distance_hz = abs(neighbour["center_hz"] - burst["center_hz"])
    if distance_hz - (neighbour["width_hz"] + width_hz) / 2 > max(width_hz, _MAX_GAP_BINS * bin_hz):
        return False
    snr_ratio = neighbour["snr"] / burst["snr"]
    power_ratio = snr_ratio * neighbour["width_hz"] / width_hz
    is_envelope = (
        snr_ratio < _MAX_ENVELOPE_SNR_RATIO
        and power_ratio < _MAX_ENVELOPE_POWER_RATIO
        and neighbour["duration_s"] < _MAX_ENVELOPE_DURATION_RATIO * burst["duration_s"]
    )
    if is_envelope or power_ratio < _MIN_POWER_FRACTION:
        return False
    # How far the neighbour extends before and after the burst, and the silence between them. Each may be negative.
    lead_s = burst["start_s"] - neighbour["start_s"]
    lag_s = neighbour["duration_s"] - burst["duration_s"] - lead_s
    gap_s = max(lead_s, lag_s) - neighbour["duration_s"]
    tolerance_s = _EDGE_TOLERANCE_ROWS * row_duration_s
    has_width = 1 / _MAX_WIDTH_RATIO < neighbour["width_hz"] / width_hz < _MAX_WIDTH_RATIO
    if has_width and distance_hz < _CHANNEL_TOLERANCE_WIDTHS * width_hz:
        return bool(gap_s < row_duration_s / 2)
    if is_wifi:
        # Wi-Fi overlaps most packets of a hopper in a busy band, so it counts only if it determines an edge: the burst
        # is a part of it, or is a packet whose start it has masked.
        return bool(abs(min(lead_s, lag_s)) < tolerance_s or abs(lead_s - neighbour["duration_s"]) < tolerance_s)
    return bool(max(lead_s, lag_s) > -tolerance_s)
