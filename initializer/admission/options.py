"""What a pod asks for: the options in its annotations and its namespace's, and which of them are pins."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches

from initializer.admission.names import PREFIX
from initializer.admission.settings import AdmissionSettings
from initializer.core.errors import BadConfig
from initializer.core.settings import (
    GATE_VARIABLES,
    OPTIONS,
    boolean,
    parse_option,
    parse_setting,
    variable_for,
)
from initializer.discovery.container import PREDICTOR
from initializer.discovery.pod import ROLES, Metadata, Pod, Variable

# The options that make a model fail a check that it would otherwise pass. The chart has the same list.
PINS = (
    "lock",
    "expect_digest",
    "signature",
    "signature_key",
    "signature_ca",
    "allow_sources",
    "pickles",
    "require_checksum",
)
# The option that each variable with a pin stands for.
_PIN_VARIABLES = {
    **{variable_for(name): name for name in PINS},
    **{variable: name for name, variable in GATE_VARIABLES.items() if name in PINS},
    "VERIFICATION_DIGEST": "expect_digest",
}
# Annotations that the webhook acts on, or writes, and that are not options of the initializer.
_REQUESTS = ("enabled", "uri", "secret", "volume", "container", "watch", "prefetch", "status", "admitted")
_WHOLE_POD_REQUESTS = ("enabled", "uri", "container")
_NAMESPACE_REQUESTS = ("secret", "prefetch")
# KServe copies a service's annotations to its transformer and explainer, so these stop at the predictor.
_PREDICTOR_ONLY = (
    *("server", "server_image", "runtime", "model_name", "model_class", "model_file", "mlserver_runtime"),
    *("version_policy", "uri", "volume", "container", "watch"),
)
_ANNOTATION = re.compile(rf"(?:(.+)\.)?{PREFIX}/(.+)")
_MIN_SIMILARITY = 0.82


def annotation_for(name: str) -> str:
    return f"{PREFIX}/{name.replace('_', '-')}"


def by_scope(annotations: Mapping[str, str]) -> defaultdict[str, dict[str, str]]:
    """Return our annotations by their scope and then their option's field. The scope "" is the whole pod."""
    found = defaultdict[str, dict[str, str]](dict)
    for key, value in annotations.items():
        if match := _ANNOTATION.fullmatch(key):
            found[match[1] or ""][match[2].lower().replace("-", "_")] = value
    return found


def pins_among(options: Mapping[str, str]) -> set[str]:
    """Return the pins that are on. An unusable value counts, as whoever set it wanted a check."""

    def is_on(name: str) -> bool:
        try:
            return bool(parse_option(name, options[name].strip(), name) != OPTIONS[name].default)
        except BadConfig:
            return True

    return set(filter(is_on, options.keys() & PINS))


def pins_in(env: Iterable[Variable]) -> set[str]:
    """Return the pins that a container's variables turn on. One whose value is not shown may be on."""
    pins: set[str] = set()
    for variable in env:
        if (name := _PIN_VARIABLES.get(variable.name)) and not copies_an_annotation(variable):
            pins |= {name} if variable.value_from else pins_among({name: variable.value})
    return pins


def copies_an_annotation(variable: Variable) -> bool:
    """Whether a variable reads one of our annotations. Where that is absent, it would hide a default."""
    reference = (variable.value_from or {}).get("fieldRef")
    path = reference.get("fieldPath") if isinstance(reference, dict) else None
    return str(path).startswith(f"metadata.annotations['{PREFIX}/")


class PodOptions:
    """The options for one pod. An init container's own variables rank between the two kinds here."""

    def __init__(self, pod: Pod, namespace: Metadata, settings: AdmissionSettings) -> None:
        self._pod, self._role = pod, pod.metadata.role
        self._scopes = by_scope(pod.metadata.annotations)
        self._namespace = by_scope(namespace.annotations)[""]
        defaults = {"only_needed": "true"} if settings.only_needed else {}
        defaults |= {"image_table": settings.image_table} if settings.image_table else {}
        defaults |= settings.options
        defaults |= {k: v for k, v in self._namespace.items() if k in OPTIONS or k in _NAMESPACE_REQUESTS}
        # Those of the cluster and the namespace.
        self.defaults = self._for_role(defaults)
        if self._role != PREDICTOR:
            self.defaults["server"] = ""  # Seldon gives an explainer the predictor's Secret.

    def annotated(self, server: str = "") -> dict[str, str]:
        """Return the pod's annotations for the container with this name. The narrowest scope wins."""
        return self._for_role(self._scopes[""]) | self.scoped(self._role) | self.scoped(server)

    def scoped(self, scope: str) -> dict[str, str]:
        """Return the annotations that name one role or container."""
        return self._scopes.get(scope, {}) if scope else {}

    def request(self, name: str, server: str = "") -> str:
        """Return the value of an annotation such as `uri`, or "" if there is none."""
        return (self.defaults | self.annotated(server)).get(name, "").strip()

    def is_on(self, name: str, server: str) -> bool:
        """Whether an annotation such as `watch` is true. Raise BadConfig if it is no switch."""
        value = self.request(name, server)
        return bool(value) and parse_setting(annotation_for(name), value, boolean)

    def _for_role(self, options: dict[str, str]) -> dict[str, str]:
        return {k: v for k, v in options.items() if self._role == PREDICTOR or k not in _PREDICTOR_ONLY}

    def mistakes(self) -> Iterator[str]:
        """Yield a warning for each annotation that has no effect. Raise BadConfig for a misspelled pin."""
        yield from _mistakes(self._namespace, "the namespace's annotation ", _NAMESPACE_REQUESTS)
        scopes = {"", *ROLES, *(container.name for container in self._pod.spec.containers)}
        for scope, options in self._scopes.items():
            yield from _mistakes(options, f"the annotation {scope}{'.' * bool(scope)}", _REQUESTS)
            for name in options.keys() & _WHOLE_POD_REQUESTS if scope not in ("", *ROLES) else ():
                yield f"the annotation {scope}.{annotation_for(name)} is ignored, as it takes no scope"
            if scope not in scopes and pins_among(options):
                yield f"the pins for {scope} do not apply here, as this pod has no such role or container"


def _mistakes(options: Mapping[str, str], subject: str, requests: Iterable[str]) -> Iterator[str]:
    for name, value in options.items():
        if name in OPTIONS:
            try:
                if value.strip():
                    OPTIONS[name].validate(value.strip())
            except ValueError as error:
                yield f"{subject}{annotation_for(name)} will stop the pod; set it to {error}"
        elif name not in requests:
            # `policy-pickles` is no misspelling, but an attempt to set the gate.
            near = [] if name.startswith("policy_") else get_close_matches(name, PINS, 1, _MIN_SIMILARITY)
            if near and near[0] not in options:
                raise BadConfig(
                    f"{subject}{annotation_for(name)} is not one of ours, so its check would not be made",
                    f"name it {annotation_for(near[0])}.",
                )
            yield f"{subject}{annotation_for(name)} is not an option, and is ignored"
