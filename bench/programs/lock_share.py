"""`lock_share.py SAMPLER RESULT ARGUMENTS...` runs the command, and samples it while it transfers files.

SAMPLER is lock_sampler.c, compiled. RESULT gets the share of the CPU time under the interpreter lock.
Start-up is left out, as imports hold the lock throughout however large the model is.
"""

import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from initializer import cli
from initializer.transfer.downloader import Downloader

sampler, result = ctypes.CDLL(sys.argv.pop(1)), Path(sys.argv.pop(1))
fetch = Downloader.fetch


def sampled(self: Downloader, items: Sequence[Any], *arguments: Any) -> None:
    sampler.sample_every(1000)
    fetch(self, items, *arguments)
    sampler.sample_every(0)
    locked, total = (ctypes.c_long.in_dll(sampler, name).value for name in ("locked_samples", "samples"))
    result.write_text(f"{locked / max(1, total):.4f}")


Downloader.fetch = sampled
cli.run()
