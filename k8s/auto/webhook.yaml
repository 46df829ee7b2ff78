# Made from ../chart by `python -m tests.cluster.generated`. Do not edit it.
apiVersion: v1
kind: Namespace
metadata:
  name: storage-initializer
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: storage-initializer
  namespace: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: storage-initializer
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: storage-initializer
  namespace: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
  labels:
    app.kubernetes.io/name: storage-initializer
data:
  image: registry.example/storage-initializer:0.3.0
  image-pull-secrets: ''
  options: ''
  replaces: ''
  image-table: ''
  server-limits: 'false'
  cache-namespaces: ''
  allow-sources: ''
  pickles: allow
  pickle-imports: ''
  signature-key: ''
  signature-ca: ''
  stamp: $(SETTINGS_ALLOW_SOURCES) $(SETTINGS_PICKLES) $(SETTINGS_PICKLE_IMPORTS) $(SETTINGS_SIGNATURE_KEY) $(SETTINGS_SIGNATURE_CA)
    $(SETTINGS_OPTIONS)
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
rules:
- apiGroups:
  - ''
  resources:
  - namespaces
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingwebhookconfigurations
  resourceNames:
  - storage-initializer
  verbs:
  - get
  - watch
  - patch
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingadmissionpolicies
  - mutatingadmissionpolicybindings
  resourceNames:
  - storage-initializer
  verbs:
  - delete
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: storage-initializer
subjects:
- kind: ServiceAccount
  name: storage-initializer
  namespace: storage-initializer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: storage-initializer
  namespace: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
rules:
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - secrets
  resourceNames:
  - storage-initializer-tls
  verbs:
  - get
  - watch
  - update
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: storage-initializer
  namespace: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: storage-initializer
subjects:
- kind: ServiceAccount
  name: storage-initializer
  namespace: storage-initializer
---
apiVersion: v1
kind: Service
metadata:
  name: storage-initializer
  namespace: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
spec:
  selector:
    app.kubernetes.io/name: storage-initializer
  ports:
  - name: https
    port: 443
    targetPort: https
  - name: metrics
    port: 8080
    targetPort: metrics
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: storage-initializer
  namespace: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: storage-initializer
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: storage-initializer
      annotations:
        checksum/settings: $(SETTINGS_ALLOW_SOURCES) $(SETTINGS_PICKLES) $(SETTINGS_PICKLE_IMPORTS) $(SETTINGS_SIGNATURE_KEY)
          $(SETTINGS_SIGNATURE_CA) $(SETTINGS_OPTIONS)
        prometheus.io/port: '10271'
        prometheus.io/scrape: 'true'
    spec:
      serviceAccountName: storage-initializer
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: storage-initializer
      securityContext:
        runAsNonRoot: true
      containers:
      - name: webhook
        image: $(SETTINGS_IMAGE)
        args:
        - webhook
        - --settings
        - /etc/storage-initializer
        - --listen
        - :10250
        env:
        - name: STORAGE_WEBHOOK_NAME
          value: storage-initializer
        - name: STORAGE_WEBHOOK_METRICS
          value: :10271
        - name: POD_NAMESPACE
          valueFrom:
            fieldRef:
              apiVersion: v1
              fieldPath: metadata.namespace
        - name: POD_NAME
          valueFrom:
            fieldRef:
              apiVersion: v1
              fieldPath: metadata.name
        - name: POD_UID
          valueFrom:
            fieldRef:
              apiVersion: v1
              fieldPath: metadata.uid
        ports:
        - name: https
          containerPort: 10250
        - name: metrics
          containerPort: 10271
        startupProbe:
          httpGet:
            path: /live
            port: metrics
          periodSeconds: 2
          failureThreshold: 150
        readinessProbe:
          httpGet:
            path: /ready
            port: metrics
          periodSeconds: 2
          timeoutSeconds: 5
        livenessProbe:
          httpGet:
            path: /live
            port: metrics
          timeoutSeconds: 5
        resources:
          limits:
            memory: 256Mi
          requests:
            cpu: 50m
            memory: 100Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - name: settings
          mountPath: /etc/storage-initializer
          readOnly: true
      volumes:
      - name: settings
        configMap:
          name: settings
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
  annotations:
    admissions.enforcer/disabled: 'true'
