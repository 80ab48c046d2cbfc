"""The generated stubs. tests/tools checks that they are up to date, and tests/kubelet runs them against a kubelet."""

import pytest
from google.protobuf import descriptor_pool

from gpu_fabric.publish.kubelet.api import deviceplugin_pb2, podresources_pb2


@pytest.mark.parametrize("message", [deviceplugin_pb2.Device, podresources_pb2.PodResources])
def test_the_default_descriptor_pool_is_left_to_other_packages(message):
    assert message.DESCRIPTOR.full_name in ("v1beta1.Device", "v1.PodResources")
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName(message.DESCRIPTOR.full_name)
