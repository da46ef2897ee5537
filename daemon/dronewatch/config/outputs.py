"""The `[node]`, `[zmq]`, `[web]` and `[evidence]` tables."""

import re
import socket
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from dronewatch.config.fields import ConfigModel, FilePath, FilePaths, ensure_list, is_loopback_host, parse_address

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5570"
_LOOPBACK_INTERFACE = "lo"  # ZeroMQ accepts an interface name in place of a host


class NodeConfig(ConfigModel):
    name: Annotated[str, Field(min_length=1, max_length=100)] = Field(default_factory=socket.gethostname)
    state_dir: FilePath | None = None
    latitude: Annotated[float, Field(ge=-90, le=90)] | None = None
    longitude: Annotated[float, Field(ge=-180, le=180)] | None = None
    workers: Annotated[int, Field(ge=1, le=64)] = 1
    known_aircraft: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(ensure_list)] = ()
    models: FilePaths = ()
    links: FilePaths = ()
    wifi_rules: FilePaths = ()

    @model_validator(mode="after")
    def _validate_position(self) -> Self:
        if (self.latitude is None) != (self.longitude is None):
            raise ValueError("give both latitude and longitude, or neither")
        return self


class ZmqConfig(ConfigModel):
    bind: str = DEFAULT_ENDPOINT
    secret_key: FilePath | None = None
    clients: FilePaths = ()
    allow_unencrypted_remote: bool = False

    @model_validator(mode="after")
    def _validate_access(self) -> Self:
        if (self.secret_key is not None) != bool(self.clients):
            raise ValueError("give both secret_key and clients; `dronewatch keys` creates the key files")
        allows_remote_access = self.secret_key is not None or self.allow_unencrypted_remote
        if not allows_remote_access and _is_remote_endpoint(self.bind):
            raise ValueError(
                f"anyone who can reach {self.bind} could read the alerts; bind to 127.0.0.1, "
                "give secret_key and clients, or set allow_unencrypted_remote = true"
            )
        return self


def _is_remote_endpoint(endpoint: str) -> bool:
    """Return whether other hosts could connect to a ZeroMQ endpoint. Raise ValueError for an invalid TCP address."""
    if not endpoint.startswith("tcp://"):
        return False
    address = endpoint.removeprefix("tcp://")
    host, _ = parse_address(address)
    if address.startswith("[") != (":" in host):  # ZeroMQ expects brackets around an IPv6 literal, and nowhere else
        return True
    return not (is_loopback_host(host) or host == _LOOPBACK_INTERFACE)


class WebConfig(ConfigModel):
    bind: str = "127.0.0.1:8570"
    token: Annotated[str | None, Field(repr=False)] = None
    hosts: Annotated[tuple[str, ...], BeforeValidator(ensure_list)] = ()

    @property
    def address(self) -> tuple[str, int]:
        return parse_address(self.bind)

    @property
    def is_local(self) -> bool:
        host, _ = self.address
        return is_loopback_host(host)

    @model_validator(mode="after")
    def _validate_access(self) -> Self:
        if not self.is_local and self.token is None:
            raise ValueError(f"anyone who can reach {self.bind} could read the page; bind to 127.0.0.1, or set a token")
        if self.token is not None and not re.fullmatch(r"[\w.~-]{16,200}", self.token, re.ASCII):
            raise ValueError("token must be 16 or more letters, digits or dashes, as from `openssl rand -hex 16`")
        return self


class EvidenceConfig(ConfigModel):
    max_mb: Annotated[float, Field(ge=0, le=1e8)] = 1000.0
    max_days: Annotated[float, Field(gt=0, le=1e5)] = 30.0
