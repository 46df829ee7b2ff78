"""A pod, and what its labels and names say of its model server. The webhook and `--server auto` share this.

The models name only the fields that we use, and keep the others as they are.
"""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from initializer.discovery.container import ANY_NAME, PREDICTOR, ServerContainer

# What KServe and KFServing call their init container.
INITIALIZER_CONTAINER = "storage-initializer"
# The names of the containers that the webhook adds around a download start with these.
PREFETCH_CONTAINER = "storage-initializer-prefetch"
PULL_CONTAINER = "storage-initializer-pull"
WATCH_CONTAINER = "storage-initializer-watch"
VERIFY_CONTAINER = "storage-initializer-verify"
# In KServe, KFServing and an LLMInferenceService. The last one's tokenizer runs beside a `main` of no model.
SERVER_CONTAINERS = ("kserve-container", "worker-container", "kfserving-container", "tokenizer", "main")
ROLES = (PREDICTOR, "transformer", "explainer", "tokenizer")

_SERVICE_LABELS = ("serving.kserve.io/inferenceservice", "serving.kubeflow.org/inferenceservice")
_SELDON_SUFFIX = "-model-initializer"
_MAX_NAME_CHARACTERS = 63


class _Object(BaseModel):
    model_config: ClassVar[ConfigDict] = ConfigDict(
        extra="allow", alias_generator=to_camel, populate_by_name=True
    )

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: object) -> object:
        """Kubernetes takes a null for an absent field."""
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    def to_json_object(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_defaults=True)


class Variable(_Object):
    name: str
    value: str = Field(default="", repr=False)
    value_from: dict[str, Any] | None = None


class Mount(_Object):
    # The volume's.
    name: str
    mount_path: str
    sub_path: str = ""
    sub_path_expr: str = ""
    read_only: bool = False

    @property
    def place(self) -> tuple[str, ...]:
        """Equal for two mounts that show the same files at the same path."""
        return self.name, self.mount_path, self.sub_path, self.sub_path_expr


class Volume(_Object):
    name: str
    persistent_volume_claim: dict[str, Any] | None = None
    image: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        """The field that holds the volume's source, such as "emptyDir"."""
        return next((key for key in self.to_json_object() if key != "name"), "emptyDir")


class Resources(_Object):
    requests: dict[str, str | int | float] = {}
    limits: dict[str, str | int | float] = {}


class Container(_Object):
    name: str
    image: str = ""
    command: list[str] = Field(default=[], repr=False)
    args: list[str] = Field(default=[], repr=False)
    env: list[Variable] = []
    env_from: list[dict[str, Any]] = []
    volume_mounts: list[Mount] = []
    resources: Resources = Resources()
    security_context: dict[str, Any] = {}
    # "Always" makes an init container a sidecar.
    restart_policy: str = ""
    termination_message_policy: str = ""

    @property
    def is_auxiliary(self) -> bool:
        """Whether this is named as a container that the webhook adds to prefetch, watch or check a model."""
        return self.name.startswith((PREFETCH_CONTAINER, PULL_CONTAINER, WATCH_CONTAINER, VERIFY_CONTAINER))

    def written_mounts_shared_with(self, other: "Container") -> list[Mount]:
        volumes = {mount.name for mount in other.volume_mounts}
        return [mount for mount in self.volume_mounts if not mount.read_only and mount.name in volumes]


class PodSpec(_Object):
    containers: list[Container] = Field(min_length=1)
    init_containers: list[Container] = []
    volumes: list[Volume] = []
    security_context: dict[str, Any] = {}
    image_pull_secrets: list[dict[str, Any]] = []


class Metadata(_Object):
    name: str = ""
    namespace: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}

    @property
    def is_seldon(self) -> bool:
        return "seldon-deployment-id" in self.labels

    @property
    def is_llm_service(self) -> bool:
        return self.labels.get("app.kubernetes.io/part-of") == "llminferenceservice"

    @property
    def inference_service(self) -> str | None:
        return next((self.labels[label] for label in _SERVICE_LABELS if label in self.labels), None)

    @property
    def has_controller(self) -> bool:
        """Whether KServe, KFServing or Seldon has made the pod."""
        return self.is_seldon or self.is_llm_service or self.inference_service is not None

    @property
    def role(self) -> str:
        """The pod's role in its service. A pod of no controller is a predictor."""
        labels = self.labels
        if self.is_llm_service:
            component = labels.get("app.kubernetes.io/component", "")
            return PREDICTOR if component.startswith("llminferenceservice-workload") else "tokenizer"
        if self.inference_service is not None:
            return labels.get("component", PREDICTOR)
        # Seldon also puts the explainer's label on a model's pod that has a sidecar.
        if "seldon.io/model" in labels:
            return PREDICTOR
        if "seldon.io/explainer" in labels:
            return "explainer"
        transforms = "seldon.io/transformer" in labels or "seldon.io/output-transformer" in labels
        return "transformer" if transforms else PREDICTOR


class Pod(_Object):
    metadata: Metadata = Metadata()
    spec: PodSpec

    def is_named_for(self, initializer: Container, server: Container) -> bool:
        """Whether a controller would give these names to an initializer and to its server."""
        seldon_name = (server.name + _SELDON_SUFFIX)[:_MAX_NAME_CHARACTERS].removesuffix("-")
        if initializer.name == seldon_name:
            return True
        return initializer.name == INITIALIZER_CONTAINER and server.name in SERVER_CONTAINERS

    def init_containers_after(self, initializer: Container) -> list[Container]:
        """Return the init containers that start later, but for those that the webhook adds."""
        names = [container.name for container in self.spec.init_containers]
        later = self.spec.init_containers[names.index(initializer.name) + 1 :]
        return [container for container in later if not container.is_auxiliary]

    def describe_server(self, initializer: Container, server: Container) -> ServerContainer:
        withheld = {variable.name for variable in server.env if variable.value_from}
        return ServerContainer(
            read_from="pod",
            image=server.image,
            role=self.metadata.role,
            service=server.name if self.metadata.is_seldon else self.metadata.inference_service or "",
            arguments="\n".join(server.command + server.args),
            variables=tuple((one.name, one.value) for one in server.env if one.name not in withheld),
            withheld=frozenset({*withheld, ANY_NAME} if server.env_from else withheld),
            volume=self._volume_use(initializer, server),
        )

    def _volume_use(self, initializer: Container, server: Container) -> str:
        """Return the value for ServerContainer.volume, from the volumes that the two containers share."""
        mounts = initializer.written_mounts_shared_with(server)
        if not {mount.place for mount in mounts} <= {mount.place for mount in server.volume_mounts}:
            return "remounted"
        later = {mount.name for one in self.init_containers_after(initializer) for mount in one.volume_mounts}
        return "reused" if any(mount.name in later for mount in mounts) else ""
