"""The `dronewatch` command. A command's module imports its dependencies only when the command runs."""

import os
import sys
from collections.abc import Callable

import typer

from dronewatch.cli import demo, doctor, history, keys, listen, record, replay, run, simulate, test_alert, train
from dronewatch.cli.console import BAD_INPUT_STATUS, print_error
from dronewatch.cli.garbage_collection import defer_first_full_collection, skip_collection_at_exit
from dronewatch.cli.options import StrictCommand
from dronewatch.errors import DronewatchError

# In the order of `--help`. A function's docstring is the command's help text.
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "replay": replay.replay_recordings,
    "run": run.run_node,
    "listen": listen.print_node_messages,
    "doctor": doctor.print_diagnostics,
    "record": record.record_source,
    "simulate": simulate.simulate_scene,
    "history": history.print_history,
    "file": history.copy_alert_evidence,
    "train": train.train_model,
    "evaluate": train.evaluate_models,
    "reproduce": train.reproduce_experiment,
    "test-alert": test_alert.send_test_alert,
    "keys": keys.create_key_pairs,
}

app = typer.Typer(
    help="A receive-only drone detector.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_name, command_function in _COMMANDS.items():
    app.command(command_name, cls=StrictCommand)(command_function)


def main() -> None:
    """Run a command. Invalid input results in one error message and exit status 2."""
    # The matrices are small, and idle BLAS threads would spin. This must precede NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    defer_first_full_collection()
    skip_collection_at_exit()
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except DronewatchError as error:
        print_error(error)
        sys.exit(BAD_INPUT_STATUS)
