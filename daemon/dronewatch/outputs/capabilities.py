"""The information about a node's models that its outputs need."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from dronewatch.sources.base import PacketSource, Source


def _describe_no_coverage(sources: Sequence[Source | PacketSource]) -> tuple[list[str], list[str]]:
    return [], []


class NodeCapabilities(NamedTuple):
    labels: Collection[str] = ()  # every label that an alert can have
    # Returns descriptions of the signals that the given sources can detect, and of those that they cannot.
    describe_coverage: Callable[[Sequence[Source | PacketSource]], tuple[list[str], list[str]]] = _describe_no_coverage
