"""The checks of `dronewatch doctor`."""

import math
import os
import statistics
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple

from dronewatch.config.fields import load_toml_model
from dronewatch.dsp.sample_formats import get_offset_and_scale
from dronewatch.errors import DeviceError, DronewatchError, OutputError
from dronewatch.messages import Alert
from dronewatch.node.config import Config
from dronewatch.node.coverage import describe_coverage, is_any_signal_detectable
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.permanent_emitter_store import read_learning_state
from dronewatch.node.pipeline import PacketPipeline, Pipeline, create_pipeline
from dronewatch.node.processors import ProcessorSettings, create_processor
from dronewatch.node.range_estimate import describe_ranges, get_noise_figure
from dronewatch.node.result_router import ResultRouter, create_source_context
from dronewatch.node.setup import NodeSetup, load_setup
from dronewatch.node.warm_up import warm_up_source
from dronewatch.outputs.emitter_formatting import format_emitter_table
from dronewatch.outputs.probes import probe_outputs
from dronewatch.results import EpochResult
from dronewatch.sim.catalogue import make_scene
from dronewatch.sources.base import PacketSource, Source, SourceSpec
from dronewatch.sources.registry import load_drivers
from dronewatch.tracking.permanent_emitters import LearningState, PermanentEmitters
from dronewatch.tracking.tracker import AlertTracker
from dronewatch.units import format_hz

_MIN_AUDIO_DURATION_S = 1.5  # longer than one analysis window
_CAPTURE_TIMEOUT_FACTOR = 2  # a capture times out after this multiple of its duration, plus the margin
_CAPTURE_TIMEOUT_MARGIN_S = 3
_CAPTURE_JOIN_TIMEOUT_S = 1.0
_SAMPLE_RATE_TOLERANCE = 0.01  # a larger relative difference from the expected rate is reported

# The gain is right if the noise exercises the least significant bits, and leaves headroom for strong signals.
_MIN_NOISE_QUANTISATION_STEPS = 1.0  # RMS, in both I and Q
_MIN_NOISE_FLOOR_DBFS = -65.0  # for sample formats whose quantisation step is smaller
_MAX_NOISE_FLOOR_DBFS = -20.0
_MAX_CLIPPED_FRACTION = 0.005
_MIN_AUDIO_LEVEL_DBFS = -80.0
_GAIN_MARGIN_DB = 6  # the advised change brings the level this far inside the limits
_MAX_GAIN_INCREASE_DB = 30

_BENCHMARK_SIGNALS = (("expresslrs-2g4-250", 12.0), ("wifi", 12.5), ("bluetooth", 12.0), ("bluetooth", 15.0))
_MAX_CORE_UTILISATION = 0.6  # one core processes one receiver, and needs headroom for load peaks


class DiagnosticResult(NamedTuple):
    # Printed, except for "heading". An empty kind continues the previous result.
    kind: Literal["heading", "found", "ok", "advice", "PROBLEM", "sees", "misses", "range", ""]
    text: str


def run_diagnostics(config_path: Path | None, duration_s: float) -> Iterator[DiagnosticResult]:
    """Yield the results under their headings. Every configured source is read for `duration_s`."""
    setup = load_setup(load_toml_model(Config, config_path), config_path) if config_path else None
    yield DiagnosticResult("heading", "Devices")
    yield from _list_devices()
    working_sources = (yield from _check_sources(setup, duration_s)) if setup else []
    yield DiagnosticResult("heading", "This computer")
    sample_sources = [source for source in working_sources if not isinstance(source, PacketSource)]
    yield _check_throughput([source.sample_rate for source in sample_sources if source.sensor == "rf"])
    if setup is None:
        yield DiagnosticResult("advice", "give --config to test the configured sources and list the links they cover")
        return
    yield DiagnosticResult("heading", "Outputs")
    for name, error in probe_outputs(setup.config):
        yield DiagnosticResult("PROBLEM", f"{name}: {error}") if error else DiagnosticResult("ok", name)
    yield DiagnosticResult("heading", "With the sources that work, this node")
    detectable, undetectable = describe_coverage(working_sources, setup.models.rf_models)
    yield from (DiagnosticResult("sees", text) for text in detectable)
    yield from (DiagnosticResult("misses", text) for text in undetectable)


