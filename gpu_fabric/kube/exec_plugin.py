"""Logging in through a kubeconfig's `exec` plugin, which Kubernetes' official client runs for us."""

import base64
import ssl
import tempfile
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any

import httpx2

# What a plugin with `provideClusterInfo` is told, beside the certificate authority.
_CLUSTER_KEYS = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url", "extensions")


class LoginError(Exception):
    """The plugin gave no credentials."""


class ExecPluginAuth(httpx2.Auth):
    """A plugin's token or client certificate, asked for again when the server refuses it."""

    def __init__(self, plugin: dict[str, Any], cluster: dict[str, Any], tls: ssl.SSLContext) -> None:
        self._plugin, self._cluster, self._tls = plugin, cluster, tls
        self._headers: dict[str, str] | None = None
        self._lock = threading.Lock()  # several watches must not open several login prompts

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        sent = self._current(refused=None)
        request.headers.update(sent)
        if (yield request).status_code == httpx2.codes.UNAUTHORIZED:
            request.headers.update(self._current(refused=sent))
            yield request

    def _current(self, refused: dict[str, str] | None) -> dict[str, str]:
        with self._lock:
            if self._headers is None or self._headers is refused:
                try:
                    self._headers = self._headers_for(self._run())
                except Exception as error:  # the library passes on whatever a plugin's answer trips over
                    raise self._failure(error) from None
            return self._headers

    def _run(self) -> dict[str, str]:
        # Slow to import, and left out of the image.
        from kubernetes.config.exec_provider import ExecProvider
        from kubernetes.config.kube_config import ConfigNode

        cluster = {key: self._cluster[key] for key in _CLUSTER_KEYS if key in self._cluster}
        if path := self._cluster.get("certificate-authority"):
            cluster["certificate-authority-data"] = base64.b64encode(Path(path).read_bytes()).decode()
        elif data := self._cluster.get("certificate-authority-data"):
            cluster["certificate-authority-data"] = data
        return dict(ExecProvider(ConfigNode("exec", self._plugin), None, ConfigNode("cluster", cluster)).run())

    def _headers_for(self, status: dict[str, str]) -> dict[str, str]:
        headers = {"Authorization": f"Bearer {status['token']}"} if status.get("token") else {}
        if status.get("clientCertificateData"):
            with tempfile.NamedTemporaryFile("w") as pair:
                print(status["clientCertificateData"], status.get("clientKeyData", ""), sep="\n", file=pair, flush=True)
                self._tls.load_cert_chain(pair.name)
            headers["Connection"] = "close"  # an open connection would keep a certificate that has expired
        if not headers:
            raise ValueError("it gave neither a token nor a client certificate")
        return headers

    def _failure(self, error: Exception) -> LoginError:
        cause = str(error)
        if isinstance(error, ImportError):
            cause = "the image runs no plugins, so use the Python package"
        elif isinstance(error, FileNotFoundError):
            cause = f"it is not installed. {self._plugin.get('installHint') or 'Install it, or correct `exec.command`'}"
        return LoginError(
            f"the kubeconfig's login plugin `{self._plugin['command']}` failed: {' '.join(cause.split())}"
        )
