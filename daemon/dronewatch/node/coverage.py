"""What a node's sources can detect, computed from the declarations of the detectors and the decoders."""

from collections.abc import Iterable, Sequence

from dronewatch.config.fields import BANDS, format_band
from dronewatch.protocols import ble, ieee80211
from dronewatch.rf.detectors.base import ANY_BAND, Coverage, RfModels
from dronewatch.rf.detectors.registry import list_coverage
from dronewatch.sources.base import PacketSource, Source
from dronewatch.sources.sweep import merge_ranges
from dronewatch.tracking.track import UNKNOWN_LINK_LABEL

_Band = tuple[float, float]
_Texts = tuple[str, str]  # for the covered and for the missing part of a band; "" where there is none
# A band that is not itself a preset is reported as its parts in these presets, which do not overlap.
_DISJOINT_PRESETS = ("433MHz", "868MHz", "915MHz", "1.2GHz", "2.4GHz", "5.2GHz", "5.8GHz")
_MAX_LISTED_RANGES = 4
_TRANSPORT_NAMES = {ble.LINK_TYPE: "Bluetooth", ieee80211.LINK_TYPE: "Wi-Fi"}
# A partly covered band is never rounded to 0% or 100%.
_MIN_REPORTED_FRACTION = 0.01
_MAX_REPORTED_FRACTION = 0.99


def describe_coverage(sources: Sequence[Source | PacketSource], models: RfModels) -> tuple[list[str], list[str]]:
    """Return what `sources` can detect and what they cannot, each as a label and its bands, in registry order.

    A band that is partly covered is in the first list with the fraction, and in the second with the missing ranges.
    """
    packet_sources = [source for source in sources if isinstance(source, PacketSource)]
    sample_sources = [source for source in sources if not isinstance(source, PacketSource)]
    groups: dict[tuple[str, str, str], list[Coverage]] = {}
    for coverage in list_coverage(models):
        for band in _split_band(coverage.band):
            key = (coverage.label, coverage.link_type, _get_band_name(band))
            groups.setdefault(key, []).append(coverage._replace(band=band))
    band_texts: dict[tuple[str, str], list[_Texts]] = {}  # by label and link type
    for (label, link_type, band_name), coverages in groups.items():
        band_texts.setdefault((label, link_type), []).append(_describe_band(band_name, coverages, sample_sources))
    for label, link_type in _list_adapter_labels(models):
        band_texts.setdefault((label, link_type), [])
    covered_texts: dict[str, list[str]] = {label: [] for label, _ in band_texts}
    missing_texts: dict[str, list[str]] = {label: [] for label, _ in band_texts}
    for (label, link_type), texts in sorted(band_texts.items()):
        covered = [covered_text for covered_text, _ in texts if covered_text]
        missing = [missing_text for _, missing_text in texts if missing_text]
        if link_type:
            covered, missing = _describe_transport(link_type, covered, packet_sources, has_gaps=bool(missing))
        covered_texts[label] += covered
        missing_texts[label] += missing
    detectable = _format_labels(covered_texts)
    undetectable = _format_labels(missing_texts)
    if any(source.sensor == "acoustic" for source in sources):
        detectable.append("the sound of rotors")
    else:
        undetectable.append("the sound of rotors")
    return detectable, undetectable


def is_any_signal_detectable(source: Source, models: RfModels) -> bool:
    """Return whether a receiver covers any part of a known signal's bands, at a sufficient sample rate."""
    coverages = (coverage for coverage in list_coverage(models) if coverage.label != UNKNOWN_LINK_LABEL)
    return _is_any_part_covered(coverages, [source])


def list_covered_labels(source: Source, band: _Band, models: RfModels) -> set[str]:
    """Return the labels that a receiver can detect in any part of `band`."""
    low_hz, high_hz = band
    parts = [
        coverage._replace(band=(max(low_hz, coverage.band[0]), min(high_hz, coverage.band[1])))
        for coverage in list_coverage(models)
    ]
    return {part.label for part in parts if part.band[0] <= part.band[1] and _is_any_part_covered([part], [source])}


def _list_adapter_labels(models: RfModels) -> list[tuple[str, str]]:
    """Return each label that packet sources can raise, paired with each link type that carries it."""
    return [
        (label, link_type)
        for link_type in _TRANSPORT_NAMES
        for decoder in models.decoders
        if link_type in decoder.link_types
        for label in sorted(decoder.labels)
    ]


