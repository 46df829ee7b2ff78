"""Our image under a real Docker engine, with the commands of docs/image.md as they are written."""

import re

import pytest

from initializer.core.version import __version__
from tests.node import disks, store
from tests.node.guest import Guest
from tests.node.images import OURS, Engines
from tests.support import tools
from tests.support.minio import ADMIN

FILES = {"config.txt": b"layers=2\n", "sub/weights.dat": b"weights"}
BLOCKS = re.findall(r"```sh\n(.*?)```", (tools.ROOT / "docs/image.md").read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def docker(engines: Engines) -> None:
    engines.start_docker()


def documented(phrase: str) -> str:
    (block,) = (block for block in BLOCKS if phrase in block)
    return "\n".join(line for line in block.splitlines() if not line.startswith("docker build"))


def test_the_image_holds_the_source_of_this_checkout(guest: Guest):
    hashes = "find . -name '*.py' | LC_ALL=C sort | xargs sha256sum"
    inside = f'docker run --rm -w /{disks.SITE_PACKAGES}/initializer --entrypoint sh {OURS} -c "{hashes}"'
    assert guest.sh(inside).ok().stdout == tools.call("sh", "-c", hashes, cwd=tools.ROOT / "initializer")
    guest.sh(documented("--version")).ok(__version__)


def test_an_ordinary_user_fetches_a_model_as_documented(guest: Guest):
    guest.upload(FILES, "s3://models/demo")
    guest.write_tree("/data/home", {"fetch.sh": documented("s3://models/demo").encode()})
    as_user = "setpriv --reuid 1234 --regid 1234 --groups docker"

    guest.sh(f"cd /data/home; chown 1234 .; {as_user} bash -e fetch.sh", env=ADMIN.env()).ok(__version__)

    assert guest.tree("/data/home/models") == FILES
    assert set(guest.sh("find /data/home/models -printf '%U\\n'").ok().stdout.split()) == {"1234"}


def test_docker_stop_ends_a_waiting_run_with_no_kill(guest: Guest):
    """PID 1 ignores a signal for which it has no handler. The root is read-only, and has no /tmp."""
    guest.start_minio()
    options = "-d --name waiting --read-only --cap-drop ALL --network host --tmpfs /mnt/models:mode=1777"
    variables = " ".join(f"-e {name}" for name in store.ENV)
    script = f"""
        docker run {options} {variables} {OURS} --wait 600 s3://models/later /mnt/models
        until docker logs waiting 2>&1 | grep -i waiting; do
            test "$(docker inspect --format '{{{{.State.Running}}}}' waiting)" = true; sleep 1
        done
        docker stop --time 120 waiting
        docker wait waiting
    """
    assert guest.sh(script, env=store.ENV).ok().stdout.split()[-1] == "143"
