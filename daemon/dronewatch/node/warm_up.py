"""Compilation of kernels and planning of FFTs before live capture starts, when the delay would lose samples."""

import ctypes
import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dronewatch.messages import Sensor
from dronewatch.node.executors import InlineExecutor
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.processors import ProcessorSettings, create_processor
from dronewatch.sources.base import CaptureSegment, SampleBlock, SourceSpec

_AUDIO_EPOCH_COUNT = 6  # more than one window
# The detectors need this much IQ to analyse its continuous band. A raw-slice model needs only the extra epochs, and
# its sample rate may be 20 GS/s.
_MIN_IQ_DURATION_S = 0.02
_EXTRA_IQ_EPOCH_COUNT = 2


@dataclass
class _WarmUpSource:
    """Noise. As IQ, it also contains a continuous band, a wide burst and narrow bursts."""

    name: str
    sensor: Sensor
    sample_rate: float
    dtype: np.dtype
    min_iq_duration_s: float
    channel_count: int = 2
    tunings_hz: Sequence[float] = ()
    counts: Counter[str] = field(default_factory=Counter)

    def read_blocks(self, block_size: int) -> Iterator[SampleBlock]:
        from dronewatch.dsp.sample_formats import from_complex

        rng = np.random.default_rng(0)
        segment = CaptureSegment(0.0, None)
        if self.sensor == "acoustic":
            shape = (_AUDIO_EPOCH_COUNT * block_size, self.channel_count)
            yield SampleBlock(rng.standard_normal(shape, np.float32), segment)
            return
        iq = _synthesise_iq(block_size, rng)
        for _ in range(int(self.min_iq_duration_s * self.sample_rate / block_size) + _EXTRA_IQ_EPOCH_COUNT):
            yield SampleBlock(from_complex(iq, self.dtype), segment)

    def close(self) -> None:
        """Do nothing: there is no device."""


def warm_up_source(spec: SourceSpec, models: ModelRegistry, executor: Executor | None = None) -> None:
    """Run a temporary processor for `spec` on the calling thread, which caches the FFT plans.

    Without `executor`, the thread is also prepared to run the processor's jobs.
    """
    if spec.error or spec.is_packet_source:
        return
    from dronewatch.dsp.sample_formats import FORMATS  # these load numba, which packet sources do not need
    from dronewatch.dsp.stft import StftGeometry
    from dronewatch.rf.warm_up import warm_up_rf_kernels

    dtypes = list(FORMATS.values()) if spec.dtype is None else [spec.dtype]
    uses_rf_detectors = spec.sensor == "rf" and models.uses_detectors("rf")
    min_iq_duration_s = _MIN_IQ_DURATION_S if uses_rf_detectors else 0.0
    source = _WarmUpSource(spec.name, spec.sensor, spec.sample_rate, dtypes[0], min_iq_duration_s)
    processor = create_processor(source, ProcessorSettings(models, executor or InlineExecutor(), is_fused=True))
    for block in source.read_blocks(processor.epoch_samples):
        list(processor.process_block(block))
    list(processor.flush_results(is_final=True))
    if executor is None and uses_rf_detectors:
        warm_up_rf_kernels(StftGeometry.from_sample_rate(spec.sample_rate), models.rf_models, dtypes)


def trim_heap() -> None:
    """Return freed memory to the operating system. glibc would keep it for the threads that allocated it."""
    gc.collect()
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)


def _synthesise_iq(sample_count: int, rng: np.random.Generator) -> NDArray[np.complex64]:
    iq: NDArray[np.complex64] = 0.01 * rng.standard_normal(2 * sample_count, np.float32).view(np.complex64)
    continuous_band = np.repeat(0.03 * rng.standard_normal(sample_count // 2, np.float32).view(np.complex64), 4)
    iq += continuous_band
    wide_burst_start = sample_count // 4
    iq[wide_burst_start : wide_burst_start + sample_count // 40] *= 5
    narrow_burst_start = sample_count // 2
    iq[narrow_burst_start : narrow_burst_start + sample_count // 8 : 2] += 0.2
    return iq
