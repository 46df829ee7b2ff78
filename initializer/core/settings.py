"""Every option, once: each field is a flag (`--retry-seconds`) and a variable (`STORAGE_RETRY_SECONDS`)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, TypeVar

from initializer.core.compat import PROFILES
from initializer.core.errors import BadConfig

T = TypeVar("T")

DEFAULT_DESTINATION = "/mnt/models"

# What a change to an option can change. A rerun is "up to date" only if no such option has changed.
Effect = Literal[
    # Which of a source's files are taken.
    "selection",
    # What is published, or whether the run succeeds.
    "result",
    # Only the time or the log; or the option is checked anew on every run, as a lock is.
    "nothing",
]


class Option(NamedTuple):
    # A key of `validation.KINDS`, or the words to choose from.
    kind: str | tuple[str, ...]
    affects: Effect
    metavar: str
    summary: str
    # KServe's variable for the same thing.
    alias: str | None = None


def _option(default: T, *about: Any) -> T:
    return field(default=default, metadata={"option": Option(*about)})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options for a run. Credentials and endpoints are not here: each source reads its own variables."""

    allow_patterns: tuple[str, ...] = _option((), "list", "selection", "PATTERNS", "fetch only these paths")
    ignore_patterns: tuple[str, ...] = _option((), "list", "selection", "PATTERNS", "never fetch these paths")
    unpack: bool | None = _option(
        None, "switch", "result", "", "unpack a sole archive (default: by --compat)"
    )
    compat: str = _option("kserve", tuple(PROFILES), "result", "NAME", "whose on-disk layout to give")
    pvc_mount: str = _option(
        "/mnt/pvc", "text", "result", "DIR", "link, and do not copy, the files under DIR"
    )

    server: str | None = _option(
        None, "word", "result", "NAME", "arrange and check the files for this server"
    )
    model_name: str | None = _option(
        None, "text", "result", "NAME", "the model's name, if a layout needs one"
    )
    model_class: str | None = _option(None, "text", "result", "NAME", "the class that pytorchserver imports")
    version_policy: str | None = _option(None, "text", "result", "POLICY", "for Triton: all, latest:N or 1,3")
    runtime: str | None = _option(None, "text", "result", "PINS", "the server's libraries, as joblib==1.4.2")
    mlserver_runtime: str | None = _option(None, "text", "result", "CLASS", "MLServer's runtime, or auto")
    server_image: str | None = _option(None, "text", "nothing", "IMAGE", "find the server from its image")
    image_table: str | None = _option(None, "text", "nothing", "FILE", "more images for server discovery")
    only_needed: bool = _option(False, "switch", "result", "", "skip files that the server will not open")
    enforce: bool = _option(True, "switch", "result", "", "--no-enforce turns layout errors into warnings")
    allow_broken: bool = _option(False, "switch", "result", "", "publish files that no server could load")

    lock: str | None = _option(None, "text", "nothing", "FILE|URI", "deliver exactly the files in this lock")
    expect_digest: str | None = _option(None, "digest", "nothing", "DIGEST", "require this model digest")
    signature_key: str | None = _option(None, "text", "nothing", "FILE", "require a signature by this key")
    signature_ca: str | None = _option(None, "text", "nothing", "FILE", "require a signer under these roots")
    signature: str | None = _option(None, "text", "nothing", "FILE|URI", "the signature (default: model.sig)")
    md5: bool = _option(True, "switch", "result", "", "check MD5 where the store offers nothing cheaper")
    require_checksum: bool = _option(False, "switch", "result", "", "fail on a file that no checksum covers")
    allow_sources: tuple[str, ...] = _option((), "list", "nothing", "PREFIXES", "fetch only from these URIs")
    pickles: str = _option("allow", ("allow", "known", "none"), "result", "MODE", "allow, known or none")
    pickle_imports: tuple[str, ...] = _option(
        (), "list", "result", "NAMES", "more imports that count as known"
    )

    wait: float = _option(0.0, "seconds", "nothing", "SECONDS", "wait this long for the model to appear")
    wait_marker: str | None = _option(None, "text", "selection", "NAME", "the file that ends an upload")
    settle: float = _option(
        30.0, "seconds", "nothing", "SECONDS", "the silence that ends an upload (default: 30)"
    )
    cache: str | None = _option(None, "text", "nothing", "DIR", "share downloads through this directory")
    cache_size: int = _option(100 * 2**30, "size", "nothing", "SIZE", "evict from the cache above this size")
    connections: int | None = _option(
        None, "count", "nothing", "N", "parallel connections (default: by CPUs)"
    )
    retry_seconds: float = _option(
        50.0, "seconds", "nothing", "SECONDS", "how long to retry with no progress"
    )
    max_attempts: int | None = _option(
        None, "count", "nothing", "N", "how often to try with no progress", "S3_MAX_ATTEMPTS"
    )
    connect_timeout: float = _option(
        15.0, "timeout", "nothing", "SECONDS", "time to connect", "S3_CONNECT_TIMEOUT"
    )
    read_timeout: float = _option(
        30.0, "timeout", "nothing", "SECONDS", "silence that counts as a stall", "S3_READ_TIMEOUT"
    )

    max_files: int = _option(1_000_000, "count", "result", "N", "refuse a model with more files")
    max_depth: int = _option(64, "count", "result", "N", "refuse paths with more levels")
    max_unpacked_size: int = _option(4 * 2**40, "size", "result", "SIZE", "refuse to unpack more than this")

    interval: float = _option(30.0, "timeout", "nothing", "SECONDS", "time between looks (default: 30)")
    notify: str | None = _option(None, "text", "nothing", "URL", "POST here after each change")
    listen: str | None = _option(None, "text", "nothing", "[HOST]:PORT", "serve /ready and /metrics here")

    log_format: str = _option("text", ("text", "json"), "nothing", "FORMAT", "text or json")
    log_level: str = _option(
        "info", ("debug", "info", "warning", "error"), "nothing", "LEVEL", "debug, info, warning or error"
    )
    termination_log: str = _option(
        "/dev/termination-log", "text", "nothing", "FILE", "also write the result here, if it exists"
    )

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            if (value := getattr(self, name)) is not default:
                object.__setattr__(self, name, checked(name, value, name))

    @classmethod
    def from_environment(cls, env: Mapping[str, str], **overrides: Any) -> "Settings":
        """Read each option's variable from `env`, unless `overrides` gives its value."""
        values = dict(overrides)
        for name, option in OPTIONS.items():
            for variable in filter(None, (variable_for(name), option.alias)):
                if name not in values and (text := env.get(variable, "").strip()):
                    # For boto3, S3_MAX_ATTEMPTS=0 means no second attempt.
                    no_retries = (variable, text) == ("S3_MAX_ATTEMPTS", "0")
                    values[name] = 1 if no_retries else checked(name, text, variable)
        return cls(**values)


