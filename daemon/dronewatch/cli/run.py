"""`dronewatch run`."""

import os
import signal
import sys
import threading
import traceback
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from dronewatch.cli.console import (
    block_imports,
    register_compilation_listener,
    set_termination_handler,
    unblock_imports,
)
from dronewatch.cli.logs import QueuedStderr, configure_logger, is_journal_stream
from dronewatch.cli.options import ConfigOption
from dronewatch.errors import ConfigError, DronewatchError, OutputUnavailableError, ThreadStallError
from dronewatch.node.systemd import notify_systemd

if TYPE_CHECKING:
    from dronewatch.node.setup import NodeSetup

# Optional imports of structlog, numba, pyFFTW and httpx. Audio capture needs only cffi's backend module.
_UNUSED_MODULES = ("rich", "cffi", "httpx._main", "scipy")
# systemd's start timeout is extended by this much whenever numba starts to compile a function.
_COMPILATION_TIMEOUT_S = 180
# The longest time for which a thread may withhold the GIL from a capture thread. Python's default is 0.005.
_GIL_SWITCH_INTERVAL_S = 0.001
_RESTARTED_VARIABLE = "DRONEWATCH_HAS_COMPILED"
_FAULT_STATUS = 1  # systemd restarts the node after this status, but not after a configuration error


def run_node(config_path: ConfigOption) -> None:
    """Run the daemon until Ctrl-C or SIGTERM. SIGHUP reloads the configuration."""
    set_termination_handler(lambda: os._exit(0))  # until the daemon runs, there are no alerts to end
    has_pending_reload = threading.Event()
    signal.signal(signal.SIGHUP, lambda *_: has_pending_reload.set())
    block_imports(*_UNUSED_MODULES)
    is_journal = is_journal_stream()
    with closing(QueuedStderr()) as stderr:
        log = configure_logger(stderr, is_journal=is_journal)
        exit_status = _run_daemon(config_path, log, stderr.counts, has_pending_reload)
    if exit_status is None:
        _restart_process()
    os._exit(exit_status)  # a normal exit would wait for blocked threads


def _run_daemon(
    config_path: Path, log: Any, log_counts: Counter[str], has_pending_reload: threading.Event
) -> int | None:
    """Return the exit status, or None if the process should restart."""
    setup = _load_setup(config_path)
    from dronewatch.node.daemon import Daemon

    has_compiled = threading.Event()
    if not all(spec.is_packet_source for spec in setup.source_specs):  # the listener loads numba
        has_compiled = register_compilation_listener(
            partial(notify_systemd, f"EXTEND_TIMEOUT_USEC={_COMPILATION_TIMEOUT_S * 10**6}")
        )
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
    try:
        daemon = Daemon(setup, partial(_reload_setup, config_path), log_counts)
    except OutputUnavailableError as error:
        log.error("stopping, to be restarted", error=str(error))
        return _FAULT_STATUS
    del setup  # so that a reload frees the models that it replaces
    with daemon:
        # A pipe cannot be read twice, and an unwritable cache would otherwise cause an endless restart loop.
        if has_compiled.is_set() and config_path.is_file() and _RESTARTED_VARIABLE not in os.environ:
            return None
        set_termination_handler(daemon.stop)
        signal.signal(signal.SIGHUP, lambda *_: daemon.request_reload())
        if has_pending_reload.is_set():
            daemon.request_reload()
        try:
            daemon.run()
        except Exception as error:
            is_expected = isinstance(error, ThreadStallError | DronewatchError)
            log.error("stopping, to be restarted", error=str(error) if is_expected else traceback.format_exc())
            return _FAULT_STATUS
    return 0


def _load_setup(config_path: Path) -> "NodeSetup":
    from dronewatch.config.fields import load_toml_model
    from dronewatch.node.config import Config
    from dronewatch.node.setup import load_setup
    from dronewatch.sources.registry import get_driver

    config = load_toml_model(Config, config_path)
    for source_config in config.source_configs:
        unblock_imports(*get_driver(source_config.scheme).required_packages)
    return load_setup(config, config_path)


def _reload_setup(config_path: Path) -> "NodeSetup":
    if config_path.exists() and not config_path.is_file():
        raise ConfigError(f"{config_path}: only a regular file can be reloaded")
    return _load_setup(config_path)


def _restart_process() -> NoReturn:
    """Replace the process image, which then loads cached kernels. The compiler never frees the 300 MB that it uses."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # unlike a handler, this persists until the new image sets its own
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_RESTARTED_VARIABLE: "1"})
