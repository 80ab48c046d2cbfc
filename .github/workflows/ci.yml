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
    # The emulated host is made of Debian 12's packages. The kubelet tests make namespaces and cgroups, and the image
    # store's overlay mounts cannot lie on the container's own.
    container:
      image: debian:12
      options: --privileged --cgroupns=host --init --volume /tmp
    timeout-minutes: 90
    steps:
      - run: apt-get update -qq && apt-get install -qq --no-install-recommends ca-certificates git make python3 zstd
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade test installs the last release
      - run: git config --global --add safe.directory '*'
      - uses: actions/cache@v4
        with:
          path: ~/.cache/gpu-fabric
          key: lab-${{ hashFiles('uv.lock', 'gpu_fabric/lab/programs.py', 'gpu_fabric/lab/provider_source/*') }}
      - name: Download the upstream schemas
        run: python3 tools/get_upstream.py "$RUNNER_TEMP/upstream"
      - run: GPU_FABRIC_UPSTREAM="$RUNNER_TEMP/upstream" bash .ci/run
