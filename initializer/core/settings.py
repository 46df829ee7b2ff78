"""Every option, declared once.

Each field of `Settings` is a flag (`--retry-seconds`), a variable (`STORAGE_RETRY_SECONDS`), and a line in
the help of its commands. A new option is one field here, and one row in docs/configuration.md.
"""

# ruff: noqa: RUF009 - `option` returns a dataclass field.

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from initializer.core.errors import BadConfig
from initializer.core.options import (
    CommandName,
    Count,
    Digest,
    Effect,
    Name,
    PositiveSeconds,
    Seconds,
    Size,
    Switch,
    Text,
    TextList,
    option,
    options_of,
)

T = TypeVar("T")

DEFAULT_DESTINATION = "/mnt/models"
# The commands that read a model's files.
MODEL_COMMANDS: tuple[CommandName, ...] = ("download", "plan", "inspect", "verify", "lock", "watch", "push")


def _all_but(excluded: CommandName) -> tuple[CommandName, ...]:
    return tuple(name for name in MODEL_COMMANDS if name != excluded)


# The commands that take a SRC, and those that write to DEST.
_FETCHING = _all_but("verify")
_PUBLISHING: tuple[CommandName, ...] = ("download", "watch")
# The commands that may make requests to a store, and every command with options of its own.
_CONNECTING: tuple[CommandName, ...] = (*MODEL_COMMANDS, "releases")
_ALL: tuple[CommandName, ...] = (*_CONNECTING, "status", "webhook")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options for a run. Credentials and endpoints are not here: each source reads its own variables."""

    # Stored fingerprints depend on the order of the fields that affect "selection" or "result".
    allow_patterns: TextList = option(
        (),
        group="Which files",
        commands=MODEL_COMMANDS,
        affects="selection",
        metavar="PATTERNS",
        help="fetch only these paths",
    )
    ignore_patterns: TextList = option(
        (),
        group="Which files",
        commands=MODEL_COMMANDS,
        affects="selection",
        metavar="PATTERNS",
        help="never fetch these paths",
    )
    unpack: Switch | None = option(
        None,
        group="Which files",
        commands=_FETCHING,
        affects="result",
        help="unpack a sole archive (default: by --compat)",
    )
    compat: Literal["kserve", "kfserving", "rclone"] = option(
        "kserve",
        group="Which files",
        commands=_FETCHING,
        affects="result",
        help="whose on-disk layout to give",
    )
    pvc_mount: Text = option(
        "/mnt/pvc",
        group="Which files",
        commands=_FETCHING,
        affects="result",
        metavar="DIR",
        help="link, and do not copy, the files under DIR",
    )

    server: Name | None = option(
        None,
        group="The model server",
        commands=_FETCHING,
        affects="result",
        help="arrange and check the files for this server",
    )
    model_name: Text | None = option(
        None,
        group="The model server",
        commands=_FETCHING,
        affects="result",
        metavar="NAME",
        help="the model's name, if a layout needs one",
    )
    model_class: Text | None = option(
        None,
        group="The model server",
        commands=_FETCHING,
        affects="result",
        metavar="NAME",
        help="the class that pytorchserver imports",
    )
    model_file: Text | None = option(
        None,
        group="The model server",
        commands=_FETCHING,
        affects="result",
        metavar="PATH",
        help="for llamacpp: the file in DEST that it is given",
    )
    version_policy: Text | None = option(
        None,
        group="The model server",
        commands=_FETCHING,
        affects="result",
        metavar="POLICY",
        help="for Triton: all, latest:N or 1,3",
    )
    runtime: Text | None = option(
        None,
        group="The model server",
        commands=_FETCHING,
        affects="result",
        metavar="PINS",
        help="the server's libraries, as joblib==1.4.2",
    )
    mlserver_runtime: Text | None = option(
        None,
        group="The model server",
        commands=_FETCHING,
        affects="result",
        metavar="CLASS",
        help="MLServer's runtime, or auto",
    )
    server_image: Text | None = option(
        None,
        group="The model server",
        commands=_FETCHING,
        affects="nothing",
        metavar="IMAGE",
        help="find the server from its image",
    )
    image_table: Text | None = option(
        None,
        group="The model server",
        commands=_FETCHING,
        affects="nothing",
        metavar="FILE",
        help="more images for server discovery",
    )
    base_image: Text | None = option(
        None,
        group="The model server",
        commands=("push",),
        affects="nothing",
        metavar="URI",
        help="for an OCI target: the image under the model",
    )
    only_needed: Switch = option(
        False,
        group="Which files",
        commands=_FETCHING,
        affects="result",
        help="skip files that the server will not open",
    )
    enforce: Switch = option(
        True,
        group="The model server",
        commands=_FETCHING,
        affects="result",
        help="--no-enforce turns layout errors into warnings",
    )
    allow_broken: Switch = option(
        False,
        group="The model server",
        commands=_FETCHING,
        affects="result",
        help="publish files that no server could load",
    )

    lock: Text | None = option(
        None,
        group="Trust",
        commands=_all_but("lock"),
        affects="nothing",
        metavar="FILE|URI",
        help="deliver exactly the files in this lock file",
    )
    expect_digest: Digest | None = option(
        None, group="Trust", commands=MODEL_COMMANDS, affects="nothing", help="require this model digest"
    )
    signature_key: Text | None = option(
        None,
        group="Trust",
        commands=MODEL_COMMANDS,
        affects="nothing",
        metavar="FILE",
        help="require a signature by this key",
    )
    signature_ca: Text | None = option(
        None,
        group="Trust",
        commands=MODEL_COMMANDS,
        affects="nothing",
        metavar="FILE",
        help="require a signer under these roots",
    )
    signature: Text | None = option(
        None,
        group="Trust",
        commands=MODEL_COMMANDS,
        affects="nothing",
        metavar="FILE|URI",
        help="the signature (default: model.sig)",
    )
    md5: Switch = option(
        True,
        group="Trust",
        commands=_FETCHING,
        affects="result",
        help="check MD5 where the store offers nothing cheaper",
    )
    require_checksum: Switch = option(
        False,
        group="Trust",
        commands=MODEL_COMMANDS,
        affects="result",
        help="fail on a file that no checksum covers",
    )
    allow_sources: TextList = option(
        (),
        group="Trust",
        commands=MODEL_COMMANDS,
        affects="nothing",
        metavar="PREFIXES",
        help="fetch only from these URIs",
    )
    pickles: Literal["allow", "known", "none"] = option(
        "allow",
        group="Trust",
        commands=MODEL_COMMANDS,
        affects="result",
        metavar="MODE",
        help="allow, known or none",
    )
    pickle_imports: TextList = option(
        (),
        group="Trust",
        commands=MODEL_COMMANDS,
        affects="result",
        metavar="NAMES",
        help="more imports that count as known",
    )
    in_place: Switch = option(
        False,
        group="Trust",
        commands=("verify",),
        affects="nothing",
        help="check every file, and use no manifest",
    )
    source: Text | None = option(
        None,
        group="Trust",
        commands=("verify",),
        affects="nothing",
        metavar="URI",
        help="with --in-place: where the files came from",
    )

    wait: Seconds = option(
        0.0,
        group="Transfer",
        commands=_all_but("watch"),
        affects="nothing",
        help="wait this long for the model to appear",
    )
    wait_marker: Text | None = option(
        None,
        group="Transfer",
        commands=_FETCHING,
        affects="selection",
        metavar="NAME",
        help="the file that ends an upload",
    )
    settle: Seconds = option(
        30.0, group="Transfer", commands=_FETCHING, affects="nothing", help="the silence that ends an upload"
    )
    cache: Text | None = option(
        None,
        group="Transfer",
        commands=_PUBLISHING,
        affects="nothing",
        metavar="DIR",
        help="share downloads through this directory",
    )
    cache_size: Size = option(
        100 * 2**30,
        group="Transfer",
        commands=_PUBLISHING,
        affects="nothing",
        help="evict from the cache above this size",
    )
    connections: Count | None = option(
        None,
        group="Transfer",
        commands=_FETCHING,
        affects="nothing",
        help="parallel connections (default: by CPUs)",
    )
    processes: Count | None = option(
        None,
        group="Transfer",
        commands=_FETCHING,
        affects="nothing",
        help="processes for large files (default: by CPUs)",
    )
    retry_seconds: Seconds = option(
        50.0,
        group="Transfer",
        commands=_CONNECTING,
        affects="nothing",
        help="how long to retry with no progress",
    )
    max_attempts: Count | None = option(
        None,
        group="Transfer",
        commands=_CONNECTING,
        affects="nothing",
        help="how often to try with no progress",
        alias="S3_MAX_ATTEMPTS",
    )
    connect_timeout: PositiveSeconds = option(
        15.0,
        group="Transfer",
        commands=_CONNECTING,
        affects="nothing",
        help="time to connect",
        alias="S3_CONNECT_TIMEOUT",
    )
    read_timeout: PositiveSeconds = option(
        30.0,
        group="Transfer",
        commands=_CONNECTING,
        affects="nothing",
        help="give up a request that stalls for this long",
        alias="S3_READ_TIMEOUT",
    )

    max_files: Count = option(
        1_000_000, group="Limits", commands=_FETCHING, affects="result", help="refuse a model with more files"
    )
    max_depth: Count = option(
        64, group="Limits", commands=_FETCHING, affects="result", help="refuse paths with more levels"
    )
    max_unpacked_size: Size = option(
        4 * 2**40,
        group="Limits",
        commands=_FETCHING,
        affects="result",
        help="refuse to unpack more than this",
    )

    interval: PositiveSeconds = option(
        30.0, group="For watch", commands=("watch",), affects="nothing", help="time between polls"
    )
    notify: Text | None = option(
        None,
        group="For watch",
        commands=("watch",),
        affects="nothing",
        metavar="URL",
        help="POST here after each change",
    )
    notify_server: Name | None = option(
        None,
        group="For watch",
        commands=("watch",),
        affects="nothing",
        help="call this server's API (default: --server)",
    )
    notify_model: Text | None = option(
        None,
        group="For watch",
        commands=("watch",),
        affects="nothing",
        metavar="NAME",
        help="the name to reload (default: --model-name)",
    )
    listen: Text | None = option(
        None,
        group="In a cluster",
        commands=("watch", "webhook"),
        affects="nothing",
        metavar="[HOST]:PORT",
        help="serve requests, /ready and /metrics here",
    )
    prefetch_dir: Text | None = option(
        None,
        group="In a cluster",
        commands=("download", "prefetch"),
        affects="nothing",
        metavar="DIR",
        help="where prefetch hands over to the download",
    )

    settings: Text | None = option(
        None,
        group="In a cluster",
        commands=("webhook",),
        affects="nothing",
        metavar="DIR",
        help="the mounted ConfigMap",
    )
    tls_cert: Text | None = option(
        None,
        group="In a cluster",
        commands=("webhook",),
        affects="nothing",
        metavar="FILE",
        help="the certificate (default: make and rotate one)",
    )
    tls_key: Text | None = option(
        None,
        group="In a cluster",
        commands=("webhook",),
        affects="nothing",
        metavar="FILE",
        help="the certificate's key",
    )
    kubeconfig: Text | None = option(
        None,
        group="In a cluster",
        commands=("status",),
        affects="nothing",
        metavar="FILE",
        help="the kubeconfig (default: as kubectl finds it)",
    )
    context: Text | None = option(
        None,
        group="In a cluster",
        commands=("status",),
        affects="nothing",
        metavar="NAME",
        help="the context in the kubeconfig",
    )
    namespace: Text | None = option(
        None,
        group="In a cluster",
        commands=("status",),
        affects="nothing",
        metavar="NAME",
        help="only this namespace (default: all); also -n",
    )

    log_format: Literal["text", "json"] = option(
        "text",
        group="Output",
        commands=_ALL,
        affects="nothing",
        metavar="FORMAT",
        help="text or json",
    )
    log_level: Literal["debug", "info", "warning", "error"] = option(
        "info",
        group="Output",
        commands=_ALL,
        affects="nothing",
        metavar="LEVEL",
        help="debug, info, warning or error",
    )
    termination_log: Text = option(
        "/dev/termination-log",
        group="Output",
        commands=_ALL,
        affects="nothing",
        metavar="FILE",
        help="also write the result here, if it exists",
    )

    def __post_init__(self) -> None:
        for name, declared in OPTIONS.items():
            if (value := getattr(self, name)) is not declared.default:
                object.__setattr__(self, name, parse_option(name, value, name))

    @classmethod
    def from_environment(cls, env: Mapping[str, str], **overrides: Any) -> "Settings":
        """Read each option's variable from `env`, unless `overrides` gives its value."""
        values = dict(overrides)
        for name, declared in OPTIONS.items():
            for variable in filter(None, (variable_for(name), declared.alias)):
                if name not in values and (text := env.get(variable, "").strip()):
                    # For boto3, S3_MAX_ATTEMPTS=0 means no second attempt.
                    no_retries = (variable, text) == ("S3_MAX_ATTEMPTS", "0")
                    values[name] = 1 if no_retries else parse_option(name, text, variable)
        # Filters and archives go by these options to keep a signed model whole, so the gate's count too.
        if not any(map(values.get, _SIGNER_OPTIONS)):
            values |= {name: env.get(GATE_VARIABLES[name], "").strip() or None for name in _SIGNER_OPTIONS}
        return cls(**values)


