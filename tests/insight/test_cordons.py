"""`cordon`, `uncordon` and `retire`, against the real reconciler in memory. tests/e2e runs them on a real cluster."""

import re

import pytest
from click.testing import CliRunner

from gpu_fabric.cli import cluster_access, cordons
from gpu_fabric.cli.commands import root
from gpu_fabric.clock import Clock
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from tests.controller.world import merged
from tests.insight.scenes import ADDRESSES, BY_DRA, GPU, Scene, faulty

FIRST, SECOND = ADDRESSES[:2]
CORDON, RETIRED = "cordon.v1.gpu-fabric.io/", "retired.v1.gpu-fabric.io/"


class Server(Clock):
    """A scene as the commands' API server and clock. The cluster takes a step in each sleep, as do `events`."""

    namespace = "default"

    def __init__(self, scene):
        self.scene, self.patches, self.events = scene, [], []
        self.refusal = self.outage = None
        self.absent = set()

    def items(self, kind, **selectors):
        return [{"metadata": {"name": "gpu-fabric"}}]

    def pages(self, kind, namespace="", fieldSelector="", **_):  # noqa: N803
        if self.outage or kind in self.absent:
            raise self.outage or ApiError(404, "the server could not find the requested resource")
        known = kind in (kinds.NODE, kinds.GPU_NODE, kinds.POD)
        found = (self.scene.all_objects() if known else self.scene.objects).get(kind.name, {}).values()
        field, _, value = fieldSelector.rpartition(",")[2].partition("=")
        section, _, key = field.partition(".")
        items = [each for each in found if key not in ("name", "nodeName") or each[section][key] == value]
        yield {"metadata": {}, "items": [merged({"metadata": {"resourceVersion": "1"}}, each) for each in items]}

    def patch(self, kind, name, patch):
        if self.refusal:
            raise self.refusal
        self.patches.append(patch)
        self.scene.put(merged(self.scene.objects[kind.name][name], patch))

    def monotonic(self):
        return self.scene.now

    def sleep(self, seconds):
        self.scene.now += max(seconds, 8)
        if self.scene.controller_ready:
            self.scene.step()
        if self.events:
            self.events.pop(0)()

    def marks(self):
        annotations = self.scene.objects["Node"]["n1"]["metadata"].get("annotations", {})
        return {key: words for key, words in annotations.items() if key.startswith((CORDON, RETIRED))}

    def run(self, *arguments):
        result = CliRunner().invoke(root, arguments, catch_exceptions=False)
        return result.exit_code, result.output


@pytest.fixture
def server(monkeypatch):
    made = Server(Scene("n1").declare({}).settle())
    monkeypatch.setattr(cluster_access, "Api", lambda *_, **__: made)
    monkeypatch.setattr(cordons, "Clock", lambda: made)
    return made


def test_several_gpus_in_any_spelling_are_cordoned_once_and_come_back(server):
    command = "cordon", "Node/N1", "-d", "10:00.0", "--device-id", " 00000000:20:00.0\r", "-d", FIRST
    said = (0, f"n1 {FIRST}: cordoned; no pod holds it\nn1 {SECOND}: cordoned; no pod holds it\n")
    words = 'Xid 79: "$(x)" [b]\xe9'
    assert server.run(*command, "--reason", f"\ufeff{words}\r\n") == said
    assert server.run(*command, "--reason", words) == server.run(*command) == said
    assert (len(server.patches), server.marks()) == (1, {f"{CORDON}0000-{n}0-00.0": words for n in (1, 2)})
    for _ in range(2):
        assert server.run("uncordon", "n1", "-d", FIRST) == (0, f"n1 {FIRST}: not cordoned, and free\n")
    assert (len(server.patches), list(server.marks())) == (2, [f"{CORDON}0000-20-00.0"])


def test_a_key_in_another_spelling_is_replaced_and_lifted(server):
    by_hand = {"metadata": {"annotations": {f"{CORDON}10-00.0": "old", f"{RETIRED}00000000-10-00.0": ""}}}
    server.patch(kinds.NODE, "n1", by_hand)
    assert server.run("cordon", "n1", "-d", FIRST)[0] == 0
    assert server.marks() == {f"{CORDON}0000-10-00.0": "old", f"{RETIRED}00000000-10-00.0": ""}
    assert (server.run("uncordon", "n1", "-d", FIRST)[0], server.marks()) == (0, {})


@pytest.mark.parametrize(
    ("arguments", "code", "saying"),
    [
        (["n2", "-d", FIRST], 1, "no node named n2; there are n1"),
        (["n1", "-d", FIRST, "-d", "99:00.0"], 1, f"no GPU at 0000:99:00.0; choose from {FIRST}, {SECOND}"),
        (["n1", "-d", ADDRESSES[6]], 1, "audio function, which goes with its GPU"),
        (["n1", "-d", ADDRESSES[7]], 1, "the pool does not take the gpu at 0000:80:00.0"),
        (["other", "-d", FIRST], 1, "node other is in no pool"),
        (["n1"], 2, "Missing option '--device-id'"),
        (["n1", "-d", "10de:2330"], 2, "That is a vendor and device ID"),
        (["../n1", "-d", FIRST], 2, "not a Kubernetes name"),
    ],
)
@pytest.mark.parametrize("verb", ["cordon", "uncordon", "retire"])
def test_a_wrong_node_or_address_changes_nothing(server, verb, arguments, code, saying):
    server.scene.add_node("other", pool="none")
    server.scene.out = {"n1": {6: {"kind": "audio", "state": None}, 7: {"selected": False, "state": None}}}
    result = server.run(verb, *arguments)
    assert (result[0], server.patches) == (code, [])
    assert saying in result[1]


