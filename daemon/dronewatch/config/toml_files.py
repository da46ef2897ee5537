"""Expansion of the paths in keys that take TOML files or directories of them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from dronewatch.errors import ConfigError


def list_toml_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield `paths`, with each directory replaced by its visible `.toml` files in the order of their names."""
    for path in paths:
        file_paths = sorted(path.glob("[!.]*.toml")) if path.is_dir() else [path]
        if not file_paths:
            raise ConfigError(f"{path}: the directory contains no .toml file")
        yield from file_paths
