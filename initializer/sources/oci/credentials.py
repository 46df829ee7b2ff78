"""Finds a registry's credentials in a Docker config, as a pull secret provides one."""

import base64
import fnmatch
import json
from dataclasses import dataclass, field

from pydantic import AliasChoices, ConfigDict, Field

from initializer.core.environment import Environment
from initializer.core.log import log, register_secret
from initializer.sources import rest
from initializer.sources.credentials import Credential
from initializer.sources.oci.image import ImageReference, canonical_host

_KSERVE_CONFIG = "/mnt/oci-fetch-auth/config.json"
_MAX_CONFIG_BYTES = 2**22


@dataclass(eq=False)
class DockerToken(Credential):
    """An entry of a Docker config that has a token, and perhaps a password too."""

    # An OAuth refresh token, to be exchanged at the token service.
    identity_token: str = field(default="", repr=False)
    # A bearer token for the registry itself.
    registry_token: str = field(default="", repr=False)


class _AuthEntry(rest.Document):
    username: str = ""
    password: str = ""
    auth: str = ""
    identitytoken: str = ""
    registrytoken: str = ""


class _DockerConfig(rest.Document):
    # The older .dockercfg has its hosts at the top.
    model_config = ConfigDict(extra="allow")

    auths: dict[str, object] | None = None
    helper: object = Field(None, validation_alias=AliasChoices("credsStore", "credHelpers"))


def find_credential(env: Environment, reference: ImageReference) -> Credential:
    """Return the credential for an image from the Docker config.

    An unusable config means an anonymous pull, as in KServe, since the image may be public.
    """
    directory = env.get("DOCKER_CONFIG") or f"{env.get('HOME', '')}/.docker"
    named = env.get("KSERVE_OCI_DOCKER_CONFIG")
    for path in [named] if named else [_KSERVE_CONFIG, f"{directory}/config.json"]:
        try:
            with open(path, "rb") as file:
                return _from_config(
                    _DockerConfig.model_validate(json.loads(file.read(_MAX_CONFIG_BYTES))), path, reference
                )
        except OSError as error:
            if not named and isinstance(error, FileNotFoundError | NotADirectoryError):
                continue
            problem = f"cannot be read ({error.strerror})"
        except (ValueError, RecursionError):
            problem = "is not a valid Docker config"
        log.warning("%s %s; pulling anonymously", path, problem)
        return Credential.anonymous(f"repair {path}, which {problem}.")
    return Credential.anonymous(
        "check the name; if it is private, give a pull secret in KSERVE_OCI_DOCKER_CONFIG."
    )


def _from_config(config: _DockerConfig, path: str, reference: ImageReference) -> Credential:
    entries = config.auths or config.model_extra or {}
    ranked = [(rank, key) for key in entries if (rank := _match_rank(key, reference)) and entries[key]]
    if not ranked:
        hint = " Credential helpers are not run." if config.helper else ""
        return Credential.anonymous(
            f"check the name; if it is private, add {reference.host} to {path}.{hint}"
        )
    entry = _AuthEntry.model_validate(entries[max(ranked)[1]])
    user, password = entry.username, entry.password
    if entry.auth:
        user, password = base64.b64decode(entry.auth + "==").decode().rstrip("\r\n").split(":", 1)
    for secret in (entry.auth, password, entry.identitytoken, entry.registrytoken):
        register_secret(secret)
    fix = (
        f"check the name, and that the credential for {reference.host} in {path} is current and may pull it."
    )
    basic = Credential.basic(user, password, path, fix) if password else None
    if not (entry.identitytoken or entry.registrytoken):
        return basic or Credential.anonymous(fix)
    fields = vars(basic or Credential("the token", path, fix))
    return DockerToken(**fields, identity_token=entry.identitytoken, registry_token=entry.registrytoken)


def _match_rank(key: str, reference: ImageReference) -> tuple[int, int] | None:
    """Rank how closely a config's key matches the image, or return None if it does not.

    A key may be a URL, hold `*` labels, or name a namespace.
    """
    host, _, namespace = key.lower().rpartition("://")[2].strip("/").partition("/")
    host = canonical_host(host)
    if namespace in ("v1", "v2"):
        namespace = ""
    if namespace and not f"{reference.repository}/".startswith(f"{namespace}/"):
        return None
    if host == reference.host:
        return len(namespace), 2
    if host == reference.host.rpartition(":")[0]:
        return len(namespace), 1
    if "*" in host and host.count(".") == reference.host.count(".") and fnmatch.fnmatch(reference.host, host):
        return len(namespace), 0
    return None
