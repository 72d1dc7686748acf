apiVersion: v2
name: recogem
description: The operator that serves generative recommendation models, and cuts whole fleets over at once
type: application
version: 0.2.0
appVersion: 0.2.0
# Native sidecars, and the sleep before a container stops.
kubeVersion: ">=1.30.0-0"
