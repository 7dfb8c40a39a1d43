apiVersion: v2
name: dsas
description: An OpenAI-compatible server that answers questions over many documents
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