@pytest.mark.parametrize(
    ("words", "saying"),
    [("x" * 201, "shorten it to 200"), ("a\x1b[2J", r"'\x1b'"), ("a\u202eb", r"'\u202e'"), ("caf\udce9", r"'\udce9'")],
)
def test_odd_words_are_refused(server, words, saying):
    code, output = server.run("cordon", "n1", "-d", FIRST, "--reason", words)
    assert (code, server.patches) == (2, [])
    assert saying in output


def test_a_missing_right_is_named(server):
    server.refusal = ApiError(403, 'nodes "n1" is forbidden')
    code, output = server.run("cordon", "n1", "-d", FIRST)
    assert (code, "right to patch nodes" in output, "Nothing was changed" in output) == (1, True, True)


def test_a_holder_is_named_and_waited_for_across_an_outage(server):
    server.scene.held = {"n1": {"vm": ({GPU: 1}, [0])}}
    kept = f"n1 {FIRST}: cordoned; team/vm keeps it until it ends\n"
    assert server.run("cordon", "n1", "-d", FIRST) == (0, kept)
    server.events = [
        lambda: setattr(server, "outage", ApiError(0, "no answer")),
        lambda: setattr(server, "outage", None),
        server.scene.held.clear,
    ]
    waited = f"{kept}Waiting for team/vm to end. Ctrl-C leaves the cordon.\nn1 {FIRST}: cordoned; no pod holds it\n"
    assert server.run("cordon", "n1", "-d", FIRST, "--wait") == (0, waited)


def test_a_wait_fails_when_someone_lifts_the_cordon(server):
    server.scene.held = {"n1": {"vm": ({GPU: 1}, [0])}}
    lifted = {"metadata": {"annotations": {f"{CORDON}0000-10-00.0": None}}}
    server.events = [lambda: None, lambda: server.patch(kinds.NODE, "n1", lifted)]
    code, output = server.run("cordon", "n1", "-d", FIRST, "--wait")
    assert (code, "someone has undone this cordon" in output) == (1, True)


@pytest.mark.parametrize("down", ["agent", "controller"])
def test_a_cordon_that_nobody_confirms_is_kept_and_the_command_fails(server, down):
    server.scene.out = {"n1": {0: faulty()}}  # being off offer already is no confirmation
    server.scene.silent |= {"n1"} if down == "agent" else set()
    server.scene.controller_ready = down != "controller"
    code, output = server.run("cordon", "n1", "-d", FIRST)
    assert (code, len(server.marks())) == (1, 1)
    assert {"agent": "the agent on n1 is down", "controller": "no controller pod is ready"}[down] in output

    server.events = [*[lambda: None] * 6, server.scene.silent.clear]
    server.events.append(lambda: setattr(server.scene, "controller_ready", True))
    code, output = server.run("cordon", "n1", "-d", FIRST, "--wait")
    assert (code, output.splitlines()[-1]) == (0, f"n1 {FIRST}: cordoned, and faulty (GpuUnreachable); no pod holds it")


def test_an_agent_of_the_first_release_is_named_at_once(server):
    server.scene.old.add("n1")
    began = server.scene.now
    for verb in ("cordon", "retire"):
        code, output = server.run(verb, "n1", "-d", FIRST)
        assert (code, f"not yet in force: the agent on n1 is too old to {verb}" in output) == (1, True)
    assert (server.scene.now, len(server.marks())) == (began, 2)
    assert (server.run("uncordon", "n1", "-d", FIRST)[0], server.marks()) == (0, {})


def test_a_publisher_that_is_not_ours_is_named(server):
    server.scene = Scene("n1").declare(BY_DRA).settle()
    code, output = server.run("cordon", "n1", "-d", FIRST, "--wait")
    assert (code, len(server.marks())) == (1, 1)
    assert "NVIDIA's DRA driver knows nothing of it" in output
    assert server.run("uncordon", "n1", "-d", FIRST)[0] == 0


def test_a_retired_gpu_can_be_named_after_it_has_left_the_report(server):
    command = "retire", "n1", "-d", FIRST, "--reason", "sent back"
    assert server.run(*command) == (0, f"n1 {FIRST}: retired for when it leaves the bus; until then it is free\n")
    server.scene.objects["GpuNode"]["n1"]["status"]["devices"] = []
    assert server.run(*command) == (0, f"n1 {FIRST}: retired; the node need not have it\n")
    server.scene.out = {"n1": {0: faulty("GpuMissing")}}
    said = f"n1 {FIRST}: not cordoned, but still faulty (GpuMissing): Power-cycle the node.\n"
    assert (server.run("uncordon", "n1", "-d", FIRST), server.marks()) == ((0, said), {})


@pytest.mark.parametrize("kind", [kinds.GPU_POOL, kinds.FABRIC_MANAGER_POLICY, kinds.DRA_DRIVER, kinds.GPU_NODE])
def test_each_command_names_a_deleted_crd(server, kind):
    server.absent = {kind}
    for command, code in ((["status"], 0), (["explain", "n1"], 1), (["cordon", "n1", "-d", FIRST], 1)):
        result = server.run(*command)
        assert result[0] == code
        assert re.match(f"(?i)error: CrdMissing: .* the CRD of {kind.name}; .*`pulumi up --refresh`", result[1])
