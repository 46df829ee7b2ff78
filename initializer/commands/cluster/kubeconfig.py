"""Reads a kubeconfig as kubectl does.

lightkube's own reader takes one file, knows no proxy, and runs only the beta form of credential plugins.
It also falls back on other clusters, such as the one that this process runs in.
"""

import base64
import json
import os
import ssl
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import yaml
from lightkube.config.models import User

from initializer.commands.cluster.client import ClusterAccess
from initializer.commands.cluster.tls import load_key_pair
from initializer.core.environment import Environment
from initializer.core.errors import BadConfig, Denied
from initializer.core.log import abbreviate_list, register_secret
from initializer.http.origin import origin_of
from initializer.http.proxy import proxy_for

# Long enough to log in with a browser.
_PLUGIN_SECONDS = 300
_PLUGIN_CLUSTER_FIELDS = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")


@dataclass(frozen=True)
class _Entry:
    """A cluster, user or context, with the directory that its relative paths start from."""

    values: dict[str, Any]
    directory: Path

    def path(self, key: str) -> str | None:
        return str(self.directory / self.values[key]) if self.values.get(key) else None

    def content(self, key: str) -> bytes:
        """Return what the entry gives inline as `key`-data, or else in the file that `key` names."""
        if data := self.values.get(f"{key}-data"):
            return base64.b64decode(data)
        return Path(path).read_bytes() if (path := self.path(key)) else b""


def read_kubeconfig(
    paths: str, context: str | None, env: Environment, given_as: str = "KUBECONFIG"
) -> ClusterAccess:
    """Return the access that a context gives. `paths` is a list as in KUBECONFIG, whose first entry wins."""
    fix = f"set {given_as} to a kubeconfig that kubectl can use."
    files = [Path(path) for path in paths.split(os.pathsep) if path and os.path.exists(path)]
    if not files:
        raise BadConfig(f"there is no kubeconfig at {paths}", fix)
    try:
        return _access(*_select(files, context), env)
    except ssl.SSLError as error:
        raise BadConfig(f"a certificate or key in {paths} cannot be used: {error}", fix) from None
    except OSError as error:
        raise BadConfig(f"cannot read {error.filename}: {error.strerror}", fix) from None
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError):
        # A parser's own message would quote the file, which holds credentials.
        raise BadConfig(f"{paths} is not a valid kubeconfig", fix) from None


def _select(files: Sequence[Path], context: str | None) -> tuple[_Entry, _Entry, str]:
    """Merge the files, and return the cluster, the user and the namespace of a context."""
    entries: dict[str, dict[str, _Entry]] = {"context": {}, "cluster": {}, "user": {}}
    for file in files:
        document = yaml.safe_load(file.read_bytes()) or {}
        context = context or document.get("current-context")
        for kind, by_name in entries.items():
            for item in document.get(f"{kind}s") or ():
                by_name.setdefault(str(item["name"]), _Entry(item.get(kind) or {}, file.absolute().parent))

    def find(kind: str, name: object) -> _Entry:
        if name and str(name) in entries[kind]:
            return entries[kind][str(name)]
        cause = f"has no {kind} named {name}" if name else f"names no {kind} to use"
        names = abbreviate_list(entries[kind])
        fix = f"use one of its {kind}s: {names}." if names else f"log in to the cluster, to get a {kind}."
        raise BadConfig(f"the kubeconfig {cause}", fix)

    chosen = find("context", context).values
    user = find("user", chosen["user"]) if chosen.get("user") else _Entry({}, Path())
    return find("cluster", chosen.get("cluster")), user, str(chosen.get("namespace") or "default")


