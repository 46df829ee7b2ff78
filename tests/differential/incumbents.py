"""The programs that we replace, each as a command that takes SRC DEST."""

from tests.support import tools
from tests.support.rclone import rclone_program

# They are given cloud host names and a proxy on loopback. One that ignored the proxy must fail, not connect.
_LOOPBACK_ONLY = """
import sys
def fence(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", "localhost", "::1"):
            raise OSError("only loopback may be reached, not %s" % host)
sys.addaudithook(fence)
"""


def _python(requirement: str, module: str, **options: object) -> list[object]:
    # The image's entry point is this one call.
    program = f"{_LOOPBACK_ONLY}\nfrom {module} import Storage\nStorage.download(*sys.argv[1:])"
    return [tools.python_env(requirement, **options) / "bin/python", "-I", "-c", program]


def kserve() -> list[object]:
    return _python("kserve-storage==0.21.0", "kserve_storage")


def kfserving() -> list[object]:
    # With the dependencies of its day, as it no longer imports with today's. Python 3.8 has audit hooks.
    its_day = ("--exclude-newer", "2021-10-15", "ray==1.6.0")
    return _python("kfserving==0.6.1", "kfserving.storage", python="3.8", options=its_day)


def rclone() -> list[object]:
    # With no file named, it would make a folder for one in HOME.
    return [rclone_program(), "copy", "--config", "", "--retries", "1"]
