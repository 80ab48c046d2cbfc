# A distribution's Python is built with optimizations that pyenv's lacks, and runs the tests a tenth faster.
PYTHON ?= $(firstword $(wildcard /usr/bin/python3.11) python3)
UV := .tools/bin/uv
BIN := .venv/bin
INSTALLED := .venv/.installed
# One more than two cores hold, since tests wait for threads and servers.
WORKERS ?= 3

AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

export AWS_EC2_METADATA_DISABLED := true
# The tests start Python hundreds of times, and with this set each start would compile our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick whole-stack lint format generated site install

demo: $(INSTALLED) ## The whole life of a stack, against a real control plane and simulated GPU nodes
	$(BIN)/gpu-fabric demo

test: $(INSTALLED) ## Every test
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder --durations=15 $(ARGS)

quick: $(INSTALLED) ## The tests that need no control plane, emulator or kubelet
	$(BIN)/pytest --numprocesses $(WORKERS) -q -m "not slow" $(ARGS)

# Root is for the packages and for building the image. With CI set, a missing tool fails instead of skipping.
whole-stack: $(INSTALLED) ## From `pulumi up` to a real QEMU guest that lists its GPUs, on an emulated host
	$(AS_ROOT) bash .ci/install-packages image kubelet vm
	$(AS_ROOT) env CI=true $(BIN)/pytest -q -p no:cacheprovider tests/whole_stack

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

generated: $(INSTALLED) ## Write the files that are generated from gpu_fabric.spec and the .proto files
	$(BIN)/python -m tools.generate

site: $(INSTALLED) ## The manual as a site with search, in site/
	$(BIN)/mkdocs build --strict $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml uv.lock | $(UV)
	$(UV) sync --frozen --python $(PYTHON)
	@touch $@

# Debian's Python comes without ensurepip, so there uv is fetched by a script that needs only the standard library.
$(UV):
	$(PYTHON) tools/get_uv.py $@

-include image.mk
