# Without the webhook, KFServing passes no variable of yours to the init container, so options go in an image:
#   docker build --build-arg STORAGE_SERVER=auto -t YOUR_IMAGE:TAG k8s/kfserving
ARG IMAGE=registry.example/storage-initializer:0.3.0
FROM ${IMAGE}
ARG STORAGE_SERVER=""
ARG STORAGE_COMPAT=""
ENV STORAGE_SERVER=${STORAGE_SERVER} STORAGE_COMPAT=${STORAGE_COMPAT}
