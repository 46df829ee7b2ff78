"""The annotation `watch`, which adds a sidecar that keeps a model current and has the server reload it.

The download stays an ordinary init container. So the server starts only once it has a model, a first failure
shows where its controller looks for it, and the sidecar needs no probe and no port.
"""

from dataclasses import replace
from itertools import permutations

from initializer.admission.draft import Draft, is_inside, set_variables, value_of
from initializer.admission.initializers import Download, conclusions_for, entry_for
from initializer.admission.options import annotation_for, pins_in
from initializer.admission.resources import default_resources
from initializer.core.settings import variable_for
from initializer.discovery.container import CONCLUSIONS_VARIABLE, ServerContainer
from initializer.discovery.pod import WATCH_CONTAINER, Container
from initializer.servers import registry
from initializer.servers.registry import LaunchSpec


def add_sidecars(draft: Draft, servers: list[Container], downloads: list[Download]) -> None:
    """Add a sidecar for each source of each download whose server asks for it."""
    asking = [server for server in servers if draft.options.is_on("watch", server.name)]
    watched = [download for download in downloads if download.server in asking]
    if asking and not watched:
        draft.warnings.append(f"{annotation_for('watch')} is ignored, as we do not download this pod's model")
    count = 0
    for download in watched:
        if "watch" in download.container.args:
            continue
        if reason := _obstacle(download):
            draft.warnings.append(f"{annotation_for('watch')} is ignored, as {reason}")
            continue
        for pair in download.pairs:
            count += 1
            name = WATCH_CONTAINER + f"-{count}" * (count > 1)
            draft.put(_sidecar(draft, name, download, pair))


def _obstacle(download: Download) -> str | None:
    """Say why the sources of a download cannot be watched one by one, or return None."""
    if any(is_inside(inner, outer) for (_, inner), (_, outer) in permutations(download.pairs, 2)):
        return "one of the pod's destinations is inside another"
    if len(download.pairs) > 1 and pins_in(download.container.env) & {"lock", "expect_digest"}:
        return "the pod's lock file or digest is for several sources"
    if len(download.pairs) > 1 and any(word.startswith("-") for word in download.container.args):
        return "the pod's init container has both flags and several sources"
    return None


def _sidecar(draft: Draft, name: str, download: Download, pair: tuple[str, str]) -> Container:
    """Return a copy of the download, with its credentials and options, that runs `watch` on one pair."""
    own, server = download.container, download.server
    sidecar = own.model_copy(deep=True, update={"name": name, "restart_policy": "Always"})
    sidecar.args = ["watch", *(own.args if len(download.pairs) == 1 else pair)]
    sidecar.resources = default_resources(server)
    if len(download.pairs) > 1:
        set_variables(
            sidecar, {CONCLUSIONS_VARIABLE: conclusions_for(draft, download._replace(pairs=[pair]))}
        )
    image = value_of(own, variable_for("server_image")) or server.image
    described = replace(draft.pod.describe_server(own, server), image=image)
    options = _reload_options(draft, sidecar, described)
    set_variables(sidecar, {variable_for(k): v for k, v in options.items() if v}, overwrite=False)
    return sidecar


def _reload_options(draft: Draft, sidecar: Container, server: ServerContainer) -> dict[str, str]:
    """Return the options with which `watch` calls the server's reload API, and warn of what that lacks."""
    named, has_url = (value_of(sidecar, variable_for(name)).strip().lower() for name in ("server", "notify"))
    spec = registry.find(named) or registry.find(entry_for(server.image, sidecar).server)
    fix = f"To have a URL called, set {annotation_for('notify')}."
    if not spec or not spec.load().reload_requests:
        if not has_url:
            draft.warnings.append(
                f"the server has no known reload call, so only its files are updated. {fix}"
            )
        return {}
    launch = spec.launch
    options = {"notify_server": spec.name, "notify_model": server.values.get(launch.name_variable, "")}
    if "$" in options["notify_model"]:
        del options["notify_model"]
    if has_url:
        return options
    missing = [
        f"{name}={value}" for name, value in launch.reload_variables.items() if not server.may_set(name)
    ]
    if launch.reload_flag and not server.has_flag(launch.reload_flag):
        if server.has_flag(launch.reload_flag.partition("=")[0]):
            return options  # Another mode was chosen, such as Triton's polling, which refuses the call.
        missing.append(launch.reload_flag)
    if missing:
        draft.warnings.append(f"{spec.name} reloads a model only if it runs with {' and '.join(missing)}")
    if _has_key(launch, server):
        draft.warnings.append(
            f"{spec.name} needs its API key to reload, so only its files are updated. "
            "Put STORAGE_NOTIFY=http://:KEY@127.0.0.1:PORT in the download's Secret."
        )
    elif port := _port(launch, server):
        options["notify"] = f"http://127.0.0.1:{port}"
    else:
        draft.warnings.append(f"the server's port is not known, so only its files are updated. {fix}")
    return options


def _has_key(launch: LaunchSpec, server: ServerContainer) -> bool:
    in_variable = launch.key_variable in server.values or launch.key_variable in server.withheld
    return in_variable or bool(launch.key_flag and server.has_flag(launch.key_flag))


def _port(launch: LaunchSpec, server: ServerContainer) -> str | None:
    """Return the server's HTTP port, or None if it comes from a value that the pod does not show."""
    given = server.flag_value(launch.port_flag) if launch.port_flag else None
    if not given and launch.port_variable in server.withheld:
        return None
    port = given or server.values.get(launch.port_variable) or str(launch.port)
    return port if port.isdecimal() else None
