"""The loaded models and link definitions, and what they require of sources."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from dronewatch.config.ignore import IgnoreRule, SuppressionRule
from dronewatch.decoders.registry import load_decoders
from dronewatch.decoders.wifi_drone.rules import load_wifi_rules
from dronewatch.errors import ConfigError
from dronewatch.inference.bundle import MANIFEST_FILE, Manifest, read_manifest, select_bundles
from dronewatch.messages import Sensor
from dronewatch.outputs.capabilities import NodeCapabilities
from dronewatch.outputs.config import OutputsConfig

if TYPE_CHECKING:
    from dronewatch.inference.audio_model import AudioModel
    from dronewatch.inference.custom_model import CustomModel
    from dronewatch.inference.family_model import FamilyModel
    from dronewatch.inference.raw_slice_model import RawSliceModel, SliceFormat
    from dronewatch.rf.detectors.base import RfModels
    from dronewatch.rf.detectors.links.definition import LinkDefinition

_SIGNAL_NAMES = {"rf": "IQ", "acoustic": "audio"}
_TABLE_NAMES = {"rf": "[[rf]]", "acoustic": "[audio]"}


class ModelRegistry:
    """The shipped models or their replacements, with any custom models and link definitions. Sources share one.

    The user's files are loaded at once. The shipped models and the code that runs them are loaded on first use, which
    never comes for packet sources.
    """

    def __init__(
        self,
        model_directories: Iterable[Path] = (),
        link_paths: Iterable[Path] = (),
        wifi_rule_paths: Iterable[Path] = (),
    ) -> None:
        model_directories = list(model_directories)
        self._directories = select_bundles(model_directories)
        self._link_paths = list(link_paths)
        wifi_rules = load_wifi_rules(wifi_rule_paths)
        self.decoders = load_decoders(wifi_rules)
        self.custom_models: list[CustomModel] = []
        self.raw_slice_model: RawSliceModel | None = None
        user_definitions = self._load_user_files() if model_directories or self._link_paths else None
        # Equal for two registries that detect alike. A manifest holds the checksums of its ONNX files.
        self.fingerprint = (user_definitions, wifi_rules)

    @cached_property
    def family_model(self) -> "FamilyModel":
        from dronewatch.inference.family_model import FamilyModel
        from dronewatch.rf.burst_features import FEATURE_SPEC

        return FamilyModel(FEATURE_SPEC, self._directories["burst-family"][0])

    @cached_property
    def links(self) -> "Sequence[LinkDefinition]":
        from dronewatch.rf.detectors.links.definition import load_link_definitions

        custom_link_paths = [path for model in self.custom_models for path in model.link_paths]
        return load_link_definitions([*self._link_paths, *custom_link_paths], self.family_model.families)

    @cached_property
    def rf_models(self) -> "RfModels":
        from dronewatch.rf.detectors.base import RfModels

        return RfModels(self.family_model, self.links, self.custom_models, self.decoders)

    @cached_property
    def audio_model(self) -> "AudioModel":
        from dronewatch.inference.audio_model import AudioModel

        return AudioModel(self._directories["sound"][0])

    @cached_property
    def labels(self) -> list[str]:
        """Every label that an alert can have."""
        from dronewatch.rf.detectors.registry import list_coverage
        from dronewatch.tracking.fusion import FUSION_LABEL

        _, *audio_labels = read_manifest(self._directories["sound"][0]).classes  # the first class is "not a drone"
        labels = {FUSION_LABEL, *audio_labels, *self._decoder_labels}
        labels.update(coverage.label for coverage in list_coverage(self.rf_models))
        labels.update(label for model in self.custom_models for label in model.labels)
        if self.raw_slice_model:
            labels.update(self.raw_slice_model.classes)
        return sorted(labels)

    @property
    def capabilities(self) -> NodeCapabilities:
        from dronewatch.node.coverage import describe_coverage

        return NodeCapabilities(self.labels, partial(describe_coverage, models=self.rf_models))

    def get_needed_capabilities(self, config: OutputsConfig) -> NodeCapabilities:
        """Return the capabilities if `config` has the web server, their only reader. They load every detector."""
        return self.capabilities if config.web else NodeCapabilities()

    @property
    def suppression_rules(self) -> list[SuppressionRule]:
        return [rule for model in self.custom_models for rule in model.settings.suppression_rules]

    @property
    def keeps_real_samples(self) -> bool:
        """Whether real-valued recordings must be read as stored, and not converted to IQ."""
        return "rf" in self._slice_formats

    def has_same_input_format(self, other: "ModelRegistry", sensor: Sensor) -> bool:
        """Return whether both need the same buffer size and file reader for `sensor`, so a source can stay open."""
        return self._slice_formats.get(sensor) == other._slice_formats.get(sensor)

    def uses_detectors(self, sensor: Sensor) -> bool:
        """Return False if a raw-slice model replaces the detectors of `sensor`."""
        return sensor not in self._slice_formats

    def validate_sensors(self, sensors: Collection[Sensor]) -> None:
        """Raise ConfigError if a model requires a sensor that is not in `sensors`."""
        if self.raw_slice_model and any(sensor not in sensors for sensor in self._slice_formats):
            signals = " together with ".join(_SIGNAL_NAMES[sensor] for sensor in self._slice_formats)
            tables = " and ".join(_TABLE_NAMES[sensor] for sensor in self._slice_formats)
            directory = self.raw_slice_model.directory
            raise ConfigError(f"{directory} classifies {signals} (a node needs a source in {tables})")

    def validate_ignore_rules(self, rules: Iterable[IgnoreRule]) -> None:
        """Raise ConfigError if a rule has a label that no alert can have."""
        for rule in rules:
            if rule.label not in (None, *self._decoder_labels) and rule.label not in self.labels:
                raise ConfigError(f"ignore: unknown label '{rule.label}'; the labels are {', '.join(self.labels)}")

    def _load_user_files(self) -> "tuple[Sequence[LinkDefinition], list[Manifest]]":
        """Load the models and the links, and return the links and the manifests of all bundles."""
        from dronewatch.inference.custom_model import CustomModel
        from dronewatch.inference.raw_slice_model import RawSliceModel
        from dronewatch.rf.burst_features import FEATURE_SPEC

        directories = self._directories
        self.custom_models = [CustomModel(directory, FEATURE_SPEC) for directory in directories["lesson"]]
        self.raw_slice_model = RawSliceModel(directories["slices"][0]) if directories["slices"] else None
        return self.links, _read_manifests(directory for group in directories.values() for directory in group)

    @property
    def _decoder_labels(self) -> set[str]:
        return {label for decoder in self.decoders for label in decoder.labels}

    @property
    def _slice_formats(self) -> "dict[Sensor, SliceFormat]":
        return self.raw_slice_model.settings.inputs if self.raw_slice_model else {}


def _read_manifests(bundle_directories: Iterable[Path]) -> list[Manifest]:
    """Return the manifest of each bundle and of the bundles nested in it."""
    from dronewatch.inference.custom_model import AUDIO_SUBDIRECTORY, RF_SUBDIRECTORY

    return [
        read_manifest(directory)
        for bundle in bundle_directories
        for directory in (bundle, bundle / RF_SUBDIRECTORY, bundle / AUDIO_SUBDIRECTORY)
        if (directory / MANIFEST_FILE).exists()
    ]
