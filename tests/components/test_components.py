"""The components against Pulumi's mocks."""

import asyncio
import contextlib
import contextvars
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pulumi
import pytest
from pulumi.runtime import mocks, rpc, settings
from pulumi.runtime.stack import wait_for_rpcs
from pulumi.runtime.sync_await import _sync_await

from gpu_fabric.manifests.cluster import render
from gpu_fabric.spec import ClusterSpec, names
from gpu_fabric.spec.base.marks import PLACEHOLDER
from pulumi_gpu_fabric import DraDriver, FabricManagerPolicy, GpuPassthroughCluster, GpuPool

POOL = {"name": "hgx", "node_selector": {"example.com/pool": "hgx"}}
SHARED = {"mode": "shared-nvswitch", "driver": {"version": "595.91.07", "os": "ubuntu24.04"}}
FULL = POOL | {"fabric_manager": SHARED, "device_plugin": {"enabled": False}, "dra": {"enabled": True}}
LIVE_SPEC = {"nodeSelector": {"a": "b"}, "devicePlugin": {"enabled": False}}
SETTLED = {"phase": "Ready", "progress": "Settled", "nodes": {"total": 1, "ready": 1}, "gpus": 8}


class Engine(mocks.Mocks):
    def __init__(self, status):
        self.status = status
        self.inputs, self.requests, self.logs = {}, {}, []

    def new_resource(self, args):
        if args.resource_id and self.status is None:
            return args.resource_id, {}
        if args.resource_id:
            return args.resource_id, {"metadata": {"name": args.resource_id}, "spec": LIVE_SPEC, "status": self.status}
        self.inputs[args.name] = args.inputs
        return args.inputs.get("metadata", {}).get("name", args.name), args.inputs

    def call(self, args):
        raise AssertionError(args.token)

    def waits_for(self, name):
        found, pending = set(), [name]
        while pending:
            direct = {urn.rpartition("::")[2] for urn in self.requests[pending.pop()].dependencies}
            pending += (direct - found) & self.requests.keys()
            found |= direct
        return found


class Monitor(mocks.MockMonitor):
    def RegisterResource(self, request):  # noqa: N802
        self.mocks.requests[request.name] = request
        return super().RegisterResource(request)

    def ReadResource(self, request):  # noqa: N802
        self.mocks.requests[request.name] = request
        return super().ReadResource(request)


@pytest.fixture
def run(monkeypatch):
    def run_program(program, *, preview=False, status=SETTLED):
        engine = Engine(status)
        monkeypatch.setattr(pulumi.log, "warn", lambda message, *_: engine.logs.append(message))

        def inside():
            asyncio.set_event_loop(loop)
            settings.ROOT.set(None)
            mocks.set_mocks(engine, preview=preview, monitor=Monitor(engine))
            settings.SETTINGS.rpc_manager.clear()
            settings.SETTINGS.outputs.clear()
            result = pulumi.Output.from_input(program())
            try:
                engine.result = _sync_await(result.future())
            finally:
                _sync_await(wait_for_rpcs())

        def finish_outputs():
            """Those that a failed program has left."""
            if pending := asyncio.all_tasks(loop):
                loop.run_until_complete(asyncio.wait(pending, timeout=1))

        # In a thread, since Pulumi records every resource's stack, and pytest's is deep.
        with contextlib.closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
            loop.set_default_executor(ThreadPoolExecutor(1))
            context = contextvars.copy_context()
            ran = thread.submit(context.run, inside)
            thread.submit(context.run, finish_outputs).result()
        ran.result()
        return engine

    return run_program


def cluster(*pools, opts=None, **arguments):
    return GpuPassthroughCluster("gpus", {"image": "image:1", "pools": list(pools)} | arguments, opts)


def unknown():
    return pulumi.Output.from_input(None).apply(lambda _: pulumi.output.UNKNOWN)


def without_pulumi(obj):
    """Less what only a Pulumi program can say: how to wait, and who the owner is."""
    if obj["metadata"]["name"] == names.INSTALLATION and obj["kind"] == "ValidatingAdmissionPolicy":
        assert "in stack project/stack" in obj["spec"]["validations"].pop()["message"]
    kept = {
        key: value
        for key, value in obj["metadata"].pop("annotations", {}).items()
        if not key.startswith(("pulumi.com/", "owner."))
    }
    return obj | {"metadata": obj["metadata"] | ({"annotations": kept} if kept else {})}


@pytest.mark.parametrize("wrap", [lambda value: value, pulumi.Output.from_input], ids=["plain", "outputs"])
def test_the_resources_are_the_objects_that_render_prints(run, wrap):
    def arguments(wrap):
        driver = {"version": wrap("595.91.07"), "os": wrap("ubuntu24.04")}
        pool = FULL | {
            "node_selector": {"a": wrap("b")},
            "fabric_manager": {"mode": wrap("shared-nvswitch"), "driver": driver},
        }
        pool |= {"max_unavailable": wrap(3), "devices": {"ids": [wrap("10de:2901")]}}
        return {"image": wrap("image:1"), "namespace": wrap("gpus"), "image_pull_secrets": wrap(["a"]), "pools": [pool]}

    engine = run(lambda: GpuPassthroughCluster("gpus", **arguments(wrap)).status)
    made = [without_pulumi(each) for each in engine.inputs.values() if "kind" in each]
    rendered = render(ClusterSpec.parse(arguments(lambda value: value)))
    assert len(made) == len(rendered)
    assert [obj for obj in rendered if obj not in made] == []
    assert engine.result == {"hgx": {"phase": "Ready", "nodes": {"total": 1, "ready": 1}, "gpus": 8}}


