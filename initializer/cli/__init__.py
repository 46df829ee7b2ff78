"""The command's entry point: handles signals, reports any failure in one message, and sets the exit code."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from initializer.cli import arguments, console, sidecar, termination
from initializer.core.environment import Environment
from initializer.core.errors import InitializerError, UnsafeContent
from initializer.core.log import log
from initializer.core.settings import Settings

# As in a shell, a signal's number is added to this.
_SIGNAL_EXIT_BASE = 128


def run() -> NoReturn:
    """Run the command in `sys.argv`, and end the process."""
    # A run makes few reference cycles, and looking for them among 100,000 records takes seconds.
    gc.set_threshold(50_000, 20, 100)
    _exit(_main(sys.argv[1:]))


def _main(words: Sequence[str]) -> int:
    env = Environment()
    # Until the options are parsed, only the variables can say where a failure goes.
    command, termination_log = "", env.get("STORAGE_TERMINATION_LOG", Settings.termination_log)
    is_prefetching = list(words[:1]) == ["prefetch"] and "STORAGE_PREFETCH_DIR" in env
    console.start_logging(env.get("STORAGE_LOG_FORMAT", "").lower(), Settings.log_level)

    def stop(number: int, _: FrameType | None) -> None:
        # A rerun recovers from every state on disk, so there is nothing to clean up.
        if command in ("watch", "webhook"):
            log.info("stopped by %s", signal.Signals(number).name)
            os._exit(0)
        reason = f"stopped by {signal.Signals(number).name}. Fix: run it again; fetched bytes are kept."
        log.error("%s", reason, extra={"exit_code": _SIGNAL_EXIT_BASE + number})
        termination.write(reason, termination_log)
        os._exit(_SIGNAL_EXIT_BASE + number)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    try:
        invocation = arguments.parse(words, env)
        command, termination_log = invocation.command, invocation.settings.termination_log
        is_prefetching = command == "prefetch" and bool(invocation.settings.prefetch_dir)
        console.start_logging(invocation.settings.log_format, invocation.settings.log_level)
        from initializer.cli import dispatch

        dispatch.run(invocation, env)
        if is_prefetching:
            sidecar.idle()
        return 0
    except InitializerError as error:
        failure = error
    except MemoryError:
        failure = UnsafeContent("the run needs more memory than it may use", "raise its memory limit.")
    except Exception as error:
        log.debug("raised at %s", console.raised_at(error))
        failure = InitializerError(
            f"internal error: {type(error).__name__}: {error}",
            "please report it, with the log from STORAGE_LOG_LEVEL=debug.",
        )
    log.error(
        "%s", failure, extra={"exit_code": failure.exit_code, "cause": failure.cause, "fix": failure.fix}
    )
    if is_prefetching:
        # A controller looks for a failure's cause in the init container, which will meet it too.
        log.info("the download that follows will try again")
        sidecar.idle()
    termination.write(str(failure), termination_log)
    return failure.exit_code


def _exit(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):  # The stream may be closed.
            stream.flush()
    # The pod waits for this process to end, and freeing every object first only delays that.
    os._exit(code)
