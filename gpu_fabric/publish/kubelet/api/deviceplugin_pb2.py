"""The messages of deviceplugin.proto. Written by `make generated`: do not edit."""

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_POOL = DescriptorPool()
DESCRIPTOR = _POOL.AddSerializedFile(
    b'\n1gpu_fabric/publish/kubelet/api/deviceplugin.proto\x12\x07v1beta1"\x07\n\x05'
    b'Empty"\xa4\x01\n\x0fRegisterRequest\x12\x18\n\x07version\x18\x01 \x01(\tR\x07version\x12\x1a\n\x08endpoint\x18'
    b'\x02 \x01(\tR\x08endpoint\x12#\n\rresource_name\x18\x03 \x01(\tR\x0cresourceName\x126\n\x07options\x18'
    b'\x04 \x01(\x0b2\x1c.v1beta1.DevicePluginOptionsR\x07options"\x90\x01\n\x13DevicePluginOpt'
    b'ions\x12,\n\x12pre_start_required\x18\x01 \x01(\x08R\x10preStartRequired\x12K\n"get_prefer'
    b'red_allocation_available\x18\x02 \x01(\x08R\x1fgetPreferredAllocationAvailable"'
    b'A\n\x14ListAndWatchResponse\x12)\n\x07devices\x18\x01 \x03(\x0b2\x0f.v1beta1.DeviceR\x07devic'
    b'es"c\n\x06Device\x12\x0e\n\x02ID\x18\x01 \x01(\tR\x02ID\x12\x16\n\x06health\x18\x02 \x01(\tR\x06health\x121\n\x08topology'
    b'\x18\x03 \x01(\x0b2\x15.v1beta1.TopologyInfoR\x08topology"7\n\x0cTopologyInfo\x12\'\n\x05nodes'
    b'\x18\x01 \x03(\x0b2\x11.v1beta1.NUMANodeR\x05nodes"\x1a\n\x08NUMANode\x12\x0e\n\x02ID\x18\x01 \x01(\x03R\x02ID"y\n\x1a'
    b'PreferredAllocationRequest\x12[\n\x12container_requests\x18\x01 \x03(\x0b2,.v1beta1'
    b'.ContainerPreferredAllocationRequestR\x11containerRequests"\xb5\x01\n#Cont'
    b'ainerPreferredAllocationRequest\x12/\n\x13available_deviceIDs\x18\x01 \x03(\tR\x12av'
    b'ailableDeviceIDs\x124\n\x16must_include_deviceIDs\x18\x02 \x03(\tR\x14mustIncludeDev'
    b'iceIDs\x12\'\n\x0fallocation_size\x18\x03 \x01(\x05R\x0eallocationSize"}\n\x1bPreferredAllo'
    b'cationResponse\x12^\n\x13container_responses\x18\x01 \x03(\x0b2-.v1beta1.ContainerP'
    b'referredAllocationResponseR\x12containerResponses"D\n$ContainerPrefe'
    b'rredAllocationResponse\x12\x1c\n\tdeviceIDs\x18\x01 \x03(\tR\tdeviceIDs"c\n\x0fAllocate'
    b'Request\x12P\n\x12container_requests\x18\x01 \x03(\x0b2!.v1beta1.ContainerAllocateR'
    b'equestR\x11containerRequests";\n\x18ContainerAllocateRequest\x12\x1f\n\x0bdevices'
    b'_ids\x18\x01 \x03(\tR\ndevicesIds"g\n\x10AllocateResponse\x12S\n\x13container_response'
    b's\x18\x01 \x03(\x0b2".v1beta1.ContainerAllocateResponseR\x12containerResponses"'
    b'\xfa\x01\n\x19ContainerAllocateResponse\x12@\n\x04envs\x18\x01 \x03(\x0b2,.v1beta1.ContainerA'
    b'llocateResponse.EnvsEntryR\x04envs\x12-\n\x07devices\x18\x03 \x03(\x0b2\x13.v1beta1.Devic'
    b'eSpecR\x07devices\x123\n\x0bcdi_devices\x18\x05 \x03(\x0b2\x12.v1beta1.CDIDeviceR\ncdiDevi'
    b'ces\x1a7\n\tEnvsEntry\x12\x10\n\x03key\x18\x01 \x01(\tR\x03key\x12\x14\n\x05value\x18\x02 \x01(\tR\x05value:\x028\x01"r\n\n'
    b'DeviceSpec\x12%\n\x0econtainer_path\x18\x01 \x01(\tR\rcontainerPath\x12\x1b\n\thost_path\x18\x02'
    b' \x01(\tR\x08hostPath\x12 \n\x0bpermissions\x18\x03 \x01(\tR\x0bpermissions"\x1f\n\tCDIDevice\x12\x12\n'
    b'\x04name\x18\x01 \x01(\tR\x04name";\n\x18PreStartContainerRequest\x12\x1f\n\x0bdevices_ids\x18\x01 \x03'
    b'(\tR\ndevicesIds"\x1b\n\x19PreStartContainerResponse2D\n\x0cRegistration\x124\n\x08R'
    b'egister\x12\x18.v1beta1.RegisterRequest\x1a\x0e.v1beta1.Empty2\x99\x03\n\x0cDevicePlug'
    b'in\x12F\n\x16GetDevicePluginOptions\x12\x0e.v1beta1.Empty\x1a\x1c.v1beta1.DevicePlu'
    b'ginOptions\x12?\n\x0cListAndWatch\x12\x0e.v1beta1.Empty\x1a\x1d.v1beta1.ListAndWatc'
    b'hResponse0\x01\x12c\n\x16GetPreferredAllocation\x12#.v1beta1.PreferredAllocat'
    b'ionRequest\x1a$.v1beta1.PreferredAllocationResponse\x12?\n\x08Allocate\x12\x18.v'
    b'1beta1.AllocateRequest\x1a\x19.v1beta1.AllocateResponse\x12Z\n\x11PreStartCon'
    b'tainer\x12!.v1beta1.PreStartContainerRequest\x1a".v1beta1.PreStartCont'
    b'ainerResponseb\x06proto3'
)

Empty = GetMessageClass(DESCRIPTOR.message_types_by_name["Empty"])
RegisterRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["RegisterRequest"])
DevicePluginOptions = GetMessageClass(DESCRIPTOR.message_types_by_name["DevicePluginOptions"])
ListAndWatchResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["ListAndWatchResponse"])
Device = GetMessageClass(DESCRIPTOR.message_types_by_name["Device"])
TopologyInfo = GetMessageClass(DESCRIPTOR.message_types_by_name["TopologyInfo"])
NUMANode = GetMessageClass(DESCRIPTOR.message_types_by_name["NUMANode"])
PreferredAllocationRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["PreferredAllocationRequest"])
ContainerPreferredAllocationRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["ContainerPreferredAllocationRequest"])
PreferredAllocationResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["PreferredAllocationResponse"])
ContainerPreferredAllocationResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["ContainerPreferredAllocationResponse"])
AllocateRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["AllocateRequest"])
ContainerAllocateRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["ContainerAllocateRequest"])
AllocateResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["AllocateResponse"])
ContainerAllocateResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["ContainerAllocateResponse"])
DeviceSpec = GetMessageClass(DESCRIPTOR.message_types_by_name["DeviceSpec"])
CDIDevice = GetMessageClass(DESCRIPTOR.message_types_by_name["CDIDevice"])
PreStartContainerRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["PreStartContainerRequest"])
PreStartContainerResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["PreStartContainerResponse"])
