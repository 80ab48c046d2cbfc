"""virt-api's validating webhook, on loopback."""

import base64
import contextlib
import json
import ssl
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.lab.kubevirt import configuration
from gpu_fabric.lab.kubevirt.admission import refusals
from gpu_fabric.lab.processes import wait_for

_NAME = "simulated-validator.kubevirt.io"
_REGISTRATION = kinds.Kind(
    "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "validatingwebhookconfigurations"
)


@contextlib.contextmanager
def running_webhook(api: Api) -> Iterator[None]:
    """Entered once the API server asks it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            found = refusals(request["object"], configuration.read(api))
            status = {"code": 422, "message": "; ".join(found)}
            answer = {"uid": request["uid"], "allowed": not found} | ({"status": status} if found else {})
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review | {"response": answer}).encode())

        def log_message(self, *_: object) -> None:
            pass

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, name="virt-api", daemon=True).start()
        try:
            api.apply(_registration(server.server_port, authority.cert_pem.bytes()))
            wait_for(lambda: _is_asked(api), "KubeVirt's webhook")
            yield
        finally:
            server.shutdown()
            with contextlib.suppress(ApiError):
                api.delete(_REGISTRATION, _NAME)


def _registration(port: int, authority: bytes) -> Object:
    operations = {kinds.VIRTUAL_MACHINE: ["CREATE", "UPDATE"], kinds.VIRTUAL_MACHINE_INSTANCE: ["CREATE"]}
    webhook = {
        "name": _NAME,
        "admissionReviewVersions": ["v1"],
        "clientConfig": {"url": f"https://127.0.0.1:{port}/", "caBundle": base64.b64encode(authority).decode()},
        "rules": [
            {"apiGroups": ["kubevirt.io"], "apiVersions": ["v1"], "resources": [kind.plural], "operations": each}
            for kind, each in operations.items()
        ],
        "sideEffects": "None",
    }
    header = {"apiVersion": _REGISTRATION.api_version, "kind": _REGISTRATION.name, "metadata": {"name": _NAME}}
    return header | {"webhooks": [webhook]}


def _is_asked(api: Api) -> bool:
    kind, metadata = kinds.VIRTUAL_MACHINE_INSTANCE, {"name": "no-memory", "namespace": configuration.NAMESPACE}
    probe = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata}
    try:
        api.create(probe | {"spec": {"domain": {"devices": {}}}}, dry_run=True)
    except ApiError as error:
        return error.code == 422 and _NAME in str(error)
    return False
