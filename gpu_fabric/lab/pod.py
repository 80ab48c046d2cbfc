"""The life of one pod on a simulated node."""

import contextlib
import os
import random
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError, Object
from gpu_fabric.lab import containers
from gpu_fabric.lab.control_plane import ControlPlane
from gpu_fabric.lab.device_manager import Admission, AdmissionError, PreStartError
from gpu_fabric.lab.dra_manager import ClaimError
from gpu_fabric.lab.node import LabNode
from gpu_fabric.lab.probes import Prober
from gpu_fabric.lab.publishers import dra_process, operands
from gpu_fabric.lab.publishers.slices import gpu_uuid
from gpu_fabric.spec.resources import DRA_DRIVER

_T = TypeVar("_T")

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 0.5
_CRASHES_BEFORE_BACK_OFF = 3
_HEALTHY_SECONDS = 10


class _EndedError(Exception):
    pass


class Pod:
    """Runs in a thread of its own, from admission until it is deleted or its node loses power."""

    def __init__(self, obj: Object, node: LabNode, plane: ControlPlane) -> None:
        self.obj = obj
        self.node = node
        self.name: str = obj["metadata"]["name"]
        self.namespace: str = obj["metadata"]["namespace"]
        self.address = ".".join(["127", *(str(random.randint(2, 254)) for _ in range(3))])
        self.log = plane.folder.parent / "pods" / f"{node.name}_{self.name}.log"
        self.admission = Admission()
        self.process: subprocess.Popen[bytes] | None = None
        self._plane = plane
        self._ending = threading.Event()
        self._powered = True
        self._status: Object = {}
        self._drivers: set[str] = set()  # of its claims
        self._thread = threading.Thread(target=self._live, name=f"pod-{self.name}", daemon=True)
        self._thread.start()

    def end(self) -> None:
        """The pod has been deleted."""
        self._ending.set()

    def cut_power(self) -> None:
        self._powered = False
        self._ending.set()
        self.signal(signal.SIGKILL)
        self._thread.join()

    def signal(self, number: int) -> None:
        """To every process of the container."""
        if process := self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Meanwhile its processes run no instruction, and its kubelet goes on probing them."""
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def _live(self) -> None:
        devices = self.node.devices
        with contextlib.suppress(_EndedError):
            if self._admit():
                self._initialize()
                host_root = self.node.host.root if self.node.has_gpus else None
                launch = containers.launch(self.obj, self.address, host_root)
                self._run(*launch) if launch else self._pretend()
            self._ending.wait()
        if not self._await_node():
            return
        if devices:
            operands.stop_pod(operands.operand_of(self.obj), self.node.host)
            self._unprepare()
            devices.remove(self.obj)
        if not self._powered:
            return
        same = {"uid": self.obj["metadata"]["uid"]}
        with contextlib.suppress(_EndedError):
            self._ask(
                lambda: self._plane.api.delete(
                    kinds.POD, self.name, self.namespace, gracePeriodSeconds=0, preconditions=same
                ),
                while_ending=True,
            )

    def _admit(self) -> bool:
        self._pause(0)
        if self.obj.get("status", {}).get("phase") in ("Failed", "Succeeded"):
            return False
        if not self.node.devices:
            return True
        try:
            claims = self._claims()
            results = (each for claim in claims for each in claim["status"]["allocation"]["devices"]["results"])
            self._drivers = {each["driver"] for each in results}
            self.admission = self.node.devices.admit(self.obj, claims)
        except AdmissionError as error:
            self._report({"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": str(error)})
            return False
        return True

    def _claims(self) -> list[Object]:
        named = [
            each["resourceClaimName"]
            for each in self.obj["spec"].get("resourceClaims", ())
            if "resourceClaimName" in each
        ]
        named += [each["resourceClaimName"] for each in self.obj.get("status", {}).get("resourceClaimStatuses", ())]
        claims = self._ask(lambda: [self._plane.api.get(kinds.RESOURCE_CLAIM, name, self.namespace) for name in named])
        return [claim for claim in claims if claim and claim.get("status", {}).get("allocation")]

    def _initialize(self) -> None:
        """Waits for its volumes, for its claims to be prepared, and for its init containers."""
        while self.node.has_gpus:
            if refusal := self._missing_file() or self._prepare_claims():
                self._report_waiting("ContainerCreating", refusal)
            elif awaited := operands.start_pod(operands.operand_of(self.obj), self.node.host):
                self._report_waiting("PodInitializing", f"waiting for {awaited}")
            else:
                return
            self._pause(_RETRY_SECONDS)

    def _missing_file(self) -> str | None:
        paths = (volume.get("hostPath", {}) for volume in self.obj["spec"].get("volumes", ()))
        files = (each["path"] for each in paths if each.get("type") == "File")
        missing = (path for path in files if not self.node.host.exists(path.replace("/var/run/", "/run/").lstrip("/")))
        return next((f"hostPath type check failed: {path} is not a file" for path in missing), None)

    def _prepare_claims(self) -> str | None:
        if self._drivers - {DRA_DRIVER} and self.node.devices:
            try:
                self.admission = self.node.devices.prepare(self.obj)
            except ClaimError as error:
                return str(error)
        return dra_process.prepare(self.node.host) if DRA_DRIVER in self._drivers else None

    def _unprepare(self) -> None:
        """While its driver is away, a pod stays Terminating."""
        while self.node.devices and self._await_node():
            with contextlib.suppress(ClaimError):
                return self.node.devices.unprepare(self.obj)
            if self.node.closed.wait(_RETRY_SECONDS):
                break
        return None

    def _prepare(self) -> None:
        image = self.obj["spec"]["containers"][0]["image"]
        while image in self.node.broken_images:
            self._report_waiting("ImagePullBackOff", f'Back-off pulling image "{image}"')
            self._pause(_RETRY_SECONDS)
        while self.node.devices:
            try:
                return self.node.devices.pre_start(self.obj)
            except PreStartError as error:
                self._report_waiting("CreateContainerConfigError", str(error))
                self._pause(_RETRY_SECONDS)
        return None

    def _pretend(self) -> None:
        """Holds its devices as a VM would."""
        self._prepare()
        unseen = "NVIDIA_VISIBLE_DEVICES" in self.admission.env and not self.obj["spec"].get("runtimeClassName")
        if unseen and operands.has_toolkit(self.node.host):
            self._fail("NoGpuVisible", "only NVIDIA's runtime reads NVIDIA_VISIBLE_DEVICES, and it is not the default")
            return
        with contextlib.ExitStack() as holding:
            if addresses := self.admission.addresses or self._visible_gpus():
                uid, title = self.obj["metadata"]["uid"], f"{self.namespace}/{self.name}"
                try:
                    command = "qemu-kvm" if self.admission.addresses else "python"
                    holding.enter_context(self.node.host.hold(addresses, command, pod_uid=uid, pod=title))
                except OSError as error:
                    self._fail("CannotOpenDevices", str(error))
                    return
            self._report_running(ready=True)
            self._ending.wait()
            self._await_node()

    def _visible_gpus(self) -> tuple[str, ...]:
        """The GPUs that NVIDIA's device plugin has given it."""
        if not (visible := self.admission.env.get("NVIDIA_VISIBLE_DEVICES")):
            return ()
        return tuple(
            gpu.address for gpu in self.node.host.layout.gpus if gpu_uuid(self.node.host, gpu.address) in visible
        )

    def _fail(self, reason: str, message: str) -> None:
        self._report({"phase": "Failed", "reason": reason, "message": message})
        assert self.node.devices is not None
        self._unprepare()
        self.node.devices.remove(self.obj)

    def _run(self, command: list[str], env: dict[str, str]) -> None:
        self.log.parent.mkdir(exist_ok=True)
        token = self._ask(lambda: self._plane.pod_token(self.obj))
        env["KUBECONFIG"] = str(self._plane.write_kubeconfig(self.log.with_suffix(".kubeconfig"), token))
        crashes = 0
        while True:
            self._prepare()
            began = time.monotonic()
            process = self.process = self._plane.processes.start(command, self.log, env, self.log.parent)
            try:
                self._supervise(process)
            finally:
                self._stop(process)
            by_itself = process.returncode >= 0 and time.monotonic() - began < _HEALTHY_SECONDS
            crashes = crashes + 1 if by_itself else 0
            if crashes >= _CRASHES_BEFORE_BACK_OFF:
                self._report_waiting("CrashLoopBackOff", self.log.read_text(errors="replace")[-400:])
            else:
                self._report_running(ready=False)
            self._pause(min(_RETRY_SECONDS * 2**crashes, _HEALTHY_SECONDS))

    def _supervise(self, process: "subprocess.Popen[bytes]") -> None:
        """Returns once the process has ended, or has failed a probe for which a kubelet kills it."""
        prober = Prober(self.obj["spec"]["containers"][0], self.address)
        while process.poll() is None and prober.alive:
            self._pause(_RETRY_SECONDS if prober.started else _POLL_SECONDS)
            was_ready = prober.ready
            prober.probe()
            if prober.ready != was_ready and process.poll() is None:
                self._report_running(ready=prober.ready)

    def _stop(self, process: "subprocess.Popen[bytes]") -> None:
        if self._await_node():
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(self.obj["spec"].get("terminationGracePeriodSeconds", 30))
        self.signal(signal.SIGKILL)
        process.wait()
        self.process = None

    def _report_running(self, *, ready: bool) -> None:
        self._report_container("Running", {"running": {}}, ready)

    def _report_waiting(self, reason: str, message: str) -> None:
        self._report_container("Pending", {"waiting": {"reason": reason, "message": message}}, False)

    def _report_container(self, phase: str, state: Object, ready: bool) -> None:
        container = self.obj["spec"]["containers"][0]
        own = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
        conditions = [{"type": kind, "status": "True"} for kind in ("PodScheduled", "Initialized")]
        conditions += [{"type": kind, "status": str(ready)} for kind in ("ContainersReady", "Ready")]
        statuses = [own | {"ready": ready, "state": state}]
        self._report(
            {
                "phase": phase,
                "podIP": self.address,
                "podIPs": [{"ip": self.address}],
                "conditions": conditions,
                "containerStatuses": statuses,
            }
        )

    def _report(self, status: Object) -> None:
        if status != self._status:
            patch = {"metadata": {"uid": self.obj["metadata"]["uid"]}, "status": status}
            self._ask(lambda: self._plane.api.patch(kinds.POD, self.name, patch, self.namespace, "status"))
            self._status = status

    def _ask(self, request: Callable[[], _T], *, while_ending: bool = False) -> _T:
        """Tries again for as long as the API server is away."""
        while self._powered and not self.node.closed.is_set():
            try:
                return request()
            except ApiError as error:
                if error.code in (404, 409) and while_ending:
                    break
                self.node.closed.wait(_RETRY_SECONDS) if while_ending else self._pause(_RETRY_SECONDS)
        raise _EndedError

    def _pause(self, seconds: float) -> None:
        if self._ending.wait(seconds) or not self._await_node() or self._ending.is_set():
            raise _EndedError

    def _await_node(self) -> bool:
        """A node that cannot be reached hears of no deletion. False once it has lost power."""
        while self._powered and not self.node.online.wait(_POLL_SECONDS):
            pass
        return self._powered
