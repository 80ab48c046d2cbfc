# make image IMAGE=registry.example.com/gpu-fabric:0.1.0.
#   PLATFORMS    linux/amd64, linux/arm64 or both. Grace and Graviton nodes need arm64
#   BASE         the base image, by default python:3.11-slim. The Containerfile says what it must have
#   ENGINE       podman, buildah or docker. Docker needs buildx, and for two platforms its containerd image store
#   INDEX_URL    a Python package mirror. uv itself comes from it only if the base has pip
#   BUILD_FLAGS, PUSH_FLAGS    further arguments for the engine, such as --tls-verify=false
# The recipe reads them from its environment, so that the shell takes them as text.
image: export ENGINE ?= $(firstword $(foreach engine,podman buildah docker,$(shell command -v $(engine))))
image: export PLATFORMS ?= linux/amd64,linux/arm64

# buildah 1.28 and podman 4.3 do not tell the first stage which platform they run on.
builder_platform = linux/$(patsubst x86_64,amd64,$(patsubst aarch64,arm64,$(shell uname -m)))

.PHONY: image
image: ## Build the image of the agent and the controller, and push it as IMAGE
	@set -e; \
	fail() { echo "$$1" >&2; exit 2; }; \
	case "$$IMAGE" in \
	  "" | -* | *[!A-Za-z0-9._:/-]*) fail "give a name to push to, such as IMAGE=registry.example.com/gpu-fabric:0.1.0" ;; \
	esac; \
	command -v "$$ENGINE" >/dev/null || fail "cannot find $${ENGINE:-podman, buildah or docker}; install it, or set ENGINE"; \
	set -- --file Containerfile --platform "$$PLATFORMS" $${BASE:+--build-arg "BASE=$$BASE"} \
	  $${INDEX_URL:+--build-arg "INDEX_URL=$$INDEX_URL"} $(BUILD_FLAGS); \
	case "$${ENGINE##*/}" in \
	  docker) "$$ENGINE" buildx build "$$@" $(PUSH_FLAGS) --tag "$$IMAGE" --push . ;; \
	  podman | buildah) \
	    list="localhost/gpu-fabric-build:$$$$"; \
	    trap '"$$ENGINE" manifest rm "$$list" >/dev/null 2>&1 || true' EXIT; \
	    "$$ENGINE" build "$$@" --build-arg "BUILDPLATFORM=$(builder_platform)" --manifest "$$list" .; \
	    "$$ENGINE" manifest push --all $(PUSH_FLAGS) "$$list" "docker://$$IMAGE" ;; \
	  *) fail "ENGINE is $$ENGINE; choose podman, buildah or docker" ;; \
	esac; \
	echo "Pushed $$IMAGE for $$PLATFORMS"
