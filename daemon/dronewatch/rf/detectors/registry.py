"""The list of IQ detectors. Detections of one epoch are reported in this order."""

from importlib import import_module

from dronewatch.rf.detectors.base import Coverage, DetectorSpec, RfModels
from dronewatch.sources.base import DwellRequirement

DETECTOR_MODULES = [
    "dronewatch.rf.detectors.droneid.detector",
    "dronewatch.rf.detectors.droneid.stream_detector",
    "dronewatch.rf.detectors.wifi.detector",
    "dronewatch.rf.detectors.ble.detector",
    "dronewatch.rf.detectors.ocusync.detector",
    "dronewatch.rf.detectors.weak_ocusync.detector",
    "dronewatch.rf.detectors.analog_video",
    "dronewatch.rf.detectors.weak_video.detector",
    "dronewatch.rf.detectors.custom_waveform",
    "dronewatch.rf.detectors.links.detector",
    "dronewatch.rf.detectors.weak_lora.detector",
    "dronewatch.rf.detectors.weak_fsk.detector",
    "dronewatch.rf.detectors.unknown_link.detector",
]


def load_detector_specs() -> list[DetectorSpec]:
    return [import_module(module_name).SPEC for module_name in DETECTOR_MODULES]


def list_coverage(models: RfModels) -> list[Coverage]:
    return [coverage for spec in load_detector_specs() for coverage in spec.list_coverage(models)]


def list_dwell_requirements() -> list[DwellRequirement]:
    return [requirement for spec in load_detector_specs() for requirement in spec.dwell_requirements]
