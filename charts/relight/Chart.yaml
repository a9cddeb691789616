apiVersion: v2
name: relight
description: A Kubernetes operator for self-healing PyTorch training jobs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [pytorch, training, fault-tolerance, gpu]
annotations:
  licenses: Apache-2.0
