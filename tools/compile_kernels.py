"""Fill numba's cache on two cores. Without it, concurrent test processes would each compile the same kernels."""

import gc
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from dronewatch.acoustic.features import SAMPLE_RATE as AUDIO_SAMPLE_RATE
from dronewatch.dsp.sample_formats import FORMATS
from dronewatch.dsp.stft import StftGeometry
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.warm_up import warm_up_source
from dronewatch.rf.detectors.base import DetectorContext
from dronewatch.rf.detectors.registry import load_detector_specs
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.microphone import SimulatedMicrophone
from dronewatch.sources.base import SourceSpec

PROCESS_COUNT = 2
GC_THRESHOLD = 100_000  # in objects; with the default of 700, garbage collection takes 9% of the time
IQ_SAMPLE_RATE = 20e6  # high enough for every detector


def compile_rf_pipeline():
    """Compile the kernels that the detectors share, and then the detectors' own, in the registry's order."""
    warm_up_source(SourceSpec("iq", "rf", "simulated", IQ_SAMPLE_RATE, open_source=None), ModelRegistry())


def compile_detectors():
    """Start at the end of the registry, so that `compile_rf_pipeline` finds those kernels in the cache."""
    context = DetectorContext(StftGeometry.from_sample_rate(IQ_SAMPLE_RATE), ModelRegistry().rf_models, Counter())
    for spec in reversed(load_detector_specs()):
        if spec.warm_up_kernels:
            spec.warm_up_kernels(context, list(FORMATS.values()))


def compile_audio_pipeline():
    warm_up_source(SourceSpec("audio", "acoustic", "simulated", AUDIO_SAMPLE_RATE, open_source=None), ModelRegistry())


def compile_simulator():
    scene = make_scene([("analog-video", 15)], center_hz=5843e6, sample_rate=IQ_SAMPLE_RATE, duration_s=0.01, seed=0)
    list(scene.read_blocks(scene.sample_count))
    SimulatedMicrophone(duration_s=1, snr_db=15)


def main():
    jobs = (compile_rf_pipeline, compile_detectors, compile_audio_pipeline, compile_simulator)
    with ProcessPoolExecutor(PROCESS_COUNT, initializer=gc.set_threshold, initargs=(GC_THRESHOLD,)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


if __name__ == "__main__":
    main()
