"""The schema of a link definition: a TOML file that states a link's burst dimensions, timing and hopping."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dronewatch.config.fields import Band, ConfigModel, Hertz, ensure_list, load_toml_model
from dronewatch.config.toml_files import list_toml_files
from dronewatch.errors import ConfigError
from dronewatch.messages import Kind

SHIPPED_DIRECTORY = Path(__file__).parent / "records"
MAX_BANDS = 8
_MAX_MODE_COUNT = 256
_MAX_INTERVAL_RATIO = 8


def _expand_range(values: tuple[float, ...], *, tolerance: float) -> tuple[float, ...]:
    """Return a minimum and a maximum: `values` if there are two, or one value with a relative `tolerance`."""
    if len(values) == 1:
        return (values[0] * (1 - tolerance), values[0] * (1 + tolerance))
    if len(values) != 2 or not values[0] < values[1]:
        raise ValueError(f"expected one value or [lowest, highest], got {list(values)}")
    return values


_Milliseconds = Annotated[float, Field(gt=0, le=2000)]
_AsList = BeforeValidator(ensure_list)
_BandwidthRange = AfterValidator(partial(_expand_range, tolerance=0.4))
_DurationRange = AfterValidator(partial(_expand_range, tolerance=0.15))
_IntervalRange = AfterValidator(partial(_expand_range, tolerance=0.003))


class LinkMode(ConfigModel):
    """One transmission mode of a link. It is periodic if it has `interval_ms`, and otherwise has `min_airtime`."""

    id: str = ""  # modes with one id are one link; suppression rules store it, so a shipped id never changes
    name: str = ""
    kind: Kind = "controller"
    bands: Annotated[tuple[Band, ...], _AsList, Field(max_length=MAX_BANDS)] = ()
    family: Annotated[tuple[str, ...], _AsList, Field(min_length=1)]
    bandwidth: Annotated[tuple[Annotated[Hertz, Field(ge=1e3)], ...], _AsList, _BandwidthRange]
    duration_ms: Annotated[tuple[_Milliseconds, ...], _AsList, _DurationRange]
    interval_ms: Annotated[tuple[_Milliseconds, ...], _AsList, _IntervalRange] | None = None
    jitter_ms: _Milliseconds = 0.03
    second_packet_ms: _Milliseconds | None = None
    packets_per_hop: Annotated[int, Field(ge=1, le=64)] | None = None
    several_packets_per_interval: bool = False
    fixed_channels: Annotated[int, Field(ge=1, le=16)] | None = None
    cycle_intervals: Annotated[int, Field(ge=1, le=1000)] = 1
    channel_grid: tuple[Hertz, Annotated[Hertz, Field(gt=0)]] | None = None
    min_airtime: Annotated[float, Field(gt=0, le=1)] | None = None
    telemetry_gap_ms: _Milliseconds | None = None  # from the end of a packet to a reply that takes the next slot
    # The exact LoRa parameters, with which the mode is also detected under the noise.
    spreading_factor: Annotated[tuple[Annotated[int, Field(ge=5, le=9)], ...], _AsList, Field(max_length=5)] = ()
    chirp_bandwidth: Annotated[Hertz, Field(ge=500e3, le=2e6)] | None = None
    preamble_symbols: Annotated[int, Field(ge=6, le=16)] = 8
    strict: bool = False  # the figures are approximate or close to everyday traffic's, so more evidence is required

    @model_validator(mode="after")
    def _validate_timing(self) -> Self:
        if (self.interval_ms is None) == (self.min_airtime is None):
            raise ValueError("give either interval_ms or, for a link with no repetition interval, min_airtime")
        if self.interval_ms is None:
            if not self.bands:
                raise ValueError("a mode without interval_ms needs bands")
            return self
        min_interval_ms, max_interval_ms = self.interval_ms
        if self.duration_ms[0] >= max_interval_ms:
            raise ValueError(
                f"duration_ms (at least {self.duration_ms[0]:g}) must be shorter than interval_ms "
                f"(at most {max_interval_ms:g}), which is measured from start to start"
            )
        if max_interval_ms > _MAX_INTERVAL_RATIO * min_interval_ms:
            raise ValueError(
                f"the highest interval_ms may be at most {_MAX_INTERVAL_RATIO} times the lowest, "
                f"got [{min_interval_ms:g}, {max_interval_ms:g}]"
            )
        return self

    @model_validator(mode="after")
    def _validate_chirp(self) -> Self:
        if bool(self.spreading_factor) != (self.chirp_bandwidth is not None):
            raise ValueError("give both spreading_factor and chirp_bandwidth, or neither")
        if self.spreading_factor and (self.interval_ms is None or "lora" not in self.family):
            raise ValueError('a mode with spreading_factor needs interval_ms and family = "lora"')
        return self


class LinkDefinition(ConfigModel):
    """One file. A mode's key at the top level is the default for every `[[mode]]` table."""

    label: Annotated[str, Field(min_length=1, max_length=64)]
    source: str = ""
    mode: Annotated[tuple[LinkMode, ...], Field(min_length=1)]

    @classmethod
    def list_valid_keys(cls) -> set[str]:
        return super().list_valid_keys() | LinkMode.list_valid_keys()

    @model_validator(mode="before")
    @classmethod
    def _apply_mode_defaults(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        modes: list[Any] = ensure_list(table.get("mode", {}))
        if not all(isinstance(mode, dict) for mode in modes):
            return table
        mode_defaults = {key: value for key, value in table.items() if key in LinkMode.model_fields}
        link_fields = {key: value for key, value in table.items() if key not in mode_defaults}
        return link_fields | {"mode": [mode_defaults | mode for mode in modes]}


def load_link_definitions(paths: Iterable[Path], family_names: Iterable[str]) -> list[LinkDefinition]:
    """Return the shipped definitions and those in `paths`, each a file or a directory of `.toml` files."""
    valid_families = set(family_names)
    links = []
    for file_path in list_toml_files((SHIPPED_DIRECTORY, *paths)):
        link = load_toml_model(LinkDefinition, file_path)
        unknown_families = {name for mode in link.mode for name in mode.family} - valid_families
        if unknown_families:
            raise ConfigError(
                f"{file_path}: the model has no family '{min(unknown_families)}'; "
                f"use one of {', '.join(sorted(valid_families))}"
            )
        links.append(link)
    mode_count = sum(len(link.mode) for link in links)
    if mode_count > _MAX_MODE_COUNT:
        raise ConfigError(f"the link definitions have {mode_count} modes; the limit is {_MAX_MODE_COUNT}")
    return links
