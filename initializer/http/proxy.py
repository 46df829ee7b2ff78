"""Which proxy, if any, the standard variables choose for an address."""

import ipaddress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig
from initializer.core.log import register_secret
from initializer.http.origin import Origin

_ALL_PROXY_VARIABLES = ("all_proxy", "ALL_PROXY")
_DEFAULT_PORTS = {"http": 80, "https": 443} | dict.fromkeys(("socks4", "socks4a", "socks5", "socks5h"), 1080)


@dataclass(frozen=True)
class Proxy:
    """A proxy, with the variable that names it, for error messages."""

    variable: str
    origin: Origin
    user: str = field(repr=False)
    password: str = field(repr=False)

    def __str__(self) -> str:
        return f"the proxy {self.origin} (from {self.variable})"


def proxy_for(env: Environment, origin: Origin) -> Proxy | None:
    """The proxy for this origin, or None if there is none or NO_PROXY covers the origin."""
    names = (f"{origin.scheme}_proxy", f"{origin.scheme.upper()}_PROXY", *_ALL_PROXY_VARIABLES)
    variable = next((name for name in names if name in env), None)
    exceptions = (env.first("no_proxy", "NO_PROXY") or "").lower().replace(",", " ").split()
    if not variable or any(_covers(rule, origin) for rule in exceptions):
        return None
    return _parse(variable, env[variable])


def as_botocore_reads(env: Environment) -> Environment:
    """Drop a SOCKS ALL_PROXY. botocore ignores that variable, so a pod may reach S3 only without it."""
    ignored = [name for name in _ALL_PROXY_VARIABLES if env.get(name, "").lower().startswith("socks")]
    return Environment({name: value for name, value in env.items() if name not in ignored})


def _parse(variable: str, text: str) -> Proxy:
    scheme, _, rest = (text if "://" in text else f"http://{text}").partition("://")
    # The credential is cut off first, as people leave `/`, `?` and `#` in passwords unescaped.
    credential, _, address = rest.rpartition("@")
    user, _, password = credential.partition(":")
    register_secret(unquote(password))
    if "%00" in credential:
        raise BadConfig(
            f"the user or password in {variable} holds %00, which stands for a NUL", "write each % as %25."
        )
    try:
        parts, scheme = urlsplit(f"//{address}"), scheme.lower()
        if scheme in _DEFAULT_PORTS and parts.hostname:
            origin = Origin(scheme, parts.hostname, parts.port or _DEFAULT_PORTS[scheme])
            return Proxy(variable, origin, unquote(user), unquote(password))
    except ValueError:
        pass
    raise BadConfig(
        f"{variable} is not the address of a proxy",
        "write it as http://host:port, or with https, socks5 or socks5h. A user:password@ precedes the host.",
    )


def _covers(rule: str, origin: Origin) -> bool:
    """Whether one entry of NO_PROXY matches: `*`, a host, a domain or a CIDR range."""
    name = rule.removesuffix(f":{origin.port}").lstrip("*.").strip("[]")
    if rule == "*" or origin.host == name or origin.host.endswith(f".{name}"):
        return True
    try:
        return ipaddress.ip_address(origin.host) in ipaddress.ip_network(rule, strict=False)
    except ValueError:
        return False
