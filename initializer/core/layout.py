"""The manifest's records of a model's layout and of its server. They are part of that stored format."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class DiscoveredSetting:
    """A setting that discovery filled in."""

    # A field of Settings, such as "model_name".
    name: str
    value: str
    # Where the value was read, such as "the argument --model_name".
    evidence: str


@dataclass(frozen=True, kw_only=True)
class Discovered:
    """What the pod showed of its server. It holds no argument or variable, as those may be secret."""

    # "variables" are those that the admission policy sets. "pod" is the Kubernetes API.
    read_from: Literal["variables", "pod"]
    image: str
    role: str
    settings: tuple[DiscoveredSetting, ...] = ()
    # Why no server was chosen, when the model got a plain verified copy.
    plain_because: str | None = None
    # Why the path that the server opens is not certain, when the model was checked and not rearranged.
    uncertain_because: str | None = None
    # The server's arguments may turn off images and sound, so that it needs no processor.
    text_only: bool = False


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that a server's operator should know. An error stops the run."""

    severity: Literal["info", "warning", "error"]
    code: str
    message: str
    fix: str = ""
    path: str | None = None


@dataclass(frozen=True, kw_only=True)
class Change:
    """One step of arranging the files for a server."""

    action: Literal["move", "drop", "create", "edit", "mkdir"]
    path: str
    # For a move, the path that the source gave.
    moved_from: str | None = None
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Model:
    """One model in a repository of several, or of several versions."""

    name: str
    path: str
    # Triton's backend, or MLServer's runtime.
    backend: str | None = None
    versions_present: tuple[int, ...] = ()
    # None if the configuration that decides it could not be read.
    versions_served: tuple[int, ...] | None = ()
    # "all", "latest:N" or "1,3".
    version_policy: str | None = None


@dataclass(frozen=True, kw_only=True)
class Serialiser:
    """What wrote a pickle, as far as its bytes show. None means that they do not."""

    path: str
    compression: str | None = None
    pickle_protocol: int | None = None
    # The releases that write this form of array: ">=1.2", "<1.2", "<0.10", or scikit-learn's "bundled" copy.
    joblib: str | None = None
    scikit_learn: str | None = None
    # The generation, "1" or "2".
    numpy: str | None = None
    # The modules of well-known libraries that loading it imports, as far as it was read.
    modules: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the model is, and where its files are in DEST."""

    kind: Literal["file", "tree"]
    # The file or directory to load, relative to DEST; "." is DEST itself.
    path: str
    format: str = "unknown"
    # The server that the files were arranged for, and those that could load them.
    server: str | None = None
    servers: tuple[str, ...] = ()
    models: tuple[Model, ...] = ()
    serialisers: tuple[Serialiser, ...] = ()
    # What an MLflow model declares that it needs, such as "scikit-learn==1.5.2".
    requirements: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    changes: tuple[Change, ...] = ()
