"""The commands that race. Each starts with an empty DEST and returns one sample.

The peers keep their default settings.
"""

import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from bench.shapes import MIB, NAME_FORMAT
from bench.stores import PROGRAMS, S5CMD
from bench.trial import Sample, Trial
from tests.support import tools

Contender = Callable[[Trial], Sample]

PEERS = {
    "kserve": "kserve-storage==0.21.0",
    "rclone": "rclone==1.73.3",
    "s5cmd": S5CMD,
    "aws-cp": "awscli==1.42.0",
}
_PROGRAM = Path(sys.executable).with_name("storage-initializer")


def _our_command(trial: Trial, *options: object) -> list[object]:
    return [_PROGRAM, *options, trial.uri, trial.dest]


def ours(trial: Trial) -> Sample:
    return trial.measure(_our_command(trial))


def kserve(trial: Trial) -> Sample:
    python = tools.python_env(PEERS["kserve"]) / "bin/python"
    return trial.measure([python, "-P", PROGRAMS / "kserve_entrypoint.py", trial.uri, trial.dest])


def rclone(trial: Trial) -> Sample:
    remote = {"TYPE": "s3", "PROVIDER": "Minio", "ENV_AUTH": "true", "ENDPOINT": trial.store.url(trial.link)}
    env = {f"RCLONE_CONFIG_S3_{name}": value for name, value in remote.items()}
    # Its AWS SDK refuses AWS_CA_BUNDLE, and Go reads this one.
    env |= {"AWS_CA_BUNDLE": "", "SSL_CERT_FILE": str(trial.store.ca)}
    program = tools.conda(PEERS["rclone"]) / "bin/rclone"
    return trial.measure([program, "copy", trial.uri, trial.dest], env)


def s5cmd(trial: Trial) -> Sample:
    program = tools.conda(PEERS["s5cmd"]) / "bin/s5cmd"
    copy = ["cp", f"{trial.uri}/*", f"{trial.dest}/"]
    return trial.measure([program, "--endpoint-url", trial.store.url(trial.link), *copy])


def without_md5(trial: Trial) -> Sample:
    return trial.measure(_our_command(trial, "--no-md5"))


def only_needed(trial: Trial) -> Sample:
    return trial.measure(_our_command(trial, "--server", "transformers", "--only-needed"))


def update(trial: Trial) -> Sample:
    """The old model comes from another host name, so that every file is fetched again and replaced."""
    endpoint = trial.store.url(trial.link).replace("127.0.0.1", "localhost")
    trial.measure(_our_command(trial), {"AWS_ENDPOINT_URL": endpoint})
    return ours(trial)


def rerun(trial: Trial) -> Sample:
    ours(trial)
    return ours(trial)


def after_a_kill(trial: Trial) -> Sample:
    trial.kill_at(0.9, _our_command(trial))
    return ours(trial)


def cold_cache(trial: Trial) -> Sample:
    trial.empty(trial.scratch / "cache")
    return trial.measure(_our_command(trial, "--cache", trial.scratch / "cache"))


def warm_cache(trial: Trial) -> Sample:
    cold_cache(trial)
    trial.empty(trial.dest)
    return trial.measure(_our_command(trial, "--cache", trial.scratch / "cache"))


def on_two_cores(trial: Trial) -> Sample:
    return trial.measure(_our_command(trial), two_cores=True)


def on_two_cores_in_one_process(trial: Trial) -> Sample:
    return trial.measure(_our_command(trial, "--processes=1"), two_cores=True)


def in_100_mib(trial: Trial) -> Sample:
    with trial.memory_limit(100) as cgroup:
        return trial.measure(_our_command(trial), cgroup=cgroup)


def under_ulimit(trial: Trial) -> Sample:
    """Run under `ulimit -m`. Linux does not enforce that limit, but the command obeys it."""
    return trial.measure(["/usr/bin/env", "prlimit", f"--rss={100 * MIB}", *_our_command(trial)])


def _upload(trial: Trial, command: Sequence[object]) -> Sample:
    """Time an upload from DEST to a new prefix, and check it by fetching it back."""
    copy = replace(trial, shape=replace(trial.shape, name=f"upload-{secrets.token_hex(4)}"))
    for number in range(trial.shape.count):
        with open(trial.dest / NAME_FORMAT.format(number), "wb") as file:
            trial.shape.write(number, file)
    sample = trial.measure([*command, trial.dest, copy.uri])
    trial.empty(trial.dest)
    ours(copy)
    trial.store.remove(copy.shape)
    return sample | {"ready_s": sample["wall_s"]}


def push(trial: Trial) -> Sample:
    return _upload(trial, [_PROGRAM, "push"])


def aws_cp(trial: Trial) -> Sample:
    program = tools.python_env(PEERS["aws-cp"]) / "bin/aws"
    return _upload(trial, [program, "s3", "cp", "--recursive", "--only-show-errors"])


CONTENDERS: dict[str, Contender] = {
    "ours": ours,
    "kserve": kserve,
    "rclone": rclone,
    "s5cmd": s5cmd,
    "ours-only-needed": only_needed,
    "ours-update": update,
    "ours-no-md5": without_md5,
    "ours-rerun": rerun,
    "ours-after-kill": after_a_kill,
    "ours-cold-cache": cold_cache,
    "ours-warm-cache": warm_cache,
    "ours-2-cores": on_two_cores,
    "ours-2-cores-1-process": on_two_cores_in_one_process,
    "ours-100MiB": in_100_mib,
    "ours-ulimit": under_ulimit,
    "ours-push": push,
    "aws-cp": aws_cp,
}


def other_build(program: Path) -> Contender:
    """Another installation of our own command, run exactly as `ours` is."""
    return lambda trial: trial.measure([program, trial.uri, trial.dest])


def applies(name: str, trial: Trial) -> bool:
    """Whether this contender can run on the trial's shape and link."""
    if name in ("rclone", "s5cmd", "ours-push", "aws-cp") and (
        trial.shape.packed or trial.shape.store != "s3"
    ):
        return False
    # Only the shaped link counts its bytes, which decides when to kill.
    return trial.link == "shaped" or name != "ours-after-kill"
