"""https://....git on Gitea, with a model pushed by the real git-lfs."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support import certificates
from tests.support.command import Exit, manifest_files, run, tree, write_tree
from tests.support.git_server import LOGIN, PASSWORD, USER, git
from tests.support.samples import MIB, digests, noise
from tests.support.tools import Server, call, conda, free_port

pytestmark = pytest.mark.servers

_NOBODY = 65534
_CONFIG = """RUN_USER = {user}
[server]
PROTOCOL = https
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = https://localhost:{port}/
CERT_FILE = {home}/public.crt
KEY_FILE = {home}/private.key
LFS_START_SERVER = true
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
[repository]
ENABLE_PUSH_CREATE_USER = true
DEFAULT_PUSH_CREATE_PRIVATE = true
[cron.update_checker]
ENABLED = false
"""


@pytest.fixture
def gitea() -> Iterator[str]:
    """Its address. Gitea does not run as root, so root runs it as `nobody`, from a folder of its own."""
    with tempfile.TemporaryDirectory(prefix="gitea-") as home:
        port, is_root = free_port(), os.geteuid() == 0
        for file in (conda("gitea=1.25.5") / "bin/gitea", *certificates.loopback()):
            shutil.copy(file, home)
        user = "nobody" if is_root else call("id", "-un").strip()
        Path(home, "app.ini").write_text(_CONFIG.format(user=user, port=port, home=home))
        program = [f"{home}/gitea", "--work-path", home, "--config", f"{home}/app.ini"]
        if is_root:
            call("chown", "-R", _NOBODY, home)
            program = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", *program]
        options = {"env": {"HOME": home, "USER": user}, "cwd": Path(home)}
        call(*program, "migrate", **options)
        account = ["--username", USER, "--password", PASSWORD, "--email", "reader@example.com"]
        call(*program, "admin", "user", "create", *account, "--must-change-password=false", **options)
        with Server([*program, "web"], port=port, log=Path(home, "output"), **options):
            yield f"https://localhost:{port}"


def test_a_private_repository_with_lfs(gitea: str, dest: Path, tmp_path: Path) -> None:
    files = {
        ".gitattributes": b"*.bin filter=lfs diff=lfs merge=lfs -text\n",
        "weights/large.bin": noise(40 * MIB),
        "weights/small.bin": b"small",
        "weights/empty.bin": b"",
        "in-git.dat": noise(3 * MIB, "in git"),
    }
    uri, authority = f"{gitea}/{USER}/model.git", str(certificates.loopback().ca)
    path = f"{conda('git-lfs=3.7.1')}/bin:{os.environ['PATH']}"
    env = {"PATH": path, "HOME": str(tmp_path), "GIT_SSL_CAINFO": authority}
    # Over HTTP/2, the push of a large pack by git 2.39 sometimes hangs.
    git("config", "--global", "http.version", "HTTP/1.1", env=env)
    work, push = (
        write_tree(tmp_path / "work", files),
        f"push {uri.replace('//', f'//{USER}:{PASSWORD}@')} main",
    )
    # The first push creates the repository, which must exist before LFS objects are sent.
    for command in ("init -b main", "commit --allow-empty -m start", push):
        git("-C", work, *command.split(), env=env)
    for command in ("lfs install --local", "add .", "commit -m model", push):
        git("-C", work, *command.split(), env=env)

    run(uri, dest, env={"SSL_CERT_FILE": authority}).fails(Exit.DENIED, "GIT_PASSWORD")
    run(uri, dest, env=LOGIN | {"SSL_CERT_FILE": authority}).ok()

    assert digests(tree(dest)) == digests(files)
    checks = {path: file["verified_by"] for path, file in manifest_files(dest).items()}
    assert (checks["weights/large.bin"], checks["in-git.dat"]) == ("sha256", "git-sha1")