def _describe_transport(
    link_type: str, receiver_texts: Sequence[str], sources: Sequence[PacketSource], *, has_gaps: bool
) -> tuple[list[str], list[str]]:
    """Return the texts for the channels of `link_type` that are covered, and for the others, which are not listed.

    `receiver_texts` and `has_gaps` describe the coverage of the IQ receivers, to which that of `sources` is added.
    """
    name = _TRANSPORT_NAMES[link_type]
    covered_texts = [f"{name} in {text}" for text in receiver_texts]
    if tunings := [source.tunings_hz for source in sources if link_type in source.link_types]:
        if link_type != ieee80211.LINK_TYPE or not all(tunings):
            return [name], []
        tunings_hz = {center_hz for source_tunings_hz in tunings for center_hz in source_tunings_hz}
        channels = [str(number) for number, hz in ieee80211.CHANNEL_CENTERS_HZ.items() if hz in tunings_hz]
        covered_texts.append(f"{name} {'channels' if len(channels) > 1 else 'channel'} {', '.join(channels)}")
    if not covered_texts:
        return [], [name]
    return covered_texts, [f"other {name} channels"] if has_gaps else []


def _is_any_part_covered(coverages: Iterable[Coverage], sources: Sequence[Source]) -> bool:
    return any(_find_gaps(coverage, sources) != [coverage.band] for coverage in coverages)


def _describe_band(band_name: str, coverages: Sequence[Coverage], sources: Sequence[Source]) -> _Texts:
    if not _is_any_part_covered(coverages, sources):
        return "", band_name
    # A hopping signal is detected in any part of its band, so only the others can be missed in a gap.
    fixed_coverages = [coverage for coverage in coverages if not coverage.is_hopping]
    coverages = fixed_coverages or coverages
    narrowest = min(coverages, key=lambda coverage: coverage.min_sample_rate)
    bands = merge_ranges(coverage.band for coverage in coverages)
    gaps = [gap for band in bands for gap in _find_gaps(narrowest._replace(band=band), sources)]
    if not gaps or bands == [ANY_BAND]:
        return band_name, ""
    total_hz = _sum_widths(bands)
    if total_hz:
        fraction = min(max(1 - _sum_widths(gaps) / total_hz, _MIN_REPORTED_FRACTION), _MAX_REPORTED_FRACTION)
        covered_text = f"{fraction:.0%} of {band_name}"
    else:
        covered_text = f"{len(bands) - len(gaps)} of {len(bands)} channels of {band_name}"
    if not fixed_coverages:
        return covered_text, ""
    gap_texts = [_format_range(gap) for gap in gaps[:_MAX_LISTED_RANGES]]
    if len(gaps) > _MAX_LISTED_RANGES:
        gap_texts.append(f"{len(gaps) - _MAX_LISTED_RANGES} more ranges of {band_name}")
    return covered_text, ", ".join(gap_texts)


def _find_gaps(coverage: Coverage, sources: Sequence[Source]) -> list[_Band]:
    """Return the parts of `coverage.band` that no source with at least its `min_sample_rate` receives."""
    margin_hz = coverage.min_edge_distance_hz
    passbands = merge_ranges(
        (center_hz - source.sample_rate / 2 + margin_hz, center_hz + source.sample_rate / 2 - margin_hz)
        for source in sources
        if source.sample_rate >= coverage.min_sample_rate
        for center_hz in source.tunings_hz
    )
    start_hz, stop_hz = coverage.band
    gaps = []
    for low_hz, high_hz in passbands:
        if high_hz <= start_hz or low_hz >= stop_hz:
            continue
        if low_hz > start_hz:
            gaps.append((start_hz, low_hz))
        if high_hz >= stop_hz:
            return gaps
        start_hz = high_hz
    return [*gaps, (start_hz, stop_hz)]


def _sum_widths(bands: Iterable[_Band]) -> float:
    return sum(high_hz - low_hz for low_hz, high_hz in bands)


def _split_band(band: _Band) -> list[_Band]:
    """Return the parts of `band` that are in presets, or `band` if it is a preset or is in none."""
    if band == ANY_BAND or band in BANDS.values():
        return [band]
    start_hz, stop_hz = band
    presets = (BANDS[name] for name in _DISJOINT_PRESETS)
    parts = [
        (max(low_hz, start_hz), min(high_hz, stop_hz))
        for low_hz, high_hz in presets
        if start_hz < high_hz and stop_hz > low_hz
    ]
    return parts or [band]


def _get_band_name(band: _Band) -> str:
    """Return a name that the `bands` setting accepts, or "any band"."""
    if band == ANY_BAND:
        return "any band"
    containing = (name for name in _DISJOINT_PRESETS if BANDS[name][0] <= band[0] and band[1] <= BANDS[name][1])
    return next(containing, format_band(band))


def _format_labels(texts_by_label: dict[str, list[str]]) -> list[str]:
    return [f"{label} ({', '.join(texts)})" for label, texts in texts_by_label.items() if texts]


def _format_range(band: _Band) -> str:
    low_mhz, high_mhz = (f"{round(edge_hz / 1e6, 2):g}" for edge_hz in band)
    return f"{low_mhz} MHz" if band[0] == band[1] else f"{low_mhz}-{high_mhz} MHz"
