"""Runs `push`, and prints the release's own URI."""

from initializer.cli import termination
from initializer.cli.arguments import Invocation
from initializer.cli.console import show
from initializer.commands.push import push
from initializer.core import documents
from initializer.core.environment import Environment
from initializer.core.log import printable


def run(invocation: Invocation, env: Environment) -> None:
    source, target = invocation.operands
    pushed = push(source, target, invocation.settings, env)
    termination.write(documents.to_json(pushed), invocation.settings.termination_log)
    show(documents.to_json(pushed, indent=2) if invocation.json else printable(pushed.uri))