OPTIONS = options_of(Settings)
_SIGNER_OPTIONS = ("signature_key", "signature_ca")
# Stored fingerprints were made without these options, so they count only when they are set.
_FINGERPRINTED_IF_SET = ("model_file",)
# The gate: the variables with which a cluster sets these options so that a pod cannot loosen them.
GATE_VARIABLES = {
    name: f"STORAGE_POLICY_{name.upper()}"
    for name in ("allow_sources", "pickles", "pickle_imports", *_SIGNER_OPTIONS)
}


def variable_for(name: str) -> str:
    return f"STORAGE_{name.upper()}"


def values_affecting(effect: Effect, settings: Settings) -> tuple[object, ...]:
    """Return the values of the options with this effect, in the order of their fields."""
    values = {name: getattr(settings, name) for name, one in OPTIONS.items() if one.affects == effect}
    return tuple(value for name, value in values.items() if value or name not in _FINGERPRINTED_IF_SET)


def parse_option(name: str, value: object, given_as: str) -> Any:
    """Return an option's value in its own type, or raise a BadConfig that calls the option `given_as`.

    An empty value means the default. So does the number 0, where the default is None.
    """
    declared = OPTIONS[name]
    if value is None or value == "" or (declared.default is None and type(value) is int and value == 0):
        return declared.default
    return parse_setting(given_as, value, declared.validate)


def parse_setting(name: str, value: Any, parse: Callable[[Any], T]) -> T:
    """Return `parse(value)`, or raise BadConfig. `parse` raises ValueError to describe what it accepts."""
    try:
        return parse(value)
    except ValueError as error:
        raise BadConfig(f"{name} is {value!r:.200}", f"set it to {error}.") from None


def boolean(text: str) -> bool:
    """Parse a switch of KServe or rclone. These are read on paths that do not import pydantic."""
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "t", "y", "0", "false", "no", "off", "f", "n"):
        raise ValueError("true or false")
    return word in ("1", "true", "yes", "on", "t", "y")