OPTIONS: dict[str, Option] = {one.name: one.metadata["option"] for one in fields(Settings)}
_DEFAULTS = {one.name: one.default for one in fields(Settings)}


def values_affecting(effect: Effect, settings: Settings) -> tuple[object, ...]:
    return tuple(getattr(settings, name) for name, option in OPTIONS.items() if option.affects == effect)


def checked(name: str, value: object, given_as: str) -> Any:
    """Return the option's value in its own type, or raise BadConfig. An empty value is the default."""
    if value is None or value == "" or (_DEFAULTS[name] is None and type(value) is int and value == 0):
        return _DEFAULTS[name]
    # Imported here, so that a run with no options does not load pydantic.
    from initializer.core.validation import validate

    return parse_setting(given_as, value, lambda given: validate(OPTIONS[name].kind, given))


def variable_for(option: str) -> str:
    return f"STORAGE_{option.upper()}"


def parse_setting(name: str, value: Any, parse: Callable[[Any], T]) -> T:
    """`parse` raises ValueError with a description of what it accepts."""
    try:
        return parse(value)
    except ValueError as error:
        raise BadConfig(f"{name} is {value!r:.200}", f"set it to {error}.") from None


def boolean(text: str) -> bool:
    """For the switches of KServe and rclone, which are read on paths that load no pydantic."""
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "t", "y", "0", "false", "no", "off", "f", "n"):
        raise ValueError("true or false")
    return word in ("1", "true", "yes", "on", "t", "y")
