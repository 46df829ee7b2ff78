# The installation of ../chart, for those who use no Helm. Name your image in settings.yaml, or in an overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: storage-initializer
resources:
  - webhook.yaml
patches:
  - path: settings.yaml
  # The webhook mounts the ConfigMap, so it is applied even if settings.yaml marks it as local.
  - patch: |-
      apiVersion: v1
      kind: ConfigMap
      metadata:
        name: settings
        annotations: {config.kubernetes.io/local-config: null}
configurations:
  - fields.yaml
# Kustomize prints that `vars` is deprecated. Its successor, `replacements`, would copy these values before
# an overlay has patched them, and so would lose the overlay's image and gate.
vars:
  - name: SETTINGS_IMAGE
    objref: &settings {apiVersion: v1, kind: ConfigMap, name: settings}
    fieldref: {fieldPath: data.image}
  - name: SETTINGS_OPTIONS
    objref: *settings
    fieldref: {fieldPath: data.options}
  - name: SETTINGS_ALLOW_SOURCES
    objref: *settings
    fieldref: {fieldPath: data.allow-sources}
  - name: SETTINGS_PICKLES
    objref: *settings
    fieldref: {fieldPath: data.pickles}
  - name: SETTINGS_PICKLE_IMPORTS
    objref: *settings
    fieldref: {fieldPath: data.pickle-imports}
  - name: SETTINGS_SIGNATURE_KEY
    objref: *settings
    fieldref: {fieldPath: data.signature-key}
  - name: SETTINGS_SIGNATURE_CA
    objref: *settings
    fieldref: {fieldPath: data.signature-ca}
