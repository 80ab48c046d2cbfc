"""An HTTP client that reaches the API server, and logs in, as a kubeconfig's context says."""

import ssl
from urllib.parse import quote

import httpx2
from lightkube.config import client_adapter
from lightkube.config.models import User

from gpu_fabric.kube.config import Context
from gpu_fabric.kube.exec_plugin import ExecPluginAuth

# Each new connection costs the API server a TLS handshake. Load balancers commonly end an idle one after 60 s.
_LIMITS = httpx2.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=50)


def connect(context: Context, timeout: httpx2.Timeout) -> httpx2.Client:
    cluster, user = context.parsed.cluster, context.parsed.user or User()
    trust_env = httpx2.URL(cluster.server).host not in ("127.0.0.1", "::1", "localhost")  # as Go: no proxy for loopback
    tls = client_adapter.verify_cluster(cluster, user, context.parsed.abs_file, trust_env=trust_env)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13's default refuses the CA of older EKS clusters

    def name_server(request: httpx2.Request) -> None:
        request.extensions["sni_hostname"] = context.cluster["tls-server-name"]

    return httpx2.Client(
        base_url=cluster.server,
        verify=tls,
        auth=_auth(context, user, tls),
        headers=_impersonation(context),
        proxy=context.cluster.get("proxy-url"),
        trust_env=trust_env,
        timeout=timeout,
        limits=_LIMITS,
        event_hooks={"request": [name_server] if "tls-server-name" in context.cluster else []},
    )


def _auth(context: Context, user: User, tls: ssl.SSLContext) -> httpx2.Auth | None:
    # Renewing the token is left to kubectl: it uses up the refresh token, and so must rewrite the kubeconfig.
    if token := (user.auth_provider or {}).get("config", {}).get("id-token"):
        return client_adapter.BearerAuth(token)
    if user.exec and not (user.token or user.token_file):
        has_certificate = user.client_cert or user.client_cert_data
        return None if has_certificate else ExecPluginAuth(context.user["exec"], context.cluster, tls)
    return client_adapter.user_auth(user)


def _impersonation(context: Context) -> list[tuple[str, str]]:
    user = context.user
    headers = [(f"Impersonate-{name}", user[key]) for key, name in (("as", "User"), ("as-uid", "Uid")) if key in user]
    headers += [("Impersonate-Group", group) for group in user.get("as-groups", ())]
    for key, values in user.get("as-user-extra", {}).items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return headers
