"""The security team's rules: those in the settings, and those of the cluster, which no setting loosens."""

from collections.abc import Callable, Collection, Mapping
from typing import BinaryIO, NamedTuple

from initializer.core.environment import Environment, is_service_variable
from initializer.core.errors import BadConfig
from initializer.core.settings import Settings, checked
from initializer.core.urls import Url
from initializer.fs.staging import StagedTree


class _Rules(NamedTuple):
    # What the names of their variables start with.
    prefix: str
    allow_sources: tuple[str, ...]
    pickles: str
    pickle_imports: tuple[str, ...]


class Gate:
    """A model must pass both sets of rules."""

    def __init__(self, settings: Settings, env: Environment) -> None:
        variables = {name: f"STORAGE_POLICY_{name.upper()}" for name in _Rules._fields[1:]}
        _refuse_unknown_rules(env, variables.values())
        policy = (checked(name, env.get(variable), variable) for name, variable in variables.items())
        self.rules = (
            _Rules("STORAGE_POLICY_", *policy),
            _Rules("STORAGE_", settings.allow_sources, settings.pickles, settings.pickle_imports),
        )

    def check_source(self, url: Url) -> None:
        for rules in self.rules:
            if rules.allow_sources:
                from initializer.policy.allowlist import require_allowed

                require_allowed(url, rules.allow_sources, f"{rules.prefix}ALLOW_SOURCES")

    @property
    def checks_pickles(self) -> bool:
        return any(rules.pickles != "allow" for rules in self.rules)

    def check_pickles(self, tree: StagedTree) -> None:
        self.check_stored_pickles(tree.sizes(), tree.open)

    def check_stored_pickles(self, sizes: Mapping[str, int], open_file: Callable[[str], BinaryIO]) -> None:
        for mode, imports in dict.fromkeys((rules.pickles, rules.pickle_imports) for rules in self.rules):
            if mode != "allow":
                from initializer.policy.pickles import refuse_pickles

                refuse_pickles(sizes, open_file, mode, imports)


def _refuse_unknown_rules(env: Environment, known: Collection[str]) -> None:
    """Whoever set one believes that it is enforced."""
    for name in env:
        if name.upper().startswith("STORAGE_POLICY_") and name not in known and not is_service_variable(name):
            raise BadConfig(
                f"{name} is not a rule that this release can enforce",
                f"remove it, or use one of {', '.join(known)}.",
            )
