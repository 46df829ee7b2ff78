"""Every option, once: each field is a flag (`--retry-seconds`) and a variable (`STORAGE_RETRY_SECONDS`)."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from initializer.core.errors import BadConfig

T = TypeVar("T")

DEFAULT_DESTINATION = "/mnt/models"

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word in ("1", "true", "yes", "on", "t", "y"):
        return True
    if word in ("0", "false", "no", "off", "f", "n"):
        return False
    raise ValueError("true or false")


def seconds(text: str) -> float:
    try:
        value = float(text.removesuffix("s"))
    except ValueError:
        value = -1
    if not 0 <= value < math.inf:
        raise ValueError("a number of seconds")
    return value


def timeout(text: str) -> float:
    if not (value := seconds(text)):
        raise ValueError("more than 0 seconds")
    return value


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a whole number, 1 or more")
    return int(text)


def size(text: str) -> int:
    word = text.lower().removesuffix("b")
    number = word.rstrip("kmgti")
    try:
        value = int(float(number) * _UNITS[word[len(number) :]])
    except (ValueError, KeyError, OverflowError):
        value = 0
    if value < 1:
        raise ValueError("a size such as 500Mi or 20Gi")
    return value


def patterns(text: str) -> tuple[str, ...]:
    try:
        value = json.loads(text)
    except ValueError:
        # `[ab]*.bin` is a pattern, but `["a", ` is a broken list.
        value = None if text.startswith(('["', "['")) else text.split(",")
    if isinstance(value, str | int | float):
        value = [str(value)]
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError("a JSON list of patterns, or patterns separated by commas")
    return tuple(item.strip() for item in value if item.strip())


def sha256_digest(text: str) -> str:
    digits = text.lower().removeprefix("sha256:")
    if len(digits) != 64 or digits.strip("0123456789abcdef"):
        raise ValueError("sha256: and 64 hex digits")
    return f"sha256:{digits}"


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return text.lower()

    return parse


def _option(default: T, parse: Callable[[str], T], metavar: str, summary: str, *aliases: str) -> T:
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": summary, "env": aliases}
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options for a run. Credentials and endpoints are not here: each source reads its own variables."""

    allow_patterns: tuple[str, ...] = _option((), patterns, "PATTERNS", "fetch only matching paths")
    ignore_patterns: tuple[str, ...] = _option((), patterns, "PATTERNS", "never fetch matching paths")
    unpack: bool | None = _option(None, boolean, "", "unpack a sole archive (default: as --compat says)")
    compat: str = _option(
        "kserve", one_of("kserve", "kfserving", "rclone"), "NAME", "whose on-disk layout to give"
    )

    server: str | None = _option(None, str.lower, "NAME", "arrange and check the files for this model server")
    model_name: str | None = _option(None, str, "NAME", "the model's name, where a layout needs one")
    model_class: str | None = _option(None, str, "NAME", "the class that pytorchserver will import")
    version_policy: str | None = _option(
        None, str, "POLICY", "Triton versions to serve: all, latest:N or 1,3"
    )
    runtime: str | None = _option(None, str, "PINS", "the server's libraries, such as scikit-learn==1.5.0")
    allow_broken: bool = _option(False, boolean, "", "publish files that no server could load")

    lock: str | None = _option(None, str, "FILE|URI", "deliver exactly the files in this lock")
    expect_digest: str | None = _option(
        None, sha256_digest, "DIGEST", "fail unless the model has this digest"
    )
    signature_key: str | None = _option(None, str, "FILE", "require a model signature by this public key")
    signature_ca: str | None = _option(
        None, str, "FILE", "require a model signature certified by these roots"
    )
    signature: str | None = _option(None, str, "FILE|URI", "the signature (default: model.sig in the model)")
    wait: float = _option(0.0, seconds, "SECONDS", "wait this long for the model to appear")
    wait_marker: str | None = _option(None, str, "NAME", "the model is complete once it holds this file")

    cache: str | None = _option(None, str, "DIR", "share downloads through this folder")
    cache_size: int = _option(100 * 2**30, size, "SIZE", "evict from the cache above this size")

    connections: int | None = _option(
        None, count, "N", "parallel reads (default: from the CPU and memory limits)"
    )
    md5: bool = _option(True, boolean, "", "check MD5 where the store offers nothing cheaper")
    retry_seconds: float = _option(50.0, seconds, "SECONDS", "give up after this long without progress")
    max_attempts: int | None = _option(
        None, count, "N", "give up after this many attempts without progress", "S3_MAX_ATTEMPTS"
    )
    connect_timeout: float = _option(15.0, timeout, "SECONDS", "time to connect", "S3_CONNECT_TIMEOUT")
    read_timeout: float = _option(
        30.0, timeout, "SECONDS", "silence that counts as a stall", "S3_READ_TIMEOUT"
    )

    max_files: int = _option(1_000_000, count, "N", "refuse a model with more files")
    max_depth: int = _option(64, count, "N", "refuse paths with more levels")
    max_unpacked_size: int = _option(4 * 2**40, size, "SIZE", "refuse archives that unpack to more")

    pvc_mount: str = _option("/mnt/pvc", str, "DIR", "the mount that the server shares; its files are linked")
    log_format: str = _option("text", one_of("text", "json"), "FORMAT", "text or json")
    log_level: str = _option(
        "info", one_of("debug", "info", "warning", "error"), "LEVEL", "least level to log"
    )
    termination_log: str = _option(
        "/dev/termination-log", str, "FILE", "also write a failure here, if it exists"
    )

    @classmethod
    def from_environment(cls, env: Mapping[str, str], **overrides: Any) -> "Settings":
        """Read each option's variable from `env`, unless `overrides` gives its value."""
        values = dict(overrides)
        for option in fields(cls):
            for name in (variable_for(option.name), *option.metadata["env"]):
                if option.name not in values and (text := env.get(name, "").strip()):
                    values[option.name] = parse_setting(name, text, option.metadata["parse"])
        return cls(**values)


def variable_for(option: str) -> str:
    return f"STORAGE_{option.upper()}"


def parse_setting(name: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text.strip())
    except ValueError as error:
        raise BadConfig(f"{name} is {text!r}", f"set it to {error}.") from None
