import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError


@pytest.fixture(params=[b"<html>Sign in</html>\n", b"[]\n", b'{"ok": true}\n', b"null\n", b"\xff\xfe\x00\n"])
def impostor(request, tmp_path):
    """A client of a server that answers everything with 200 and a body that is not Kubernetes'."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(request.param)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {
            "current-context": "one",
            "contexts": [{"name": "one", "context": {"cluster": "one", "user": "one"}}],
            "clusters": [{"name": "one", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "one", "user": {"token": "secret"}}],
        }
        (tmp_path / "config").write_text(json.dumps(settings))
        yield Api(tmp_path / "config")
        server.shutdown()


def test_an_answer_that_is_not_kubernetes_counts_as_none(impostor):
    for request in (lambda: impostor.items(kinds.NODE), lambda: impostor.get(kinds.NODE, "n1")):
        with pytest.raises(ApiError, match="is not a Kubernetes API server; check `server`") as caught:
            request()
        assert caught.value.code == 0
    with pytest.raises(ApiError, match="no answer from the API server"):
        next(impostor.watch(kinds.NODE, "1"))
