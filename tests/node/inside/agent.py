"""Runs in the guest, and calls the functions that the host sends over a serial port."""

import glob
import pickle
import threading
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from tests.support import command, tools


def serve() -> None:
    tools.wait_until(lambda: glob.glob("/dev/vport*p1"), "the serial port")
    port = open(glob.glob("/dev/vport*p1")[0], "r+b", buffering=0)  # noqa: SIM115
    requests = open(port.fileno(), "rb", closefd=False)  # noqa: SIM115
    responses = open(port.fileno(), "wb", closefd=False)  # noqa: SIM115
    writing = threading.Lock()

    def respond(number: int, call: bytes) -> None:
        try:
            function, arguments, options = pickle.loads(call)
            response = pickle.dumps((number, function(*arguments, **options), None))
        except Exception as error:
            response = pickle.dumps((number, None, f"{type(error).__name__}: {error}"))
        with writing:
            responses.write(response)
            responses.flush()

    respond(0, pickle.dumps((str, ["booted"], {})))
    while True:
        threading.Thread(target=respond, args=pickle.load(requests), daemon=True).start()


def on_path(function: Callable[..., object], path: str, *arguments: object) -> object:
    """Call a function that takes a Path. Paths travel as text, as their pickles differ between Pythons."""
    result = function(Path(path), *arguments)
    return None if isinstance(result, Path) else result


def upload(url: str, files: Mapping[str, bytes], user: str, directory: str) -> None:
    """Upload with curl, which starts far sooner under emulation than an SDK does."""
    command.write_tree(Path(directory), files)
    transfers = [word for path in files for word in ("--upload-file", path, f"{url}/{path}")]
    signing = ("--aws-sigv4", "aws:amz:us-east-1:s3", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD")
    tools.call("curl", "-sS", "--fail-early", "--fail", "--user", user, *signing, *transfers, cwd=directory)


def crcs(directory: Path) -> dict[str, int]:
    return {path: zlib.crc32(content) for path, content in command.tree(directory).items()}
