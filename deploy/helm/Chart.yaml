apiVersion: v2
name: hostengine
description: GPU monitoring, health and repair on each node
type: application
version: 0.1.0
appVersion: 0.1.0