def test_child_names_never_change(run):
    """They are public: Pulumi replaces a resource whose name, type or parent changes."""
    pools = [
        FULL,
        POOL | {"name": "vms", "node_selector": {"a": "b"}},
        POOL | {"name": "pods", "workload": "container"},
    ]
    engine = run(lambda: cluster(*pools).status)
    made = {
        f"{r.parent.rpartition('::')[2]} > {r.name} ({r.type})" for r in engine.requests.values() if "gpus" in r.name
    }
    released = set(Path(__file__).with_name("child_names.txt").read_text().splitlines())
    assert released - made == set()
    assert len(released) > 40


def test_things_are_made_before_what_needs_them_and_so_deleted_after(run):
    engine = run(lambda: cluster(FULL).status)
    daemon_sets = {name for name, inputs in engine.inputs.items() if inputs.get("kind") == "DaemonSet"}
    assert len(daemon_sets) == 3
    assert engine.waits_for("gpus-pool-hgx-object") >= daemon_sets | {
        *("gpus-pool-hgx-fabric-object", "gpus-pool-hgx-dra-object", "gpus-installation", "gpus-controller"),
        *("gpus-controller-cluster-binding", "gpus-crd-gpupools", "gpus-namespace"),
    }
    assert "gpus-agent-policy-binding" in engine.waits_for("gpus-agent")
    for name in daemon_sets:
        assert engine.inputs[name]["metadata"]["annotations"]["pulumi.com/skipAwait"] == "true"


def test_children_inherit_the_provider(run):
    def program():
        provider = pulumi.ProviderResource("kubernetes", "prod")
        return cluster(FULL, opts=pulumi.ResourceOptions(provider=provider)).status

    children = [request for request in run(program).requests.values() if request.type.startswith("kubernetes:")]
    assert {request.provider.split("::")[-2] for request in children} == {"prod"}


def test_a_secret_is_secret_wherever_it_goes_and_nowhere_else(run):
    engine = run(lambda: cluster(POOL, image=pulumi.Output.secret("hush:1")).status)
    holding = {name for name, inputs in engine.inputs.items() if "hush" in json.dumps(inputs)}
    secret = {name for name, inputs in engine.inputs.items() if rpc._special_secret_sig in json.dumps(inputs)}
    assert holding == secret == {"gpus-agent", "gpus-controller"}
    assert all(rpc.is_rpc_secret(engine.inputs[name]["spec"]) for name in holding)


def test_an_invalid_secret_is_not_printed(run):
    with pytest.raises(pulumi.RunError, match="image: is not an image reference") as caught:
        run(lambda: cluster(POOL, image=pulumi.Output.secret("hush hush")).status)
    assert "hush" not in str(caught.value)


def test_an_unknown_image_still_previews_every_resource_and_the_pools_output(run):
    engine = run(lambda: cluster(FULL, image=unknown()).pools, preview=True)
    assert engine.inputs.keys() == run(lambda: cluster(FULL).status).inputs.keys()
    assert engine.inputs["gpus-pool-hgx-object"]["spec"]["nodeSelector"] == {"example.com/pool": "hgx"}
    assert engine.result["hgx"]["name"] == "hgx"


def test_only_the_metadata_that_a_secret_went_into_is_secret(run):
    named_like_a_placeholder = POOL | {"name": PLACEHOLDER, "workload": "container"}
    engine = run(lambda: cluster(named_like_a_placeholder, namespace=pulumi.Output.secret("hush")).status)
    metadata = engine.requests[f"gpus-pool-{PLACEHOLDER}-device-plugin"].object["metadata"]
    assert metadata["name"] == f"gpu-fabric-plugin-{PLACEHOLDER}"
    assert rpc._special_secret_sig in metadata["namespace"].values()
    assert rpc._special_secret_sig in engine.requests["gpus-namespace"].object["metadata"]["name"].values()


def test_one_feature_gate_may_be_an_output(run):
    def program():
        dra = {"enabled": True, "feature_gates": {"TimeSlicingSettings": pulumi.Output.from_input(True)}}
        return cluster(FULL | {"dra": dra}).status

    engine = run(program)
    assert "TimeSlicingSettings=true" in json.dumps(engine.inputs["gpus-pool-hgx-dra-daemonset"])


def test_warnings_wait_for_the_dra_image_whose_tag_they_read(run):
    def program():
        dra = {"enabled": True, "version": "v0.5.0", "image": pulumi.Output.from_input("a.io/dra:v0.4.1")}
        return cluster(FULL | {"dra": dra}).status

    (warning,) = run(program).logs
    assert "is tagged v0.4.1" in warning


