"""Who runs, and how. Each starts with an empty DEST and returns one sample. Peers keep their defaults."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.shapes import MIB, NAME_FORMAT
from bench.stores import BUCKET, PROGRAMS, S5CMD
from bench.trial import Sample, Trial
from tests.support import tools

PEERS = {"kserve": "kserve-storage==0.21.0", "rclone": "rclone==1.73.3", "s5cmd": S5CMD}


def _our_command(trial: Trial, *options: object) -> list[object]:
    program = Path(sys.executable).with_name("storage-initializer")
    return [program, *options, trial.uri, trial.dest]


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


def floor(trial: Trial, *, with_sdk: bool = False) -> Sample:
    shape, store = trial.shape, trial.store
    model = (f"/{BUCKET}/{shape.folder}", trial.dest, shape.count, NAME_FORMAT)
    return trial.measure(
        [
            sys.executable,
            "-I" if with_sdk else "-IS",
            PROGRAMS / "floor.py",
            store.port(trial.link),
            store.ca,
            *model,
            *["--sdk"] * with_sdk,
        ]
    )


def disk(trial: Trial) -> Sample:
    words = [sys.executable, "-I", PROGRAMS / "disk.py", trial.dest, trial.shape.count, trial.shape.size]
    return trial.measure(words, is_model=False)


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


def in_100_mib(trial: Trial) -> Sample:
    with trial.memory_limit(100) as cgroup:
        return trial.measure(_our_command(trial), cgroup=cgroup)


def told_100_mib(trial: Trial) -> Sample:
    """Linux does not enforce this limit. The command obeys it as it would a cgroup's."""
    return trial.measure([*_told_100_mib(), *_our_command(trial)])


def _told_100_mib() -> list[object]:
    return ["/usr/bin/env", "prlimit", f"--rss={100 * MIB}"]


def sampled(trial: Trial, *, two_cores: bool = False, limited: bool = False) -> Sample:
    sampler, result = trial.scratch / "lock_sampler.so", trial.scratch / "lock_share"
    if not sampler.exists():
        tools.call("cc", "-O2", "-shared", "-fPIC", "-o", sampler, PROGRAMS / "lock_sampler.c")
    words = [sys.executable, "-P", PROGRAMS / "lock_share.py", sampler, result, trial.uri, trial.dest]
    sample = trial.measure(_told_100_mib() * limited + words, two_cores=two_cores)
    return sample | {"lock_share": float(result.read_text())}


CONTENDERS: dict[str, Callable[[Trial], Sample]] = {
    "ours": ours,
    "kserve": kserve,
    "rclone": rclone,
    "s5cmd": s5cmd,
    "floor": floor,
    "floor-sdk": partial(floor, with_sdk=True),
    "floor-disk": disk,
    "ours-only-needed": only_needed,
    "ours-update": update,
    "ours-no-md5": without_md5,
    "ours-rerun": rerun,
    "ours-after-kill": after_a_kill,
    "ours-cold-cache": cold_cache,
    "ours-warm-cache": warm_cache,
    "ours-2-cores": on_two_cores,
    "ours-100MiB": in_100_mib,
    "ours-ulimit": told_100_mib,
    "sampled": sampled,
    "sampled-2-cores": partial(sampled, two_cores=True),
    "sampled-ulimit": partial(sampled, limited=True),
}


def applies(name: str, trial: Trial) -> bool:
    shape = trial.shape
    copies_from_s3 = name in ("rclone", "s5cmd", "floor", "floor-sdk")
    if copies_from_s3 and (shape.packed or shape.store != "s3"):
        return False
    # One connection says nothing about a link that limits each; only that link counts its bytes.
    if name.startswith("floor"):
        return trial.link == "loopback"
    return trial.link == "shaped" or name != "ours-after-kill"
