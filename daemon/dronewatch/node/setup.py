"""A configuration with its models and sources loaded. `run`, a reload and `doctor` validate it alike."""

from dataclasses import dataclass
from pathlib import Path

from dronewatch.errors import ConfigError
from dronewatch.node.config import Config
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.processors import has_fusion_sensors
from dronewatch.outputs.curve import load_server_keys
from dronewatch.outputs.sinks.group import validate_sinks
from dronewatch.outputs.zeromq import validate_endpoint
from dronewatch.sources.base import DriverContext, DwellRequirement, SourceSpec
from dronewatch.sources.registry import create_source_specs


@dataclass(frozen=True)
class NodeSetup:
    config: Config
    models: ModelRegistry
    source_specs: list[SourceSpec]

    @property
    def is_fused(self) -> bool:
        return has_fusion_sensors(spec.kind for spec in self.source_specs)

    def validate(self) -> None:
        """Raise a DronewatchError for any fault that a retry cannot correct. No device or socket is opened."""
        config = self.config
        self.models.validate_ignore_rules(config.ignore)
        if all(spec.error for spec in self.source_specs):
            raise ConfigError("; ".join(str(spec.error) for spec in self.source_specs))
        self.models.validate_sensors({spec.sensor for spec in self.source_specs if not spec.is_packet_source})
        # Loading a model validates it.
        if config.rf:
            _ = self.models.rf_models
        if config.audio:
            _ = self.models.audio_model
        validate_endpoint(config.zmq.bind)
        if config.zmq.secret_key:
            load_server_keys(config.zmq.secret_key, config.zmq.clients)
        validate_sinks(config)


def load_setup(config: Config, config_path: Path) -> NodeSetup:
    """Load the models and describe the sources that `config` names, and validate the whole."""
    models = ModelRegistry(config.node.models, config.node.links, config.node.wifi_rules)
    dwell_requirements: list[DwellRequirement] = []
    if config.rf:
        from dronewatch.rf.detectors.registry import list_dwell_requirements

        dwell_requirements = list_dwell_requirements()
    context = DriverContext(config_path.parent, dwell_requirements, models.keeps_real_samples)
    setup = NodeSetup(config, models, create_source_specs(config.source_configs, context))
    setup.validate()
    return setup