webhooks:
- name: required.storage-initializer.svc
  failurePolicy: Fail
  reinvocationPolicy: Never
  admissionReviewVersions:
  - v1
  sideEffects: None
  timeoutSeconds: 10
  clientConfig:
    service:
      name: storage-initializer
      namespace: storage-initializer
      path: /mutate
      port: 443
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - CREATE
    resources:
    - pods
    scope: Namespaced
  namespaceSelector:
    matchExpressions:
    - key: storage-initializer/enabled
      operator: NotIn
      values:
      - 'false'
  matchConditions:
  - name: serves-a-model
    expression: |-
      ["serving.kserve.io/inferenceservice", "serving.kubeflow.org/inferenceservice", "seldon-deployment-id"]
        .exists(label, label in object.metadata.?labels.orValue({}))
      || object.metadata.?labels[?"app.kubernetes.io/part-of"].orValue("") == "llminferenceservice"
      || object.metadata.?annotations.orValue({}).exists(key, key.contains("storage-initializer/")
        && key.matches("(?i)(^|[.])storage-initializer/(uri|watch|lock|expect.digest|signature|signature.key|signature.ca|allow.sources|pickles|require.checksum)$")
        && !(object.metadata.annotations[key].trim().lowerAscii() in ["", "allow", "false", "f", "no", "n", "off", "0"]))
  - name: needs-the-webhook
    expression: |-
      "storage-initializer/admitted" in object.metadata.?annotations.orValue({})
      || object.metadata.?annotations.orValue({}).exists(key, key.contains("storage-initializer/")
        && key.matches("(?i)(^|[.])storage-initializer/(uri|lock|expect.digest|signature|signature.key|signature.ca|allow.sources|pickles|require.checksum)$")
        && !(object.metadata.annotations[key].trim().lowerAscii() in ["", "allow", "false", "f", "no", "n", "off", "0"]))
      || !(r'''$(SETTINGS_ALLOW_SOURCES) $(SETTINGS_PICKLES) $(SETTINGS_PICKLE_IMPORTS) $(SETTINGS_SIGNATURE_KEY) $(SETTINGS_SIGNATURE_CA) '''
        .replace("[]", "").trim() in ["", "allow"])
      || r'''$(SETTINGS_OPTIONS) '''
        .matches(r'(?im)^[^#\w]*(lock|expect.digest|signature|signature.key|signature.ca|allow.sources|pickles|require.checksum)\s*[=:]')
