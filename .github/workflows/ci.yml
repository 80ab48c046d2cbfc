name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: python:3.11-bookworm
      # The kubelet tests make namespaces and cgroups, and overlayfs cannot sit on the container's own overlay.
      options: --privileged --volume /tmp
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: ~/.cache/gpu-fabric
          key: lab-${{ hashFiles('uv.lock', 'gpu_fabric/lab/programs.py', 'gpu_fabric/lab/provider_source/*') }}
      - name: Download the upstream schemas
        run: python tools/get_upstream.py "$RUNNER_TEMP/upstream"
      - run: GPU_FABRIC_UPSTREAM="$RUNNER_TEMP/upstream" bash .ci/run
