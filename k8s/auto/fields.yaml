# Where an overlay's `namespace` and `images`, and the `vars` of kustomization.yaml, also apply.
namespace:
  - {kind: FlowSchema, path: spec/rules/subjects/serviceAccount/namespace}
images:
  - {kind: ConfigMap, path: data/image}
varReference:
  - {kind: ConfigMap, path: data/stamp}
  - {kind: Deployment, path: spec/template/metadata/annotations}
  - {kind: Deployment, path: spec/template/spec/containers/image}
  - {kind: MutatingWebhookConfiguration, path: webhooks/matchConditions/expression}
  - {kind: ValidatingAdmissionPolicy, path: spec/variables/expression}
