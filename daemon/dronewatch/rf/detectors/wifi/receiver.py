"""The interface between the Wi-Fi detector and the receiver of each physical layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dronewatch.protocols.ieee80211 import FCS_SIZE, compute_fcs
from dronewatch.rf.detectors.base import DetectorContext
from dronewatch.rf.epoch import IqEpoch


class ReceivedFrame(NamedTuple):
    """A MAC frame with a good FCS."""

    payload: bytes  # without the FCS
    phy: str
    offset_hz: float  # the nominal centre of its channel, relative to the tuning
    start_s: float  # source time of the start of its preamble
    duration_s: float
    snr: float  # linear, over the noise in 20 MHz


class SearchResult(NamedTuple):
    frames: Sequence[ReceivedFrame]
    counts: Mapping[str, int]  # added to the source's health counts
    costs: Sequence[float] = ()  # the tokens that the search used, for each of its receiver's budgets


# Work for a worker thread. It owns its samples and shares no mutable state.
Search = Callable[[], SearchResult]


class Receiver(ABC):
    """The state of one physical layer's receiver for one source. Its methods run on that source's thread."""

    @abstractmethod
    def plan_searches(self, epoch: IqEpoch, offsets_hz: tuple[float, ...]) -> Sequence[Search]:
        """Return the searches for `epoch`. `offsets_hz` has the ascending centres of the channels, and is not empty."""

    @abstractmethod
    def apply_results(self, results: Sequence[SearchResult]) -> None:
        """Receive the results of the last planned searches, in order, if there were any."""

    def mark_drone_frames(self, payloads: Sequence[bytes]) -> None:
        """Receive the payloads, among those of the last results, that the decoders attributed to a drone."""
        return


class ReceiverSpec(NamedTuple):
    create_receiver: Callable[[DetectorContext], Receiver]
    min_sample_rate: float
    # A channel is searched if its centre is at least this far inside the receiver's passband.
    min_edge_distance_hz: float
    warm_up_kernels: Callable[[DetectorContext, Sequence[np.dtype]], None]
    count_descriptions: Mapping[str, str]


def remove_fcs(frame: bytes) -> bytes | None:
    """Return `frame` without its FCS, or None if the FCS is wrong."""
    payload = frame[:-FCS_SIZE]
    return payload if payload and compute_fcs(payload) == frame[-FCS_SIZE:] else None
