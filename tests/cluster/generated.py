"""The files of k8s/ that are made from the chart. `python -m tests.cluster.generated` rewrites them."""

import yaml

from tests.cluster.manifests import IMAGE, K8S, NAMESPACE, Object, only, template

_HEADER = "# Made from ../chart by `python -m tests.cluster.generated`. Do not edit it.\n"
# The chart's values, as the `vars` that kustomize fills in from settings.yaml.
_VARS = {
    "image": "$(SETTINGS_IMAGE)",
    "options": "$(SETTINGS_OPTIONS)",
    "gate": {
        "allowSources": "$(SETTINGS_ALLOW_SOURCES)",
        "pickles": "$(SETTINGS_PICKLES)",
        "pickleImports": "$(SETTINGS_PICKLE_IMPORTS)",
        "signatureKey": "$(SETTINGS_SIGNATURE_KEY)",
        "signatureCA": "$(SETTINGS_SIGNATURE_CA)",
    },
}


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def _webhook() -> list[Object]:
    objects = template(_VARS, "--skip-schema-validation")
    settings = only(objects, "ConfigMap")
    stamp = settings["data"]["stamp"]
    settings["data"] = only(template({"image": IMAGE}), "ConfigMap")["data"] | {"stamp": stamp}
    # An overlay's patch then finds it with or without a namespace.
    del settings["metadata"]["namespace"]
    # Kustomize cannot hash, so the stamp is what replaces the replicas when it changes.
    annotations = only(objects, "Deployment")["spec"]["template"]["metadata"]["annotations"]
    annotations["checksum/settings"] = stamp
    return [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}, *objects]


def files() -> dict[str, str]:
    """The text of each file, by its path in k8s/."""
    registries = only(template({"image": IMAGE, "registries": True}), "ClusterStorageContainer")
    objects = {"auto/webhook.yaml": _webhook(), "registries/storage-container.yaml": [registries]}
    return {
        path: _HEADER + yaml.dump_all(items, Dumper=_Dumper, sort_keys=False, width=120)
        for path, items in objects.items()
    }


if __name__ == "__main__":
    for name, text in files().items():
        (K8S / name).write_text(text)
