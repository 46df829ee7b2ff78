"""Finds the containers of a pod that fetch or check a model, from its spec and its status."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from initializer.admission.initializers import is_stock_image
from initializer.admission.names import PREFETCH_CONTAINER, PULL_CONTAINER, VERIFY_CONTAINER, WATCH_CONTAINER
from initializer.commands.status.results import Result, parse_result, shown_address
from initializer.core.log import register_secret_variables
from initializer.core.settings import DEFAULT_DESTINATION, OPTIONS
from initializer.core.urls import Url

Object = dict[str, Any]

_PROGRAMS = ("storage-initializer", "initializer-entrypoint")
_SELDON_SUFFIX = "-model-initializer"
# Seldon cuts a name at 63 characters, and then drops a final hyphen.
_CUT_NAME_CHARACTERS = 62
# The webhook, or the admission policy of older releases, gives these to our container.
_OUR_VARIABLES = ("STORAGE_SERVER_CONCLUSIONS", "STORAGE_SERVER_ROLE")
_FLAGS_WITH_VALUES = {option.flag for option in OPTIONS.values() if option.type is not bool}


@dataclass(frozen=True)
class Container:
    """A container's spec, with its entry in the pod's status."""

    spec: Object
    status: Object

    @property
    def name(self) -> str:
        return str(self.spec["name"])

    @property
    def image(self) -> str:
        return str(self.spec.get("image", ""))

    def state(self, name: str, *, of: str = "state") -> Object | None:
        """Return the details of the state `name`, if the container is in it."""
        details: Object | None = (self.status.get(of) or {}).get(name)
        return details

    @cached_property
    def result(self) -> Result | None:
        """What the container wrote when it succeeded."""
        ended = self.state("terminated")
        return parse_result(ended.get("message", "")) if ended and not ended.get("exitCode") else None

    @cached_property
    def _words(self) -> list[str]:
        """The arguments that an initializer would get. A script's are not, and may be secret."""
        command, arguments = self.spec.get("command") or [], self.spec.get("args") or []
        if command and os.path.basename(command[0]) not in _PROGRAMS:
            return []
        return [*command[1:], *arguments]

    @cached_property
    def _operands(self) -> list[str]:
        words = zip(["", *self._words], self._words, strict=False)
        return [
            word for before, word in words if not word.startswith("-") and before not in _FLAGS_WITH_VALUES
        ]

    @property
    def command(self) -> str:
        commands = ("watch", "verify", "prefetch")
        return next((word for word in self._operands[:1] if word in commands), "download")

    @property
    def is_for_prefetch(self) -> bool:
        """Whether it is one of the two containers that the annotation `prefetch` puts before a download."""
        return self.name.startswith((PREFETCH_CONTAINER, PULL_CONTAINER))

    @property
    def source(self) -> str | None:
        """The first source in the arguments, without its secrets."""
        if self.is_for_prefetch:
            return None
        if self.command == "verify":
            found = [word.removeprefix("--source=") for word in self._words if word.startswith("--source=")]
        else:
            found = self._operands[self.command == "watch" :]
        # Another program's first argument could be anything.
        is_address = found and (self.is_ours or self.is_stock or Url(found[0]).scheme)
        return shown_address(found[0]) if is_address else None

    @property
    def destination(self) -> tuple[str, str]:
        """The volume that it writes to or checks, and the path at which it sees the model."""
        operands = self._operands[2 if self.command == "watch" else 1 :]
        path = os.path.normpath(operands[0] if operands else DEFAULT_DESTINATION)
        mounts = sorted(self.spec.get("volumeMounts") or (), key=lambda mount: -len(mount["mountPath"]))
        holding = (one for one in mounts if f"{path}/".startswith(f"{one['mountPath'].rstrip('/')}/"))
        return next((mount["name"] for mount in holding), ""), path

    @property
    def is_stock(self) -> bool:
        return is_stock_image(self.image)

    @cached_property
    def is_ours(self) -> bool:
        """Whether anything shows that it runs this program. A plain swap shows it only by its message."""
        ends = (self.state("terminated", of=state) or {} for state in ("state", "lastState"))
        if self.result or any(". Fix: " in end.get("message", "") for end in ends):
            return True
        return not self.is_stock and (
            self.is_for_prefetch
            or self.name.startswith((WATCH_CONTAINER, VERIFY_CONTAINER))
            or any(variable["name"] in _OUR_VARIABLES for variable in self.spec.get("env") or ())
            or (self.command != "download" and self.has_our_name)
        )

    @property
    def has_our_name(self) -> bool:
        return "storage-initializer" in self.name or "storage-initializer" in self.image

    def hide_secrets(self) -> None:
        """Have `redact` remove what this container was given, as an older release may have repeated it."""
        variables = self.spec.get("env") or ()
        register_secret_variables({one["name"]: one.get("value") or "" for one in variables})
        for word in (*self._words, *(one.get("value") or "" for one in variables)):
            if "://" in word or word in self._operands:
                shown_address(word.partition("=")[2] if word.startswith("-") else word)


def model_containers(pod: Object) -> Iterator[Container]:
    """Yield the pod's initializers, ours or not, and any ordinary container that runs `watch`."""
    spec, status = pod["spec"], pod.get("status") or {}
    statuses = [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]
    by_name = {one["name"]: one for one in statuses}
    seldon_names = {
        f"{one['name']}{_SELDON_SUFFIX}"[:_CUT_NAME_CHARACTERS] for one in spec.get("containers") or ()
    }
    for one in spec.get("initContainers") or ():
        container = Container(one, by_name.get(one["name"], {}))
        is_named = container.has_our_name or container.name[:_CUT_NAME_CHARACTERS] in seldon_names
        if is_named or container.is_stock or container.is_ours:
            yield container
    for one in spec.get("containers") or ():
        container = Container(one, by_name.get(one["name"], {}))
        if container.command == "watch" and container.has_our_name:
            yield container
