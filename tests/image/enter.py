"""Becomes a container's first process, as a runtime would under a `restricted` pod's settings.

Runs under `unshare --mount --pid --fork`. `buildah run` has no read-only root, so this does the mounts.
"""

import json
import os
import subprocess
import sys


def mount(*arguments):
    subprocess.run(["mount", "--no-mtab", *arguments], check=True)


def bind(source, target, read_only):
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.close(os.open(target, os.O_CREAT))
    mount("--bind", *(["--read-only"] if read_only else []), source, target)


def enter(root, mounts, uid, gid, command, env):
    mount("--bind", root, root)
    mount("--types", "proc", "proc", f"{root}/proc")
    mount("--types", "tmpfs", "--options", "mode=755", "tmpfs", f"{root}/dev")
    for path in ("/dev/null", "/dev/urandom"):
        bind(path, root + path, read_only=False)
    for target, (source, read_only) in mounts.items():
        bind(source, root + target, read_only)
    mount("--options", "remount,bind,ro", root)
    os.chroot(root)
    os.chdir("/")
    # Changing the UID would clear unshare's request to die with it, so setpriv asks again.
    identity = [f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--pdeathsig=KILL"]
    powerless = ["--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"]
    os.execve("/usr/bin/setpriv", ["setpriv", *identity, *powerless, *command], env)


if __name__ == "__main__":
    enter(**json.loads(sys.argv[1]))
