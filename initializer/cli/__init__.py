"""The command: signals, one message for any failure, and the exit code."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from initializer.cli import arguments, console, termination
from initializer.core.environment import Environment
from initializer.core.errors import InitializerError, UnsafeContent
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

    command = ""

    def stop(number: int, _: FrameType | None) -> None:
        # Every state on disk is one that a rerun recovers from, so there is nothing to wind down.
        if command == "watch":
            log.info("stopped by %s", signal.Signals(number).name)
            os._exit(0)
        reason = f"stopped by {signal.Signals(number).name}. Fix: run it again; fetched bytes are kept."
        log.error("%s", reason, extra={"exit_code": _SIGNALLED + number})
        termination.write(reason, settings)
        os._exit(_SIGNALLED + number)

    console.start_logging(settings)
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    try:
        request = arguments.parse(words, env)
        command, settings = request.command, request.settings
        console.start_logging(settings)
        from initializer.cli import dispatch

        dispatch.carry_out(request, env)
    except InitializerError as error:
        _report(error, settings)
        return error.exit_code
    except MemoryError:
        shortage = UnsafeContent("the run needs more memory than it may use", "raise its memory limit.")
        _report(shortage, settings)
        return shortage.exit_code
    except Exception as error:
        log.debug("raised at %s", console.raised_at(error))
        fault = InitializerError(
            f"internal error: {type(error).__name__}: {error}",
            "please report it, with the log from STORAGE_LOG_LEVEL=debug.",
        )
        _report(fault, settings)
        return fault.exit_code
    return 0


def _report(error: InitializerError, settings: Settings) -> None:
    log.error("%s", error, extra={"exit_code": error.exit_code, "cause": error.cause, "fix": error.fix})
    termination.write(str(error), settings)


def _exit(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except (OSError, AttributeError):
            pass  # Nobody is reading any more.
    # The pod waits for this process to end, and freeing every object first only delays that.
    os._exit(code)