def _list_devices() -> Iterator[DiagnosticResult]:
    for driver in load_drivers().values():
        if driver.list_devices is None:
            continue
        try:
            devices = driver.list_devices()
        except DeviceError as error:
            yield DiagnosticResult("advice", f"for a {driver.device_name}: {error}")
            continue
        if not devices:
            yield DiagnosticResult("found", f"no {driver.device_name}")
        for device in devices:
            yield DiagnosticResult("found", f"{device.source}  ({device.description})")


def _check_sources(
    setup: NodeSetup, duration_s: float
) -> Generator[DiagnosticResult, None, list[Source | PacketSource]]:
    """Yield the results for every source, and return the sources that delivered samples or packets."""
    working_sources: list[Source | PacketSource] = []
    learning_state = yield from _read_learning_state(setup.config.node.state_dir)
    for spec in setup.source_specs:
        yield DiagnosticResult("heading", spec.name)
        if spec.description:
            yield DiagnosticResult("found", spec.description)
        yield from (DiagnosticResult("advice", warning) for warning in spec.warnings)
        try:
            pipeline = _open_pipeline(spec, setup.models)
            results = _capture_results(pipeline, duration_s)
        except DronewatchError as error:
            yield DiagnosticResult("PROBLEM", str(error))
            continue
        working_sources.append(pipeline.source)
        if not isinstance(pipeline, Pipeline):
            if spec.is_device:
                yield from _check_adapter(pipeline, results[-1].end_s)
            yield from _list_drones(spec, pipeline.source, results, setup)
            continue
        yield from _check_stream(pipeline, spec.sample_rate)
        yield _check_gain(pipeline.source, results)
        yield from _check_tuning(pipeline.source, setup.models)
        yield from _list_emitters(spec, pipeline.source, results, setup, learning_state)
        yield from _estimate_ranges(spec, pipeline.source, setup.models)
    return working_sources


def _estimate_ranges(spec: SourceSpec, source: Source, models: ModelRegistry) -> Iterator[DiagnosticResult]:
    if source.sensor == "rf" and models.uses_detectors(source.sensor):
        for index, line in enumerate(describe_ranges(source, get_noise_figure(spec.config), models.rf_models)):
            yield DiagnosticResult("" if index else "range", line)


def _read_learning_state(state_directory: Path | None) -> Generator[DiagnosticResult, None, LearningState]:
    """Return what the node has learned about permanent emitters, or yield the reason why that cannot be read."""
    try:
        return read_learning_state(state_directory) if state_directory else LearningState()
    except OutputError as error:
        yield DiagnosticResult("heading", "Permanent emitters")
        yield DiagnosticResult("advice", f"{error}; no emitter is listed as always present")
        return LearningState()


def _list_emitters(
    spec: SourceSpec, source: Source, results: Sequence[EpochResult], setup: NodeSetup, learning_state: LearningState
) -> Iterator[DiagnosticResult]:
    """Yield the emitter table of `results`, with the status that the node would give each row. Nothing is stored."""
    if all(result.bursts is None for result in results):
        return
    router = ResultRouter(
        AlertTracker(setup.config.node.name),
        ProcessorSettings(setup.models),
        ignore_rules=setup.config.ignore,
        permanent_emitters=PermanentEmitters(learning_state),
    )
    context = create_source_context(source, spec.origin, name=spec.name)
    for result in results:
        list(router.route_result(source, context, result))
    lines = format_emitter_table(router.emitter_inventory)
    yield DiagnosticResult("found", "these emitters:" if lines else "no emitter")
    yield from (DiagnosticResult("", line) for line in lines)


