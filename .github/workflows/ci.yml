name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    # Debian 12 with cgroup v1 and sudo, which the kubelet tests need.
    runs-on: [self-hosted, linux, x64]
    if: github.event.pull_request.head.repo.fork != true
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: ~/.cache/gpu-fabric
          key: lab-${{ hashFiles('uv.lock', 'gpu_fabric/lab/programs.py', 'gpu_fabric/lab/provider_source/*') }}
      - name: Download the upstream schemas
        run: python3 tools/get_upstream.py "$RUNNER_TEMP/upstream"
      - run: GPU_FABRIC_UPSTREAM="$RUNNER_TEMP/upstream" bash .ci/run
