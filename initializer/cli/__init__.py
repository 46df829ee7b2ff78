"""The command: signals, one message for any failure, and the exit code."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from initializer.cli import arguments, output
from initializer.core.environment import Environment
from initializer.core.errors import InitializerError
from initializer.core.log import log
from initializer.core.settings import Settings

_SIGNALLED = 128


def run() -> NoReturn:
    # A run makes few cycles, and looking for them among 100,000 records takes seconds.
    gc.set_threshold(50_000, 20, 100)
    _exit(_main(sys.argv[1:]))


def _main(words: Sequence[str]) -> int:
    env = Environment()
    # Until the options are known to be good, failures go where the variables alone say.
    settings = Settings(
        log_format="json" if env.get("STORAGE_LOG_FORMAT", "").lower() == "json" else Settings.log_format,
        termination_log=env.get("STORAGE_TERMINATION_LOG", Settings.termination_log),
    )

    def stop(number: int, _: FrameType | None) -> None:
        # Every state on disk is one that a rerun recovers from, so there is nothing to wind down.
        reason = f"stopped by {signal.Signals(number).name}. Fix: run it again; fetched bytes are kept."
        output.report_stop(reason, _SIGNALLED + number, settings)
        os._exit(_SIGNALLED + number)

    output.start_logging(settings)
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    try:
        request = arguments.parse(words, env)
        settings = request.settings
        output.start_logging(settings)
        from initializer.cli import dispatch

        dispatch.carry_out(request, env)
    except InitializerError as error:
        output.report_failure(error, settings)
        return error.exit_code
    except Exception as error:
        log.debug("raised at %s", output.raised_at(error))
        fault = InitializerError(
            f"internal error: {type(error).__name__}: {error}",
            "please report it, with the log from STORAGE_LOG_LEVEL=debug.",
        )
        output.report_failure(fault, settings)
        return fault.exit_code
    return 0


def _exit(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except (OSError, AttributeError):
            pass  # Nobody is reading any more.
    # The pod waits for this process to end, and freeing every object first only delays that.
    os._exit(code)
