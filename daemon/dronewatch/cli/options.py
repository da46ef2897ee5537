"""Options that several commands take, and the rejection of repeated options."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from dronewatch.errors import InputError
from dronewatch.units import parse_hz

_CONFIG_OPTION = typer.Option("--config", metavar="FILE", help="The node's TOML configuration.")
ConfigOption = Annotated[Path, _CONFIG_OPTION]
OptionalConfigOption = Annotated[Path | None, _CONFIG_OPTION]
JsonOption = Annotated[bool, typer.Option("--json", help="Print messages as JSON lines.")]
DetailOption = Annotated[
    bool, typer.Option("--detail", help="Add a message for each burst, drone frame and audio window.")
]
RealtimeOption = Annotated[bool, typer.Option("--realtime", help="Replay in real time.")]
PublishOption = Annotated[
    str | None, typer.Option("--publish", metavar="ENDPOINT", help="Publish over ZeroMQ, e.g. on tcp://127.0.0.1:5570.")
]
WebOption = Annotated[bool, typer.Option("--web", help="Replay in real time, and serve the live page until Ctrl-C.")]
WebBindOption = Annotated[
    str | None, typer.Option("--web-bind", metavar="HOST:PORT", help="The address for --web. Default: 127.0.0.1:8570.")
]
ReportOption = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE.html", help="Write a report of spectrograms, bursts and alerts."),
]


class StrictCommand(TyperCommand):
    """Rejects a repeated single-valued option, for which Click would silently use the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given_parameters: list[Any]
        _, _, given_parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(given_parameters).items():
            if count > 1 and not _is_repeatable(parameter):
                names = " / ".join(parameter.opts + parameter.secondary_opts)
                raise InputError(f"{names} is given {count} times, but takes one value; give the option once")
        return super().parse_args(ctx, args)


def _is_repeatable(option: Any) -> bool:
    """Return whether `option` takes a list, or is a flag without a negated form."""
    return bool(option.multiple or (option.is_flag and not option.secondary_opts))


def create_frequency_option(flag: str, help_text: str) -> Any:
    """Return an option whose value is in Hz and may have an SI prefix, such as 20M."""
    return typer.Option(flag, parser=_parse_frequency, metavar="HZ", help=help_text)


def _parse_frequency(text: str) -> float:
    try:
        return parse_hz(text)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