def _check_adapter(pipeline: PacketPipeline, duration_s: float) -> Iterator[DiagnosticResult]:
    """Yield an adapter's abilities and its rate of frames, which is all that is reported about other devices."""
    if description := getattr(pipeline.source, "description", None):
        yield DiagnosticResult("ok", description)
    yield from (DiagnosticResult("advice", warning) for warning in pipeline.source.warnings)
    counts = pipeline.counts
    if counts["frames"]:
        yield DiagnosticResult("ok", f"{counts['frames'] / duration_s:,.1f} frames a second")
    else:
        remedy = "if any device is in range, check the antenna and the adapter's firmware"
        yield DiagnosticResult("advice", f"no frame in {duration_s:.1f} s; {remedy}")
    if lost_count := counts["packets_lost"]:
        yield DiagnosticResult("PROBLEM", f"{lost_count:,} frames were lost; reduce the load on this computer")


def _list_drones(
    spec: SourceSpec, source: PacketSource, results: Sequence[EpochResult], setup: NodeSetup
) -> Iterator[DiagnosticResult]:
    """Yield one line for each aircraft in `results`, whether or not a rule ignores it. Nothing is stored."""
    router = ResultRouter(AlertTracker(setup.config.node.name), ProcessorSettings(setup.models))
    context = create_source_context(source, spec.origin, name=spec.name)
    messages = (message for result in results for message in router.route_result(source, context, result))
    alerts = {message.id: message for message in messages if isinstance(message, Alert)}
    yield DiagnosticResult("found", "these drones:" if alerts else f"no drone in {results[-1].end_s:.1f} s")
    yield from (DiagnosticResult("", f"{alert.label} ({alert.level}): {alert.reason}") for alert in alerts.values())


def _open_pipeline(spec: SourceSpec, models: ModelRegistry) -> Pipeline | PacketPipeline:
    warm_up_source(spec, models)
    source = spec.open_source()
    try:
        return create_pipeline(source, ProcessorSettings(models), is_live=spec.origin == "live")
    except DronewatchError:
        source.close()
        raise


def _capture_results(pipeline: Pipeline | PacketPipeline, duration_s: float) -> list[EpochResult]:
    """Run `pipeline` for `duration_s` of source time. Raise DeviceError if the source delivers no usable samples."""
    if pipeline.source.sensor == "acoustic":
        duration_s = max(duration_s, _MIN_AUDIO_DURATION_S)
    results = []
    timeout_timer = threading.Timer(_CAPTURE_TIMEOUT_FACTOR * duration_s + _CAPTURE_TIMEOUT_MARGIN_S, pipeline.stop)
    timeout_timer.start()
    try:
        with closing(pipeline.read_results()) as result_stream:
            for result in result_stream:
                results.append(result)
                if result.end_s >= duration_s:
                    break
    finally:
        timeout_timer.cancel()
        pipeline.capture.thread.join(_CAPTURE_JOIN_TIMEOUT_S)
    if not results:
        content = "no samples, or too few to analyse" if isinstance(pipeline, Pipeline) else "no packets"
        raise DeviceError(f"the source delivered {content}")
    counts = pipeline.counts
    if counts["silent_epochs"] == counts["epochs"]:
        raise DeviceError("the samples never change: the source is faulty, muted or stalled")
    return results


def _check_stream(pipeline: Pipeline, expected_sample_rate: float) -> Iterator[DiagnosticResult]:
    source = pipeline.source
    description = format_hz(source.sample_rate, unit="S/s")
    if len(source.tunings_hz) > 1:
        description += f", {len(source.tunings_hz)} sweep steps"
    yield DiagnosticResult("ok", description)
    if device_name := getattr(source, "device_name", None):
        yield DiagnosticResult("found", f"the input is '{device_name}'")
    if source.sensor == "rf" and abs(source.sample_rate / expected_sample_rate - 1) > _SAMPLE_RATE_TOLERANCE:
        expected_rate = format_hz(expected_sample_rate, unit="S/s")
        yield DiagnosticResult("advice", f"the device chose that sample rate; {expected_rate} was expected")
    if lost_count := pipeline.counts["samples_lost"]:
        yield DiagnosticResult("PROBLEM", f"{lost_count:,} samples were lost; lower sample_rate, or try another port")