- name: optional.storage-initializer.svc
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  admissionReviewVersions:
  - v1
  sideEffects: None
  timeoutSeconds: 10
  clientConfig:
    service:
      name: storage-initializer
      namespace: storage-initializer
      path: /mutate
      port: 443
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - CREATE
    resources:
    - pods
    scope: Namespaced
  namespaceSelector:
    matchExpressions:
    - key: storage-initializer/enabled
      operator: NotIn
      values:
      - 'false'
  matchConditions:
  - name: serves-a-model
    expression: |-
      ["serving.kserve.io/inferenceservice", "serving.kubeflow.org/inferenceservice", "seldon-deployment-id"]
        .exists(label, label in object.metadata.?labels.orValue({}))
      || object.metadata.?labels[?"app.kubernetes.io/part-of"].orValue("") == "llminferenceservice"
      || object.metadata.?annotations.orValue({}).exists(key, key.contains("storage-initializer/")
        && key.matches("(?i)(^|[.])storage-initializer/(uri|watch|lock|expect.digest|signature|signature.key|signature.ca|allow.sources|pickles|require.checksum)$")
        && !(object.metadata.annotations[key].trim().lowerAscii() in ["", "allow", "false", "f", "no", "n", "off", "0"]))
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
spec:
  priorityLevelConfiguration:
    name: exempt
  matchingPrecedence: 1000
  rules:
  - subjects:
    - kind: ServiceAccount
      serviceAccount:
        name: storage-initializer
        namespace: storage-initializer
    resourceRules:
    - verbs:
      - get
      apiGroups:
      - ''
      resources:
      - namespaces
      namespaces:
      - '*'
      clusterScope: true
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      operations:
      - CREATE
      resources:
      - pods
      scope: Namespaced
  matchConditions:
  - name: serves-a-model
    expression: |-
      ["serving.kserve.io/inferenceservice", "serving.kubeflow.org/inferenceservice", "seldon-deployment-id"]
        .exists(label, label in object.metadata.?labels.orValue({}))
      || object.metadata.?labels[?"app.kubernetes.io/part-of"].orValue("") == "llminferenceservice"
      || object.metadata.?annotations.orValue({}).exists(key, key.contains("storage-initializer/")
        && key.matches("(?i)(^|[.])storage-initializer/(uri|watch|lock|expect.digest|signature|signature.key|signature.ca|allow.sources|pickles|require.checksum)$")
        && !(object.metadata.annotations[key].trim().lowerAscii() in ["", "allow", "false", "f", "no", "n", "off", "0"]))
  variables:
  - name: optedOut
    expression: namespaceObject.metadata.?labels[?"storage-initializer/enabled"].orValue("") == "false"
  - name: asks
    expression: |-
      object.metadata.?annotations.orValue({}).exists(key, key.contains("storage-initializer/")
        && key.matches("(?i)(^|[.])storage-initializer/(uri|lock|expect.digest|signature|signature.key|signature.ca|allow.sources|pickles|require.checksum)$")
        && !(object.metadata.annotations[key].trim().lowerAscii() in ["", "allow", "false", "f", "no", "n", "off", "0"]))
  - name: namespaceHasPin
    expression: |-
      namespaceObject.metadata.?annotations.orValue({}).exists(key, key.contains("storage-initializer/")
        && key.matches("(?i)(^|[.])storage-initializer/(lock|expect.digest|signature|signature.key|signature.ca|allow.sources|pickles|require.checksum)$")
        && !(namespaceObject.metadata.annotations[key].trim().lowerAscii() in ["", "allow", "false", "f", "no", "n", "off", "0"]))
  - name: variableHasPin
    expression: |-
      object.spec.?initContainers.orValue([]).exists(container, container.?env.orValue([]).exists(variable,
        variable.name.matches("(?i)^(VERIFICATION_DIGEST|STORAGE_(POLICY_)?(lock|expect.digest|signature|signature.key|signature.ca|allow.sources|pickles|require.checksum))$")
        && (has(variable.valueFrom)
          ? !variable.valueFrom.?fieldRef.?fieldPath.orValue("").startsWith("metadata.annotations['storage-initializer/")
          : !(variable.?value.orValue("").trim().lowerAscii() in ["", "allow", "false", "f", "no", "n", "off", "0"]))))
  - name: gated
    expression: |-
      !(r'''$(SETTINGS_ALLOW_SOURCES) $(SETTINGS_PICKLES) $(SETTINGS_PICKLE_IMPORTS) $(SETTINGS_SIGNATURE_KEY) $(SETTINGS_SIGNATURE_CA) '''
        .replace("[]", "").trim() in ["", "allow"])
      || r'''$(SETTINGS_OPTIONS) '''
        .matches(r'(?im)^[^#\w]*(lock|expect.digest|signature|signature.key|signature.ca|allow.sources|pickles|require.checksum)\s*[=:]')
  - name: stamped
    expression: '"storage-initializer/admitted" in object.metadata.?annotations.orValue({})'
  - name: stamp
    expression: r'''$(SETTINGS_ALLOW_SOURCES) $(SETTINGS_PICKLES) $(SETTINGS_PICKLE_IMPORTS) $(SETTINGS_SIGNATURE_KEY) $(SETTINGS_SIGNATURE_CA)
      $(SETTINGS_OPTIONS) '''
  validations:
  - expression: '!(variables.optedOut && variables.asks)'
    reason: Forbidden
    message: 'the namespace has the label storage-initializer/enabled=false, so this pod''s pin or storage-initializer/uri
      would be ignored. Fix: remove the label or the annotation.'
  - expression: |-
      variables.optedOut || variables.stamped
      || !(variables.asks || variables.gated || variables.namespaceHasPin || variables.variableHasPin)
    reason: Forbidden
    message: 'this pod has a pin or a gate, and storage-initializer''s webhook has not applied it. Fix: see whether the webhook
      is ready, with kubectl get pods -A -l app.kubernetes.io/name=storage-initializer.'
  - expression: |-
      variables.optedOut || !variables.stamped || !variables.gated
      || object.metadata.annotations["storage-initializer/admitted"].findAll(r'\S+') == variables.stamp.findAll(r'\S+')
    reason: Forbidden
    message: 'the gate or the options have changed, and storage-initializer''s webhook has not loaded them yet. Fix: wait
      a minute, or look for a mistake in the settings in the webhook''s log.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: storage-initializer
  labels:
    app.kubernetes.io/name: storage-initializer
spec:
  policyName: storage-initializer
  validationActions:
  - Deny
