"""Kubeconfigs as tools write them, given to kubectl and to us on a real API server. Both must be the same user."""

import base64
import contextlib
import json
import socket
import socketserver
import subprocess
import sys
import threading

import pytest
import trustme
from click.testing import CliRunner

from gpu_fabric.cli import insight
from gpu_fabric.kube.api import Api
from gpu_fabric.lab import programs
from gpu_fabric.lab.control_plane import running_control_plane

REVIEW = "apis/authentication.k8s.io/v1/selfsubjectreviews"
CLIENTS = trustme.CA()


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    authority = tmp_path_factory.mktemp("clients") / "ca.crt"
    CLIENTS.cert_pem.write_to_path(authority)
    with running_control_plane(api_flags=[f"--client-ca-file={authority}"]) as plane:
        plane.token = json.loads(plane.kubeconfig.read_text())["users"][0]["user"]["token"]
        yield plane


def certificate(name, authority=CLIENTS):
    issued = authority.issue_cert("client", common_name=name)
    pems = {"clientCertificateData": issued.cert_chain_pems[0], "clientKeyData": issued.private_key_pem}
    return {key: pem.bytes().decode() for key, pem in pems.items()}


def plugin(folder, *answers, version="v1", **keys):
    """A user whose plugin notes KUBERNETES_EXEC_INFO in `asked`, and gives these answers in turn."""
    api_version = f"client.authentication.k8s.io/{version}"
    lines = (json.dumps({"apiVersion": api_version, "kind": "ExecCredential", "status": each}) for each in answers)
    (folder / "answers").write_text("\n".join(lines))
    (folder / "login").write_text(
        '#!/bin/sh\ncd "$FOLDER"\necho "$KUBERNETES_EXEC_INFO" | grep . >>asked\n'
        'head -n "$(wc -l <asked)" answers | tail -n 1\n'
    )
    (folder / "login").chmod(0o755)
    env = [{"name": "FOLDER", "value": str(folder)}]
    return {"exec": {"apiVersion": api_version, "command": "./login", "env": env, "interactiveMode": "Never"} | keys}


def write(folder, user, cluster):
    config = {
        "current-context": "one",
        "contexts": [{"name": "one", "context": {"cluster": "one", "user": "one"}}],
        "clusters": [{"name": "one", "cluster": cluster}],
        "users": [{"name": "one", "user": user}],
    }
    (folder / "config").write_text(json.dumps(config))
    return folder / "config"


def kubeconfig(plane, folder, user=None, **cluster):
    known = {"server": f"https://127.0.0.1:{plane.port}", "certificate-authority": str(plane.folder / "ca.crt")}
    return write(folder, user or {"token": plane.token}, known | {k.replace("_", "-"): v for k, v in cluster.items()})


def our_user(path):
    with contextlib.closing(Api(path)) as api:
        return api.post(REVIEW, {})["status"]["userInfo"]