def _access(cluster: _Entry, user: _Entry, namespace: str, env: Environment) -> ClusterAccess:
    server, login = cluster.values["server"], user.values
    proxy = _proxy(cluster, env)
    tls = ssl.create_default_context(cadata=cluster.content("certificate-authority").decode() or None)
    if cluster.values.get("insecure-skip-tls-verify") is True:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    token = login.get("token") or (login.get("auth-provider") or {}).get("config", {}).get("id-token")
    certificate, key = user.content("client-certificate"), user.content("client-key")
    if login.get("exec") and not (token or certificate):
        token, certificate, key = _run_plugin(user, cluster, env)
    if certificate:
        load_key_pair(tls, certificate, key)
    token = token.strip() if token else None
    if token and not (token.isascii() and token.isprintable()):
        raise BadConfig(
            "the kubeconfig's token holds a line break or another stray character", "remove that character."
        )
    for secret in (token, login.get("password")):
        register_secret(secret, lasting=True)
    impersonated = [("Impersonate-User", str(login["as"]))] if login.get("as") else []
    impersonated += (("Impersonate-Group", str(group)) for group in login.get("as-groups") or ())
    return ClusterAccess(
        server=server,
        namespace=namespace,
        tls=tls,
        user=User(
            token=token,
            token_file=user.path("tokenFile"),
            username=login.get("username"),
            password=login.get("password"),
        ),
        server_name=cluster.values.get("tls-server-name"),
        proxy=proxy,
        headers=tuple(impersonated),
    )


def _proxy(cluster: _Entry, env: Environment) -> httpx2.Proxy | None:
    origin = origin_of(cluster.values["server"])
    if address := cluster.values.get("proxy-url"):
        proxy = proxy_for(Environment({"ALL_PROXY": address}), origin)
    else:
        # As for kubectl, the variables never apply to this machine.
        proxy = None if origin.host in ("localhost", "127.0.0.1", "::1") else proxy_for(env, origin)
    if not proxy:
        return None
    if proxy.origin.scheme not in ("http", "https"):
        raise BadConfig(
            f"the cluster is behind the SOCKS proxy {proxy.origin}, which is not supported",
            "run `kubectl proxy`, and use a context whose server is its address.",
        )
    return httpx2.Proxy(str(proxy.origin), auth=(proxy.user, proxy.password) if proxy.user else None)


def _run_plugin(user: _Entry, cluster: _Entry, env: Environment) -> tuple[str | None, bytes, bytes]:
    """Run a credential plugin, which may talk to the user. Return its token, certificate and key."""
    plugin = user.values["exec"]
    command = str(user.directory / plugin["command"]) if os.sep in plugin["command"] else plugin["command"]
    is_interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0)
    spec: dict[str, object] = {"interactive": is_interactive}
    if plugin.get("provideClusterInfo"):
        described = {key: cluster.values[key] for key in _PLUGIN_CLUSTER_FIELDS if key in cluster.values}
        authority = base64.b64encode(cluster.content("certificate-authority")).decode()
        spec["cluster"] = described | {"certificate-authority-data": authority}
    request = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}
    variables = {variable["name"]: variable["value"] for variable in plugin.get("env") or ()}
    try:
        output = subprocess.run(
            [command, *map(str, plugin.get("args") or ())],
            env={**env, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=_PLUGIN_SECONDS,
            check=True,
        ).stdout
        status = json.loads(output)["status"]
        certificate, key = (status.get(name) or "" for name in ("clientCertificateData", "clientKeyData"))
        return status.get("token"), certificate.encode(), key.encode()
    except OSError as error:
        raise BadConfig(
            f"cannot run the credential plugin {command}: {error.strerror}",
            " ".join(str(plugin.get("installHint") or "install it.").split()),
        ) from None
    except subprocess.CalledProcessError as error:
        outcome = f"exited with {error.returncode}"
    except subprocess.TimeoutExpired:
        outcome = f"did not end within {_PLUGIN_SECONDS} s"
    except (ValueError, LookupError, TypeError, AttributeError):
        outcome = "printed no ExecCredential"
    raise Denied(f"the credential plugin {command} {outcome}", "log in to the cluster again.")
