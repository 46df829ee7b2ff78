"""Reads the pod's variables, and KServe's storage secret among them."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from initializer.core import log
from initializer.core.documents import place_of
from initializer.core.errors import BadConfig
from initializer.core.settings import boolean, parse_setting
from initializer.core.urls import unquoted


def is_service_variable(name: str) -> bool:
    """Return whether Kubernetes may have set this variable, as it does for each Service in a namespace."""
    return bool(re.fullmatch(r".*_(PORT|SERVICE_HOST)(_.*)?", name))


class Environment(Mapping[str, str]):
    """A frozen copy of the variables, whose secrets are registered for redaction.

    Values lose the spaces and newlines around them, which Secrets often have, and an empty value is unset.
    """

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        pairs = (os.environ if variables is None else variables).items()
        self._variables = {name: value.strip() for name, value in pairs if value.strip()}
        log.register_secret_variables(self._variables)

    def __getitem__(self, name: str) -> str:
        return self._variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)

    def first(self, *names: str) -> str | None:
        """Return the value of the first of these variables that is set."""
        return next((self[name] for name in names if name in self), None)

    def flag(self, name: str) -> bool | None:
        """Return a variable as a boolean, or None if it is unset."""
        return parse_setting(name, unquoted(self[name]), boolean) if name in self else None

    def json_object(self, name: str) -> dict[str, Any]:
        """Return a variable as a JSON object, which is empty if it is unset."""
        text, place = unquoted(self.get(name, "").removeprefix("\ufeff")) or "{}", ""
        try:
            if isinstance(value := json.loads(text), dict):
                return value
        except (ValueError, RecursionError) as error:
            place = place_of(error)
        from initializer.core.mistakes import explained

        fix = 'write it as {"name": "value"}.'
        raise explained(BadConfig(f"{name} is not a JSON object{place}", fix), {"it": text})

    def storage_config_values(self, *types: str) -> dict[str, Any]:
        """Return KServe's storage secret with its overrides, if it is for one of these types of store."""
        merged = self.json_object("STORAGE_CONFIG") | self.json_object("STORAGE_OVERRIDE_CONFIG")
        config = {key: value for key, value in merged.items() if value not in (None, "")}
        log.register_secret_variables({key: str(value) for key, value in config.items()})
        return config if str(config.get("type")).strip() in types else {}

    def storage_config(self, *types: str) -> dict[str, str]:
        """Return the same as `storage_config_values`, with every value as text."""
        return {key: str(value).strip() for key, value in self.storage_config_values(*types).items()}
