# The image of the agent and the controller. It has neither Pulumi nor the lab's libraries.
# A base needs CPython 3.11 or newer as python3, the same on each platform; glibc 2.28 and libstdc++, for the wheels and
# the node's libnvfm; chroot, to run the node's programs; and sh, GNU coreutils, findutils and authorities, to build.
ARG BASE=python:3.11-slim

# Only this stage runs anything, and it runs on the builder's own CPU, so another platform needs no emulator.
FROM --platform=$BUILDPLATFORM ${BASE} AS build
USER 0
WORKDIR /source
ENV PYTHONDONTWRITEBYTECODE=1 UV_NO_CACHE=1 UV_PYTHON=python3 UV_PYTHON_DOWNLOADS=never

# The pods' root is read-only, so Python would compile whatever lacks byte code anew at every start.
# Slim bases have none for the standard library.
RUN stdlib="$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && mkdir /out \
    && python3 -m compileall -q -j 0 --invalidation-mode checked-hash \
        -x '/(distutils|ensurepip|idlelib|lib2to3|pydoc_data|site-packages|test|tkinter|turtledemo)/' "$stdlib" \
    && find "$stdlib" -name '*.pyc' -newer /out -print0 >/source/compiled \
    && xargs -0 -r -a /source/compiled cp --parents -t /out

ARG INDEX_URL=""
COPY pyproject.toml uv.lock ./
COPY tools/get_uv.py tools/
RUN env ${INDEX_URL:+"PIP_INDEX_URL=$INDEX_URL"} python3 tools/get_uv.py /source/uv

ARG TARGETARCH
RUN case "$TARGETARCH" in \
        amd64) cpu=x86_64 ;; \
        arm64) cpu=aarch64 ;; \
        *) echo "gpu-fabric cannot be built for '$TARGETARCH'; choose linux/amd64 or linux/arm64" >&2; exit 1 ;; \
    esac \
    && ./uv export --quiet --frozen --only-group image --output-file requirements.txt \
    && ./uv pip install ${INDEX_URL:+"--default-index=$INDEX_URL"} --python-platform "$cpu-manylinux_2_28" \
        --require-hashes --only-binary :all: --no-deps --target /out/opt/gpu-fabric --requirements requirements.txt \
    && rm -rf /out/opt/gpu-fabric/bin /out/opt/gpu-fabric/.lock

COPY gpu_fabric /out/opt/gpu-fabric/gpu_fabric
COPY LICENSE /out/licenses/gpu-fabric
# The chmod is for a checkout made under a strict umask, which the controller's user could not read.
RUN python3 -m compileall -q -j 0 --invalidation-mode checked-hash -s /out -p / /out/opt/gpu-fabric \
    && mkdir -p /out/usr/local/bin \
    && printf '#!%s -P\nfrom gpu_fabric.cli import main\n\nmain()\n' "$(command -v python3)" >/out/usr/local/bin/gpu-fabric \
    && chmod +x /out/usr/local/bin/gpu-fabric \
    && chmod -R u=rwX,go=rX /out

# Without the flag, buildah 1.28 reuses the first stage's base and labels it as the other platform.
FROM --platform=$TARGETPLATFORM ${BASE}
LABEL org.opencontainers.image.title="gpu-fabric" \
    org.opencontainers.image.description="The node agent, the controller and the host commands of gpu-fabric" \
    org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /out/ /
ENV PYTHONPATH=/opt/gpu-fabric
USER 65532:65532
ENTRYPOINT ["gpu-fabric"]
CMD ["--help"]
