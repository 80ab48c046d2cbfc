"""The messages of drahealth.proto. Written by `make generated`: do not edit."""

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_POOL = DescriptorPool()
DESCRIPTOR = _POOL.AddSerializedFile(
    b'\n.gpu_fabric/publish/kubelet/api/drahealth.proto\x12\x08v1alpha1"\x1b\n\x19No'
    b'deWatchResourcesRequest"N\n\x1aNodeWatchResourcesResponse\x120\n\x07devices'
    b'\x18\x01 \x03(\x0b2\x16.v1alpha1.DeviceHealthR\x07devices"\xe4\x01\n\x0cDeviceHealth\x122\n\x06devi'
    b'ce\x18\x01 \x01(\x0b2\x1a.v1alpha1.DeviceIdentifierR\x06device\x12;\n\x06health\x18\x02 \x01(\x0e2#.v'
    b'1alpha1.DeviceHealth.HealthStatusR\x06health\x12*\n\x11last_updated_time\x18\x03'
    b' \x01(\x03R\x0flastUpdatedTime"7\n\x0cHealthStatus\x12\x0b\n\x07UNKNOWN\x10\x00\x12\x0b\n\x07HEALTHY\x10\x01\x12'
    b'\r\n\tUNHEALTHY\x10\x02"P\n\x10DeviceIdentifier\x12\x1b\n\tpool_name\x18\x01 \x01(\tR\x08poolName\x12'
    b'\x1f\n\x0bdevice_name\x18\x02 \x01(\tR\ndeviceName2v\n\x11DRAResourceHealth\x12a\n\x12NodeWat'
    b'chResources\x12#.v1alpha1.NodeWatchResourcesRequest\x1a$.v1alpha1.Node'
    b'WatchResourcesResponse0\x01b\x06proto3'
)

NodeWatchResourcesRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["NodeWatchResourcesRequest"])
NodeWatchResourcesResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["NodeWatchResourcesResponse"])
DeviceHealth = GetMessageClass(DESCRIPTOR.message_types_by_name["DeviceHealth"])
DeviceIdentifier = GetMessageClass(DESCRIPTOR.message_types_by_name["DeviceIdentifier"])
