from typing import Annotated

import pytest
from pydantic import create_model

from gpu_fabric.spec import ClusterSpec
from gpu_fabric.spec.base.marks import OUTPUT, PLAIN, OnChange, marks_of, must_be_plain
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.guest.vm import KataPodSpec, VirtualMachineSpec
from gpu_fabric.spec.standalone import StandaloneDraDriver, StandalonePolicy, StandalonePool

ROOTS = [ClusterSpec, StandalonePool, StandalonePolicy, StandaloneDraDriver, VirtualMachineSpec, KataPodSpec]


def fields_under(model, path=()):
    for name, marks in marks_of(model).items():
        yield (*path, name), marks
        if marks.model:
            yield from fields_under(marks.model, (*path, name))


@pytest.mark.parametrize("root", ROOTS)
def test_every_declared_field_has_its_marks(root):
    assert {path[0] for path, _ in fields_under(root)} == root.model_fields.keys()


@pytest.mark.parametrize(
    "annotation",
    [
        int,
        Annotated[int, OnChange.DRAIN],
        Annotated[int, OUTPUT],
        Annotated[int, OnChange.DRAIN, OUTPUT, PLAIN],
        Annotated[int, OnChange.BY_KEY, OUTPUT],
    ],
)
def test_a_field_that_does_not_say_both_is_refused(annotation):
    with pytest.raises(TypeError, match=r"Later\.count"):
        marks_of(create_model("Later", __base__=Model, count=(annotation, 0)))


def test_the_keys_that_cannot_be_outputs():
    """A key that joins these breaks programs that give it an Output."""
    in_pool = """name workload fabric_manager fabric_manager.driver fabric_manager.driver.source dra
        dra.standard_device_classes device_plugin device_plugin.enabled device_plugin.pass_device_specs
        node_image node_image.os node_image.variant container_gpus dra.driver whole_board"""
    expected = {"wait", "timeout_seconds", "monitoring", "monitoring.alerts", "monitoring.dashboard", "pools"}
    expected |= {"accept_warnings", "quotas", "quotas.gpus", "quotas.sizes"}
    plain = {".".join(path) for path, marks in fields_under(ClusterSpec) if marks.plain}
    assert plain == expected | {f"pools.{key}" for key in in_pool.split()}


def test_a_path_is_followed_in_any_spelling_and_a_label_is_no_key():
    assert must_be_plain(ClusterSpec, ("Pools", 0))
    assert must_be_plain(ClusterSpec, ("pools", 0, "Node-Image", "OS"))
    assert not must_be_plain(ClusterSpec, ("pools", 0, "fabricManager", "driver", "os"))
    assert not must_be_plain(ClusterSpec, ("pools", 0, "nodeSelector", "name"))
    assert not must_be_plain(ClusterSpec, ("unknown", "name"))
