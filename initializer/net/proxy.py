"""Which proxy, if any, the standard variables choose for an address."""

import ipaddress

from initializer.core.environment import Environment
from initializer.core.errors import BadConfig


def proxy_for(env: Environment, scheme: str, host: str, port: int) -> str | None:
    proxy = env.first(f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    exceptions = (env.first("no_proxy", "NO_PROXY") or "").lower().replace(",", " ").split()
    if not proxy or any(_covers(rule, host, port) for rule in exceptions):
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    if not proxy.lower().startswith("http://"):
        raise BadConfig(f"the proxy {proxy} is not supported", "use an http:// proxy; it may tunnel https.")
    return proxy


def _covers(rule: str, host: str, port: int) -> bool:
    name = rule.removesuffix(f":{port}").lstrip("*.").strip("[]")
    if rule == "*" or host == name or host.endswith(f".{name}"):
        return True
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule, strict=False)
    except ValueError:
        return False
