"""A real Kubernetes control plane on loopback: etcd, API server, controller manager and scheduler."""

import contextlib
import json
import secrets
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import trustme

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.lab import programs
from gpu_fabric.lab.console import LabError
from gpu_fabric.lab.processes import Processes, free_ports, wait_for

SERVICE_ADDRESS = "10.0.0.1"  # of the `kubernetes` Service, where pods look for the API server

_LONGEST_SCRATCH_PARENT = 16  # a node's sockets live below it, and a socket's path holds 108 bytes


class ControlPlane:
    """`kubeconfig` and `api` are an administrator's. With `node_lifecycle`, silent nodes are tainted as in a real
    cluster, which suits a real kubelet only. With `own_accounts`, each of Kubernetes' controllers has its own service
    account as in a real cluster, so that admission policies can tell them apart."""

    def __init__(
        self,
        folder: Path,
        processes: Processes,
        *,
        node_lifecycle: bool = False,
        own_accounts: bool = False,
        api_flags: Sequence[str] = (),
    ) -> None:
        self.folder = folder
        self.processes = processes
        self.kubeconfig = folder / "kubeconfig"
        self._node_lifecycle = node_lifecycle
        self._own_accounts = own_accounts
        self._api_flags = api_flags
        self._etcd_port, self._peer_port, self.port = free_ports(3)
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._write_credentials()
        self.api = Api(self.kubeconfig, manager="gpu-fabric-lab")

    def start(self) -> None:
        client, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        self._run(
            "etcd",
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self.start_api_server()
        shared = ("--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false")
        limits = ("--kube-api-qps=500", "--kube-api-burst=1000")
        controllers = "*" if self._node_lifecycle else "*,-node-lifecycle-controller"
        own = ("--root-ca-file=ca.crt", "--flex-volume-plugin-dir=flex", f"--controllers={controllers}")
        accounts = f"--use-service-account-credentials={str(self._own_accounts).lower()}"
        self._run("kube-controller-manager", *shared, *limits, *own, accounts)
        self._run("kube-scheduler", *shared, *limits)
        self._wait("the controller manager", kinds.SERVICE_ACCOUNT.path("default", "default"))

    def start_api_server(self) -> None:
        self._run(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--allow-privileged=true",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            *self._api_flags,
        )
        self._wait("the API server", "readyz")

    def stop(self) -> None:
        """Ends every program. `start` takes up whatever is then in etcd's folder, `etcd`."""
        for name in reversed(list(self._running)):
            program = self._running.pop(name)
            program.terminate() if name == "etcd" else program.kill()
            program.wait()

    def kill_api_server(self) -> None:
        server = self._running.pop("kube-apiserver")
        server.kill()
        server.wait()

    def write_kubeconfig(self, path: Path, token: str) -> Path:
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.folder / "ca.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))
        return path

    def pod_token(self, pod: dict[str, dict[str, str]]) -> str:
        """The token that a kubelet would mount into this pod: bound to it, and so naming its node."""
        metadata = pod["metadata"]
        bound = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
        path = kinds.SERVICE_ACCOUNT.path(metadata["namespace"], pod["spec"]["serviceAccountName"], "token")
        answer = self.api.post(path, {"spec": {"boundObjectRef": bound, "expirationSeconds": 30 * 86_400}})
        return str(answer["status"]["token"])

    def _write_credentials(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        authority = trustme.CA()
        server = authority.issue_cert("127.0.0.1", SERVICE_ADDRESS)
        authority.cert_pem.write_to_path(self.folder / "ca.crt")
        server.cert_chain_pems[0].write_to_path(self.folder / "server.crt")
        server.private_key_pem.write_to_path(self.folder / "server.key")
        trustme.CA().private_key_pem.write_to_path(self.folder / "accounts.key")
        token = secrets.token_hex(16)
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig, token)

    def _run(self, name: str, *flags: str) -> None:
        command = [str(programs.program(name)), *flags]
        self._running[name] = self.processes.start(command, self.folder / f"{name}.log", cwd=self.folder)

    def _wait(self, what: str, path: str) -> None:
        def answers() -> bool:
            for name, process in self._running.items():
                if process.poll() is not None:
                    tail = (self.folder / f"{name}.log").read_text(errors="replace")[-1500:]
                    raise LabError(f"{name} stopped with status {process.returncode}:\n{tail}")
            try:
                return bool(self.api.text(path))
            except ApiError:
                return False

        wait_for(answers, what, 180)


@contextlib.contextmanager
def running_control_plane(
    *, node_lifecycle: bool = False, own_accounts: bool = False, api_flags: Sequence[str] = ()
) -> Iterator[ControlPlane]:
    """A control plane in a private scratch folder, `folder.parent`, which goes when it does."""
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_SCRATCH_PARENT else "/tmp"
    scratch = Path(tempfile.mkdtemp(prefix="gf-", dir=parent))
    with Processes(scratch) as processes:
        plane = ControlPlane(
            scratch / "control-plane",
            processes,
            node_lifecycle=node_lifecycle,
            own_accounts=own_accounts,
            api_flags=api_flags,
        )
        plane.start()
        yield plane
