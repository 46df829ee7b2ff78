"""The command `webhook`."""

import gc

from initializer.cli.arguments import Invocation
from initializer.commands.webhook.server import serve
from initializer.core.environment import Environment
from initializer.core.log import log
from initializer.core.version import GENERATOR, __version__


def run(invocation: Invocation, env: Environment) -> None:
    log.info("%s", GENERATOR, extra={"version": __version__})
    # Closed connections leave reference cycles that hold their buffers, so a server must collect often.
    # Setting the libraries' objects aside keeps each collection short.
    gc.freeze()
    gc.set_threshold(700, 10, 10)
    serve(invocation.settings, env)
