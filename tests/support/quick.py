"""Runs a download in this process, for tables of cases: each start of the command costs a second of CPU.

The list of secrets that the log hides lasts as long as a test, so test redaction through the command.
"""

import io
import logging
from pathlib import Path

import initializer
from tests.support.command import Result, Variables, clean_environment


def quick(uri: str, dest: Path, env: Variables | None = None) -> Result:
    """Like `command.run`, with the log and any error as the output."""
    logger, output, code = logging.getLogger("initializer"), io.StringIO(), 0
    handler, level = logging.StreamHandler(output), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        initializer.download(uri, dest, env=clean_environment(env))
    except initializer.InitializerError as error:
        code = error.exit_code
        output.write(str(error))
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return Result(code, "", output.getvalue())
