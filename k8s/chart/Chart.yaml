apiVersion: v2
name: storage-initializer
description: Puts one verified, loadable version of a model on disk, in every model pod of a cluster
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
