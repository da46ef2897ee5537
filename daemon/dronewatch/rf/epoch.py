"""The input of an IQ detector: one epoch's samples, spectrogram and bursts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dronewatch.dsp.arrays import Array, Float32, Records
from dronewatch.dsp.stft import StftGeometry
from dronewatch.results import SpectrogramBlock
from dronewatch.rf.emitters import EmitterTable
from dronewatch.rf.sample_history import SampleHistory
from dronewatch.rf.segmentation.noise_floor import NoiseFloor
from dronewatch.sources.base import CaptureSegment

if TYPE_CHECKING:  # keeps the channeliser out of the cache key of every detector's kernels
    from dronewatch.rf.channeliser import Channeliser


@dataclass(frozen=True)
class IqEpoch:
    """The state of a capture segment at the end of an epoch. It is read-only, and valid until the next epoch."""

    geometry: StftGeometry
    segment: CaptureSegment
    history: SampleHistory
    bursts: Records  # BURST_DTYPE: the bursts that were completed in this epoch
    measurements: Records  # BURST_MEASUREMENT_DTYPE, one for each burst; `family` is not set
    power: Float32  # the spectrogram, shape (rows, bins); its first rows repeat the end of the previous epoch
    wideband_levels: Float32  # the same rows in tiles, relative to the noise floor, without narrow signals
    origin_sample: int  # the first sample of those rows
    noise_floor: NoiseFloor | None  # None for silence
    # The last epoch of a segment has no new samples or rows, only the bursts that were still open.
    is_last: bool
    emitter_indices: Array  # one for each burst
    emitters: EmitterTable
    channeliser: "Channeliser"  # unlike the rest, it stays valid, and a job may use it
    is_overloaded: bool = False  # a detector should omit its search under the noise

    @property
    def end_s(self) -> float:
        """The source time of the end of the epoch."""
        return self.get_time_s(self.history.stop)

    @property
    def center_hz(self) -> float:
        """The tuning, or 0 if it is unknown, in which case all frequencies are offsets."""
        return self.segment.center_hz or 0.0

    def get_time_s(self, sample_index: int) -> float:
        """Return the source time of a sample of this segment."""
        return self.segment.start_s + sample_index / self.geometry.sample_rate

    def find_settled_bursts(self, family_mask: Array) -> Array:
        """Return a mask of the bursts whose emitter is wide, and recently and almost always in the masked families.

        `family_mask` has one boolean for each family of the family model.
        """
        return self.emitters.find_settled_bursts(self.emitter_indices, family_mask, self.end_s)

    def to_spectrogram_block(self) -> SpectrogramBlock:
        row_samples = self.geometry.row_samples
        return SpectrogramBlock(
            power=self.power,
            sample_rate=self.geometry.sample_rate,
            center_hz=self.segment.center_hz,
            row_duration_s=row_samples / self.geometry.sample_rate,
            rows_end_s=self.get_time_s(self.history.stop // row_samples * row_samples),
            end_s=self.end_s,
            noise_power=None if self.noise_floor is None else self.noise_floor.reference_power,
        )
