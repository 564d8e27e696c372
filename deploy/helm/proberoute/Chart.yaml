apiVersion: v2
name: proberoute
description: An LLM router that sends each prompt to the cheapest backend that can answer it.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