def test_an_output_that_decides_what_exists_is_reported_with_the_other_mistakes(run):
    with pytest.raises(pulumi.RunError) as caught:
        run(lambda: cluster(POOL | {"workload": pulumi.Output.from_input("kata"), "max_failed": -1}))
    assert "pools[0].workload: decides which resources exist" in str(caught.value)
    assert "pools[0].maxFailed = -1" in str(caught.value)


def test_a_failed_pool_fails_an_update_but_only_warns_a_preview(run):
    failed = SETTLED | {"phase": "Failed", "errors": ["node a: NoIommu"], "warnings": ["node b: Unreachable"]}
    with pytest.raises(pulumi.RunError, match=r"node a: NoIommu\n.*`pulumi destroy`.*--run-program=false"):
        run(lambda: cluster(POOL).pools, status=failed)
    logs = run(lambda: cluster(POOL).status, status=failed, preview=True).logs
    assert logs == ["GpuPool hgx: node b: Unreachable [unreachable]", "GpuPool hgx has failed:\n  - node a: NoIommu"]


def test_a_pool_that_is_still_moving_says_so(run):
    logs = run(lambda: cluster(POOL).status, status=SETTLED | {"progress": "1 of 2 nodes ready"}).logs
    assert "still changing (1 of 2 nodes ready)" in logs[0]


def test_wait_accepted_waits_for_nothing(run):
    engine = run(lambda: cluster(POOL, wait="accepted").status, status={"errors": ["never read"]})
    assert engine.result == {"hgx": {"phase": "Accepted"}}
    assert "waitFor" not in json.dumps(engine.inputs)


@pytest.fixture
def rendering(monkeypatch):
    monkeypatch.setenv("PULUMI_CONFIG", json.dumps({"kubernetes:renderYamlToDirectory": "out"}))


@pytest.mark.usefixtures("rendering")
def test_a_default_provider_that_only_writes_files_is_not_read_from(run):
    engine = run(lambda: cluster(POOL).status)
    assert engine.result == {"hgx": {"phase": "Accepted"}}
    assert "gpus-pool-hgx-status" not in engine.requests
    with pytest.raises(pulumi.RunError, match="move it into the pool's `fabricManager` key"):
        run(lambda: FabricManagerPolicy("nvlink", pool="hgx").status)

    def with_a_cluster():
        return cluster(POOL, opts=pulumi.ResourceOptions(provider=pulumi.ProviderResource("kubernetes", "prod"))).status

    assert run(with_a_cluster).result["hgx"]["phase"] == "Ready"


def test_an_explicit_provider_that_only_writes_files_shows_by_its_empty_reads(run):
    (warning,) = run(lambda: cluster(POOL).status, status=None).logs
    assert "with `renderYamlToDirectory`, set `wait: accepted`" in warning
    with pytest.raises(pulumi.RunError, match="move it into the pool's `dra` key"):
        run(lambda: DraDriver("dra", pool="hgx").status, status=None)


def test_attachments_on_their_own_follow_the_live_pool(run):
    def program():
        policy = FabricManagerPolicy("nvlink", pool="hgx", **SHARED)
        return [policy.status, DraDriver("dra", {"pool": pulumi.Output.from_input("hgx"), "enabled": True}).status]

    declaration = {"nodeSelector": {"a": "b"}, "devicePlugin": {"enabled": False}, "fabricManager": SHARED}
    engine = run(program, status=SETTLED | {"declaration": declaration})
    assert engine.inputs["nvlink-object"]["metadata"]["name"] == "hgx.standalone"
    assert engine.inputs["dra-object"]["metadata"]["name"] == "hgx.standalone"
    assert "FabricManagerPartitioning=true" in json.dumps(engine.inputs["dra-daemonset"])


@pytest.mark.parametrize(
    "again",
    [lambda: FabricManagerPolicy("again", pool="hgx"), lambda: GpuPool("again", **POOL)],
    ids=["policy", "pool"],
)
def test_declaring_a_thing_both_ways_is_an_error(run, again):
    with pytest.raises(pulumi.RunError, match="of pool hgx is declared twice"):
        run(lambda: [cluster(FULL).status, again().status])


def test_a_policy_on_its_own_is_refused_where_an_inline_dra_driver_could_not_follow_it(run, monkeypatch):
    monkeypatch.setitem(LIVE_SPEC, "expects", [{"kind": "DraDriver", "name": "hgx", "revision": "r"}])
    status = SETTLED | {
        "declaration": {"nodeSelector": {"a": "b"}, "devicePlugin": {"enabled": False}, "dra": {"enabled": True}}
    }
    with pytest.raises(pulumi.RunError, match="declares `dra` inline"):
        run(lambda: FabricManagerPolicy("nvlink", pool="hgx", **SHARED).status, status=status)


def test_args_and_keywords_may_not_repeat_each_other(run):
    with pytest.raises(pulumi.RunError, match="name: is given both in args and as a keyword"):
        run(lambda: GpuPool("pool", POOL, name="other"))
