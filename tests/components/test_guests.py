"""GpuVirtualMachine and kata_pod under Pulumi's mocks."""

import asyncio
import json

import pulumi
import pytest
from pulumi.runtime import rpc

from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.manifests.guest.vm import kata_pod_spec, virtual_machine_objects
from gpu_fabric.spec.guest.pool import Toleration
from gpu_fabric.spec.guest.vm import KataPodSpec, VirtualMachineSpec
from pulumi_gpu_fabric.virtual_machine import (
    GpuVirtualMachine,
    GpuVirtualMachineArgs,
    KataPodArgs,
    TolerationArgs,
    kata_pod,
)
from tests.spec.declarations import SHARED, dra_pool, kata, pool, vm

IMAGE = "example.com/disk:1"


class Recorder(pulumi.runtime.Mocks):
    def __init__(self):
        self.inputs = {}

    def new_resource(self, args):
        self.inputs[args.name] = args.inputs
        return args.name, args.inputs

    def call(self, args):
        raise NotImplementedError


@pytest.fixture
def run():
    """Runs a program, and gives the inputs of each resource by name."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.set_exception_handler(lambda *_: None)  # a refusal fails many futures, of which the test awaits one

    def run(program, *, preview=False):
        recorder = Recorder()
        pulumi.runtime.set_mocks(recorder, preview=preview)

        @pulumi.runtime.test
        def whole():
            program()

        whole()
        return recorder.inputs

    yield run
    pending = asyncio.all_tasks(loop)
    loop.run_until_complete(asyncio.gather(*pending, return_exceptions=True))
    pulumi.runtime.settings.SETTINGS.outputs.clear()


def referenced(spec):
    """As a stack reference delivers it."""
    return pulumi.Output.from_input(json.loads(json.dumps(pool_output(spec)), parse_int=float))


def unknown():
    def ready(value):
        future = asyncio.get_event_loop().create_future()
        future.set_result(value)
        return future

    return pulumi.Output(set(), ready(None), ready(False))


@pytest.mark.parametrize(
    ("typed", "model"),
    [(GpuVirtualMachineArgs, VirtualMachineSpec), (KataPodArgs, KataPodSpec), (TolerationArgs, Toleration)],
)
def test_the_typed_arguments_are_those_of_the_model(typed, model):
    assert typed.__annotations__.keys() == model.model_fields.keys()


@pytest.mark.parametrize("deliver", [pool_output, referenced])
@pytest.mark.parametrize("spec", [pool(**SHARED), dra_pool(**SHARED)], ids=["plugin", "dra"])
def test_the_children_are_the_same_from_a_plain_pool_and_a_referenced_one(run, spec, deliver):
    inputs = run(lambda: GpuVirtualMachine("trainer", {"pool": deliver(spec), "gpus": 2}, image=IMAGE))

    expected = virtual_machine_objects(vm(spec, gpus=2), "trainer")
    assert inputs.keys() == {"trainer", *(f"trainer-{role}" for role in expected)}
    for role, obj in expected.items():
        assert inputs[f"trainer-{role}"]["spec"] == obj["spec"]
        assert inputs[f"trainer-{role}"]["metadata"]["name"] == obj["metadata"]["name"]


def test_secret_user_data_stays_secret_and_leaves_the_names_readable(run):
    def program():
        GpuVirtualMachine("vm", pool=referenced(dra_pool()), image=IMAGE, user_data=pulumi.Output.secret("password"))

    inputs = run(program)
    assert rpc.is_rpc_secret(inputs["vm-virtual-machine"]["spec"])
    assert inputs["vm-virtual-machine"]["metadata"]["name"] == "vm"
    assert inputs["vm-claim-template"]["metadata"]["name"].startswith("vm-gpus-")


def test_an_unknown_image_leaves_the_names_known(run):
    inputs = run(lambda: GpuVirtualMachine("vm", pool=referenced(dra_pool()), image=unknown()), preview=True)
    assert inputs["vm-virtual-machine"]["metadata"]["name"] == "vm"
    assert inputs["vm-claim-template"]["metadata"]["name"].startswith("vm-gpus-")


def test_an_unknown_pool_still_previews_the_vm(run):
    inputs = run(lambda: GpuVirtualMachine("vm", pool=unknown(), image=IMAGE), preview=True)
    assert inputs.keys() == {"vm", "vm-virtual-machine"}


def test_plain_mistakes_are_reported_together_while_the_pool_is_unknown(run):
    with pytest.raises(pulumi.RunError) as caught:
        run(lambda: GpuVirtualMachine("My VM", pool=unknown(), memory="lots"), preview=True)
    assert "3 mistakes in GpuVirtualMachine 'My VM'" in str(caught.value)
    assert 'name = "My VM": is not a VM\'s name' in str(caught.value)


def test_a_count_that_a_referenced_pool_lacks_is_refused(run):
    with pytest.raises(pulumi.RunError, match="is not a partition size of pool hgx"):
        run(lambda: GpuVirtualMachine("vm", pool=referenced(pool(**SHARED)), image=IMAGE, gpus=3), preview=True)


def test_kata_pod_takes_a_referenced_pool(run):
    spec, seen = pool(workload="kata", **SHARED), []
    run(lambda: kata_pod(pool=referenced(spec), gpus=2, image="example.com/app:1").apply(seen.append))
    assert seen == [kata_pod_spec(kata(spec, gpus=2))]