def user_of(path):
    command = [programs.program("kubectl"), f"--kubeconfig={path}", f"--cache-dir={path.parent}/cache"]
    done = subprocess.run([*command, "create", f"--raw=/{REVIEW}", "-f-"], input="{}", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours = our_user(path)
    assert ours == json.loads(done.stdout)["status"]["userInfo"]
    return ours


@pytest.mark.lab
class TestAsKubectl:
    @pytest.mark.parametrize("version", ["v1", "v1beta1"])
    def test_a_plugin_gives_a_token_and_is_told_the_cluster(self, plane, tmp_path, version):
        user = plugin(tmp_path, {"token": plane.token}, version=version, provideClusterInfo=True)
        extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "gpus"}}]
        assert user_of(kubeconfig(plane, tmp_path, user, extensions=extensions))["username"] == "admin"
        kubectls, ours = map(json.loads, (tmp_path / "asked").read_text().splitlines())
        del ours["spec"]["cluster"]["extensions"]
        assert ours == kubectls

    def test_a_plugin_gives_a_client_certificate(self, plane, tmp_path):
        assert user_of(kubeconfig(plane, tmp_path, plugin(tmp_path, certificate("ada"))))["username"] == "ada"

    @pytest.mark.parametrize("kind", ["token", "certificate"])
    def test_a_plugin_is_asked_again_when_its_answer_is_refused(self, plane, tmp_path, kind):
        answers = {
            "token": [{"token": "expired"}, {"token": plane.token}],
            "certificate": [certificate("admin", trustme.CA()), certificate("admin")],
        }
        assert our_user(kubeconfig(plane, tmp_path, plugin(tmp_path, *answers[kind])))["username"] == "admin"

    def test_a_certificate_in_the_file_wins_over_a_plugin(self, plane, tmp_path):
        pems = [base64.b64encode(pem.encode()).decode() for pem in certificate("ada").values()]
        user = dict(zip(("client-certificate-data", "client-key-data"), pems, strict=True)) | {"token": ""}
        assert user_of(kubeconfig(plane, tmp_path, user | plugin(tmp_path, certificate("bob"))))["username"] == "ada"

    @pytest.mark.parametrize("server", ["https://localhost:{}", "https://127.0.0.1:{}/"])
    def test_the_server_may_have_another_name_than_its_certificate(self, plane, tmp_path, server):
        path = kubeconfig(plane, tmp_path, server=server.format(plane.port), tls_server_name="127.0.0.1")
        assert user_of(path)["username"] == "admin"

    def test_impersonation(self, plane, tmp_path):
        other = {"as": "ada", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"example.com/team": ["x"]}}
        found = user_of(kubeconfig(plane, tmp_path, {"token": plane.token} | other))
        assert (found["username"], found["extra"]) == ("ada", {"example.com/team": ["x"]})

    def test_an_auth_providers_token(self, plane, tmp_path):
        user = {"auth-provider": {"name": "oidc", "config": {"id-token": plane.token}}}
        assert our_user(kubeconfig(plane, tmp_path, user))["username"] == "admin"

    def test_a_proxy(self, plane, tmp_path):
        asked = []

        def pump(source, sink):
            with contextlib.suppress(OSError):
                while data := source.recv(65536):
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)

        class Tunnel(socketserver.BaseRequestHandler):
            def handle(self):
                asked.append(self.request.recv(65536).split()[:2])
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                with socket.create_connection(("127.0.0.1", plane.port)) as server:
                    threading.Thread(target=pump, args=[server, self.request], daemon=True).start()
                    pump(self.request, server)

        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
            threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
            try:
                path = kubeconfig(plane, tmp_path, proxy_url=f"http://127.0.0.1:{proxy.server_address[1]}")
                assert user_of(path)["username"] == "admin"
            finally:
                proxy.shutdown()
        assert asked == [[b"CONNECT", f"127.0.0.1:{plane.port}".encode()]] * 2


@pytest.mark.parametrize(
    ("answer", "keys", "cause"),
    [
        ({}, {}, "it gave neither a token nor a client certificate"),
        ({}, {"command": "sh", "args": ["-c", "echo session over >&2; exit 3"]}, "returned 3. session over"),
        ({}, {"command": "echo", "args": ["hello"]}, "failed to decode"),
        ({}, {"command": "absent-plugin", "installHint": "Get it\nfrom IT"}, "it is not installed. Get it from IT"),
        ({"clientCertificateData": "junk"}, {}, "PEM"),
    ],
)
def test_a_failed_login_names_the_plugin_and_the_cause(tmp_path, answer, keys, cause):
    path = write(tmp_path, plugin(tmp_path, answer, **keys), {"server": "https://127.0.0.1:1"})
    result = CliRunner().invoke(insight.status, ["--kubeconfig", str(path)], catch_exceptions=False)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert line.startswith("Error: the kubeconfig's login plugin `")
    assert cause in line


def test_the_agent_and_the_controller_do_not_import_the_official_client():
    script = "import sys, gpu_fabric.agent.loop, gpu_fabric.controller.loop; print('kubernetes' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
