"""What a run learnt about its model server from the pod. It is stored in the manifest."""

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
    """Never holds the server's arguments or variables, which may contain keys."""

    # "variables" are those that the admission policy sets. "pod" is the Kubernetes API.
    read_from: Literal["variables", "pod"]
    image: str
    role: str
    settings: tuple[DiscoveredSetting, ...] = ()
    # Why no server was chosen, when the model got a plain verified copy.
    plain_because: str | None = None
    # Why the path that the server opens is not certain, when the model was checked and left as it lies.
    uncertain_because: str | None = None
    # The server's arguments may turn off images and sound, so that it needs no processor.
    text_only: bool = False
