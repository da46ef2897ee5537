"""The schema of a file of Wi-Fi rules.

Names are matched with shell wildcards, not regular expressions: `fnmatch` bounds the time of any pattern.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dronewatch.config.fields import ConfigModel, ensure_list, load_toml_model
from dronewatch.config.toml_files import list_toml_files
from dronewatch.errors import ConfigError
from dronewatch.messages import Kind

SHIPPED_PATH = Path(__file__).with_name("rules.toml")

_MAX_PATTERN_COUNT = 1000
_MAX_PATTERN_LENGTH = 200
_MIN_LITERAL_COUNT = 3  # a pattern with fewer fixed characters matches ordinary networks
_WILDCARD_PATTERN = re.compile(r"[*?]|\[.*?\]")
_REGEX_SYNTAX_PATTERN = re.compile(r"^\^|\$$|\.[*+]|\\|\[\^|\][{+]|\(.*\|.*\)")
_PREFIX_PATTERN = re.compile("[0-9a-f]{6,12}")
_LOCAL_ADDRESS_FLAG = 0x02


def _validate_pattern(pattern: str) -> str:
    if _REGEX_SYNTAX_PATTERN.search(pattern):
        raise ValueError(f"{pattern!r} looks like a regular expression; use the wildcards *, ? and [a-z], as in Acme-*")
    if len(_WILDCARD_PATTERN.sub("", pattern)) < _MIN_LITERAL_COUNT:
        raise ValueError(
            f"{pattern!r} would match ordinary networks; give {_MIN_LITERAL_COUNT} fixed characters or more"
        )
    return pattern.lower()


def _parse_prefix(prefix: str) -> str:
    """Return the hexadecimal digits of an address prefix."""
    digits = re.sub("[-:. ]", "", prefix.lower())
    if not _PREFIX_PATTERN.fullmatch(digits):
        raise ValueError(f"{prefix!r} is not an address prefix; write 6 to 12 hexadecimal digits, as in 60:60:1F")
    if int(digits[:2], 16) & _LOCAL_ADDRESS_FLAG:
        raise ValueError(f"{prefix!r} is locally administered, so it identifies no manufacturer; match the name alone")
    return digits


def _validate_text(text: str) -> str:
    if not (text.strip() and text.isprintable()):
        raise ValueError(f"expected printable text, got {text!r}")
    return text.strip()


_AsList = BeforeValidator(ensure_list)
_Pattern = Annotated[str, Field(max_length=_MAX_PATTERN_LENGTH), AfterValidator(_validate_pattern)]
_Patterns = Annotated[tuple[_Pattern, ...], _AsList]
_Prefixes = Annotated[tuple[Annotated[str, AfterValidator(_parse_prefix)], ...], _AsList]
_Text = Annotated[str, Field(max_length=64), AfterValidator(_validate_text)]


class WifiRule(ConfigModel):
    """One product or family of products. Its prefixes apply to every rule with the same `manufacturer`."""

    manufacturer: _Text | None = None
    model: _Text | None = None
    kind: Kind = "aircraft"
    names: _Patterns = ()  # unambiguous: `possible` alone, and `confirmed` with a prefix
    weak_names: _Patterns = ()  # nothing alone, and `confirmed` with one of `address_prefixes`
    address_prefixes: _Prefixes = ()  # the manufacturer's own
    module_prefixes: _Prefixes = ()  # of a radio module that other devices have too, so no help to a weak name

    @model_validator(mode="after")
    def _validate_purpose(self) -> Self:
        adds_prefixes = self.manufacturer and (self.address_prefixes or self.module_prefixes)
        if not (self.names or self.weak_names or adds_prefixes):
            raise ValueError("give names or weak_names; an address prefix alone raises no alert")
        return self


class WifiRuleFile(ConfigModel):
    ignored_names: _Patterns = ()  # these match no rule of this file or of a later one
    rule: Annotated[tuple[WifiRule, ...], _AsList] = ()

    @model_validator(mode="after")
    def _validate_contents(self) -> Self:
        if not (self.rule or self.ignored_names):
            raise ValueError("the file has no [[rule]] table and no ignored_names")
        return self

    @property
    def patterns(self) -> list[str]:
        """The patterns of all its rules."""
        return [pattern for rule in self.rule for pattern in (*rule.names, *rule.weak_names)]


def load_wifi_rules(paths: Iterable[Path] = ()) -> list[WifiRuleFile]:
    """Return the files in `paths`, each a file or a directory of `.toml` files, and then the shipped one."""
    file_paths = [*list_toml_files(paths), SHIPPED_PATH]
    files = [load_toml_model(WifiRuleFile, path) for path in file_paths]
    pattern_count = sum(len(file.patterns) + len(file.ignored_names) for file in files)
    if pattern_count > _MAX_PATTERN_COUNT:
        raise ConfigError(f"the Wi-Fi rules have {pattern_count} name patterns; the limit is {_MAX_PATTERN_COUNT}")
    for path, file in zip(file_paths, files, strict=True):
        for number, rule in enumerate(file.rule, start=1):
            if rule.weak_names and not any(item.address_prefixes for item in list_related_rules(files, rule)):
                raise ConfigError(f"{path}: rule[{number}]: weak_names never match without address_prefixes")
    return files


def list_related_rules(files: Iterable[WifiRuleFile], rule: WifiRule) -> list[WifiRule]:
    """Return the rules whose prefixes apply to `rule`."""
    if rule.manufacturer is None:
        return [rule]
    manufacturer = rule.manufacturer.casefold()
    return [other for file in files for other in file.rule if (other.manufacturer or "").casefold() == manufacturer]
