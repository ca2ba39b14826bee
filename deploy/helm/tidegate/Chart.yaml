apiVersion: v2
name: tidegate
description: Exact, shared rate limits, as one service for all of a cluster's proxies
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
