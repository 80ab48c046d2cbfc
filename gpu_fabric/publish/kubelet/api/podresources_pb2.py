"""The messages of podresources.proto. Written by `make generated`: do not edit."""

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_POOL = DescriptorPool()
DESCRIPTOR = _POOL.AddSerializedFile(
    b'\n1gpu_fabric/publish/kubelet/api/podresources.proto\x12\x02v1"\x19\n\x17ListP'
    b'odResourcesRequest"Q\n\x18ListPodResourcesResponse\x125\n\rpod_resources\x18'
    b'\x01 \x03(\x0b2\x10.v1.PodResourcesR\x0cpodResources"x\n\x0cPodResources\x12\x12\n\x04name\x18\x01 '
    b'\x01(\tR\x04name\x12\x1c\n\tnamespace\x18\x02 \x01(\tR\tnamespace\x126\n\ncontainers\x18\x03 \x03(\x0b2\x16.v1'
    b'.ContainerResourcesR\ncontainers"\x9a\x01\n\x12ContainerResources\x12\x12\n\x04name\x18\x01'
    b' \x01(\tR\x04name\x12.\n\x07devices\x18\x02 \x03(\x0b2\x14.v1.ContainerDevicesR\x07devices\x12@\n\x11dy'
    b'namic_resources\x18\x05 \x03(\x0b2\x13.v1.DynamicResourceR\x10dynamicResources"V\n\x10'
    b'ContainerDevices\x12#\n\rresource_name\x18\x01 \x01(\tR\x0cresourceName\x12\x1d\n\ndevice_'
    b'ids\x18\x02 \x03(\tR\tdeviceIds"\x95\x01\n\x0fDynamicResource\x12\x1d\n\nclaim_name\x18\x02 \x01(\tR\tcl'
    b"aimName\x12'\n\x0fclaim_namespace\x18\x03 \x01(\tR\x0eclaimNamespace\x12:\n\x0fclaim_resour"
    b'ces\x18\x04 \x03(\x0b2\x11.v1.ClaimResourceR\x0eclaimResources"\x9e\x01\n\rClaimResource\x12.'
    b'\n\x0bcdi_devices\x18\x01 \x03(\x0b2\r.v1.CDIDeviceR\ncdiDevices\x12\x1f\n\x0bdriver_name\x18\x02 '
    b'\x01(\tR\ndriverName\x12\x1b\n\tpool_name\x18\x03 \x01(\tR\x08poolName\x12\x1f\n\x0bdevice_name\x18\x04 \x01('
    b'\tR\ndeviceName"\x1f\n\tCDIDevice\x12\x12\n\x04name\x18\x01 \x01(\tR\x04name"\x1d\n\x1bAllocatableRes'
    b'ourcesRequest"N\n\x1cAllocatableResourcesResponse\x12.\n\x07devices\x18\x01 \x03(\x0b2\x14'
    b'.v1.ContainerDevicesR\x07devices"X\n\x16GetPodResourcesRequest\x12\x19\n\x08pod_n'
    b'ame\x18\x01 \x01(\tR\x07podName\x12#\n\rpod_namespace\x18\x02 \x01(\tR\x0cpodNamespace"P\n\x17GetPo'
    b'dResourcesResponse\x125\n\rpod_resources\x18\x01 \x01(\x0b2\x10.v1.PodResourcesR\x0cpod'
    b'Resources2\xf5\x01\n\x12PodResourcesLister\x12A\n\x04List\x12\x1b.v1.ListPodResourcesRe'
    b'quest\x1a\x1c.v1.ListPodResourcesResponse\x12\\\n\x17GetAllocatableResources\x12\x1f'
    b'.v1.AllocatableResourcesRequest\x1a .v1.AllocatableResourcesRespons'
    b'e\x12>\n\x03Get\x12\x1a.v1.GetPodResourcesRequest\x1a\x1b.v1.GetPodResourcesRespons'
    b'eb\x06proto3'
)

ListPodResourcesRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["ListPodResourcesRequest"])
ListPodResourcesResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["ListPodResourcesResponse"])
PodResources = GetMessageClass(DESCRIPTOR.message_types_by_name["PodResources"])
ContainerResources = GetMessageClass(DESCRIPTOR.message_types_by_name["ContainerResources"])
ContainerDevices = GetMessageClass(DESCRIPTOR.message_types_by_name["ContainerDevices"])
DynamicResource = GetMessageClass(DESCRIPTOR.message_types_by_name["DynamicResource"])
ClaimResource = GetMessageClass(DESCRIPTOR.message_types_by_name["ClaimResource"])
CDIDevice = GetMessageClass(DESCRIPTOR.message_types_by_name["CDIDevice"])
AllocatableResourcesRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["AllocatableResourcesRequest"])
AllocatableResourcesResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["AllocatableResourcesResponse"])
GetPodResourcesRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["GetPodResourcesRequest"])
GetPodResourcesResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["GetPodResourcesResponse"])