def _check_gain(source: Source, results: Sequence[EpochResult]) -> DiagnosticResult:
    level_dbfs = statistics.median(result.level_dbfs for result in results)
    clipped_fraction = statistics.fmean(result.clipped_fraction for result in results)
    levels = f"the noise is at {level_dbfs:.0f} dBFS, and {clipped_fraction:.1%} of the samples clip"
    is_noise_too_high = source.sensor == "rf" and level_dbfs > _MAX_NOISE_FLOOR_DBFS
    if is_noise_too_high or clipped_fraction > _MAX_CLIPPED_FRACTION:
        decrease_db = max(0, level_dbfs - _MAX_NOISE_FLOOR_DBFS) + _GAIN_MARGIN_DB
        return DiagnosticResult("advice", f"{levels}; lower the gain by about {decrease_db:.0f} dB")
    min_level_dbfs = _compute_min_level_dbfs(source)
    if level_dbfs < min_level_dbfs:
        increase_db = min(_MAX_GAIN_INCREASE_DB, min_level_dbfs - level_dbfs + _GAIN_MARGIN_DB)
        advice = f"raise the gain by about {increase_db:.0f} dB, up to the device's maximum"
        return DiagnosticResult("advice", f"{levels}; {advice}")
    return DiagnosticResult("ok", f"{levels}; the gain is right")


def _compute_min_level_dbfs(source: Source) -> float:
    if source.sensor != "rf":
        return _MIN_AUDIO_LEVEL_DBFS
    if source.dtype.kind == "f":
        return _MIN_NOISE_FLOOR_DBFS
    _, quantisation_step = get_offset_and_scale(source.dtype)
    component_dbfs = 20 * math.log10(_MIN_NOISE_QUANTISATION_STEPS * quantisation_step)
    return max(component_dbfs + 3, _MIN_NOISE_FLOOR_DBFS)  # I and Q together have 3 dB more power


def _check_tuning(source: Source, models: ModelRegistry) -> Iterator[DiagnosticResult]:
    if not source.tunings_hz or not models.uses_detectors(source.sensor):
        return
    if not is_any_signal_detectable(source, models.rf_models):
        text = "no known link usually uses these frequencies at this sample_rate; check bands or center_freq"
        yield DiagnosticResult("PROBLEM", text)


def _check_throughput(sample_rates: Sequence[float]) -> DiagnosticResult:
    """Compare the receivers' `sample_rates` with what this computer can process. One core is left for other work."""
    max_rate_per_core = _MAX_CORE_UTILISATION * _measure_throughput()
    max_total_rate = max_rate_per_core * max(1, (os.cpu_count() or 1) - 1)
    rate_text = format_hz(max_rate_per_core, digits=2, unit="S/s")
    text = f"this computer can sustain about {rate_text} from one receiver in a busy band"
    if max(sample_rates, default=0) <= max_rate_per_core and sum(sample_rates) <= max_total_rate:
        return DiagnosticResult("ok", text)
    return DiagnosticResult("advice", f"{text}; lower sample_rate, or samples will be lost")


def _measure_throughput() -> float:
    """Return the samples per second that one thread processes with the shipped models, in a simulated busy band."""
    models = ModelRegistry()
    scene = make_scene(
        _BENCHMARK_SIGNALS, center_hz=2437e6, sample_rate=20e6, duration_s=0.5, seed=0, sample_format="cs8"
    )
    spec = SourceSpec(scene.name, "rf", "simulated", scene.sample_rate, lambda: scene, dtype=scene.dtype)
    warm_up_source(spec, models)
    processor = create_processor(scene, ProcessorSettings(models))
    blocks = list(scene.read_blocks(processor.epoch_samples))
    start_time_s = time.perf_counter()
    for block in blocks:
        list(processor.process_block(block))
    return scene.sample_count / (time.perf_counter() - start_time_s)
