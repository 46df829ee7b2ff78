"""Keeps a sidecar alive once its work is done. The kubelet would restart one that exits."""

import os
import signal
import sys
from typing import NoReturn

_WAIT_FOR_SIGNAL = "import signal; signal.sigwait({signal.SIGTERM, signal.SIGINT})"


def idle() -> NoReturn:
    """Become a bare interpreter, which frees the download's memory, and exit with 0 on SIGTERM."""
    # PID 1 loses a signal that it neither handles nor blocks.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _WAIT_FOR_SIGNAL])
