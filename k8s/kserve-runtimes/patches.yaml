# Patches for KServe's stock runtimes. KServe copies these annotations to each predictor's pod.
# They name no tag, because a model's runtimeVersion can change it, and a wrong one would refuse good models.
# An image alone does not show which path the server opens, so its models are checked and never arranged.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata: {name: kserve-sklearnserver}
spec:
  annotations: {storage-initializer/server-image: kserve/sklearnserver}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata: {name: kserve-xgbserver}
spec:
  annotations: {storage-initializer/server-image: kserve/xgbserver}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata: {name: kserve-lgbserver}
spec:
  annotations: {storage-initializer/server-image: kserve/lgbserver}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata: {name: kserve-mlserver}
spec:
  annotations: {storage-initializer/server-image: seldonio/mlserver}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata: {name: kserve-tritonserver}
spec:
  annotations: {storage-initializer/server-image: nvcr.io/nvidia/tritonserver}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata: {name: kserve-tensorflow-serving}
spec:
  annotations: {storage-initializer/server-image: tensorflow/serving}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata: {name: kserve-torchserve}
spec:
  annotations: {storage-initializer/server-image: pytorch/torchserve-kfs}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata: {name: kserve-huggingfaceserver}
spec:
  annotations: {storage-initializer/server-image: kserve/huggingfaceserver}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata: {name: kserve-huggingfaceserver-multinode}
spec:
  annotations: {storage-initializer/server-image: kserve/huggingfaceserver}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata: {name: kserve-vllmserver}
spec:
  annotations: {storage-initializer/server-image: vllm/vllm-openai}
