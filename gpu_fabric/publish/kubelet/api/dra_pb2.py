"""The messages of dra.proto. Written by `make generated`: do not edit."""

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_POOL = DescriptorPool()
DESCRIPTOR = _POOL.AddSerializedFile(
    b'\n(gpu_fabric/publish/kubelet/api/dra.proto\x12\x1ek8s.io.kubelet.pkg.a'
    b'pis.dra.v1"K\n\x05Claim\x12\x1c\n\tnamespace\x18\x01 \x01(\tR\tnamespace\x12\x10\n\x03uid\x18\x02 \x01(\tR\x03'
    b'uid\x12\x12\n\x04name\x18\x03 \x01(\tR\x04name"\\\n\x1bNodePrepareResourcesRequest\x12=\n\x06claims'
    b'\x18\x01 \x03(\x0b2%.k8s.io.kubelet.pkg.apis.dra.v1.ClaimR\x06claims"\xf8\x01\n\x1cNodePr'
    b'epareResourcesResponse\x12`\n\x06claims\x18\x01 \x03(\x0b2H.k8s.io.kubelet.pkg.apis'
    b'.dra.v1.NodePrepareResourcesResponse.ClaimsEntryR\x06claims\x1av\n\x0bClai'
    b'msEntry\x12\x10\n\x03key\x18\x01 \x01(\tR\x03key\x12Q\n\x05value\x18\x02 \x01(\x0b2;.k8s.io.kubelet.pkg.ap'
    b'is.dra.v1.NodePrepareResourceResponseR\x05value:\x028\x01"u\n\x1bNodePrepareR'
    b'esourceResponse\x12@\n\x07devices\x18\x01 \x03(\x0b2&.k8s.io.kubelet.pkg.apis.dra.v'
    b'1.DeviceR\x07devices\x12\x14\n\x05error\x18\x02 \x01(\tR\x05error"\x91\x01\n\x06Device\x12#\n\rrequest_na'
    b'mes\x18\x01 \x03(\tR\x0crequestNames\x12\x1b\n\tpool_name\x18\x02 \x01(\tR\x08poolName\x12\x1f\n\x0bdevice_n'
    b'ame\x18\x03 \x01(\tR\ndeviceName\x12$\n\x0ecdi_device_ids\x18\x04 \x03(\tR\x0ccdiDeviceIds"^\n\x1dN'
    b'odeUnprepareResourcesRequest\x12=\n\x06claims\x18\x01 \x03(\x0b2%.k8s.io.kubelet.pk'
    b'g.apis.dra.v1.ClaimR\x06claims"\xfe\x01\n\x1eNodeUnprepareResourcesResponse\x12b'
    b'\n\x06claims\x18\x01 \x03(\x0b2J.k8s.io.kubelet.pkg.apis.dra.v1.NodeUnprepareRes'
    b'ourcesResponse.ClaimsEntryR\x06claims\x1ax\n\x0bClaimsEntry\x12\x10\n\x03key\x18\x01 \x01(\tR\x03'
    b'key\x12S\n\x05value\x18\x02 \x01(\x0b2=.k8s.io.kubelet.pkg.apis.dra.v1.NodeUnprepar'
    b'eResourceResponseR\x05value:\x028\x01"5\n\x1dNodeUnprepareResourceResponse\x12\x14\n'
    b'\x05error\x18\x01 \x01(\tR\x05error2\xb9\x02\n\tDRAPlugin\x12\x91\x01\n\x14NodePrepareResources\x12;.k8s'
    b'.io.kubelet.pkg.apis.dra.v1.NodePrepareResourcesRequest\x1a<.k8s.io'
    b'.kubelet.pkg.apis.dra.v1.NodePrepareResourcesResponse\x12\x97\x01\n\x16NodeUn'
    b'prepareResources\x12=.k8s.io.kubelet.pkg.apis.dra.v1.NodeUnprepareR'
    b'esourcesRequest\x1a>.k8s.io.kubelet.pkg.apis.dra.v1.NodeUnprepareRe'
    b'sourcesResponseb\x06proto3'
)

Claim = GetMessageClass(DESCRIPTOR.message_types_by_name["Claim"])
NodePrepareResourcesRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["NodePrepareResourcesRequest"])
NodePrepareResourcesResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["NodePrepareResourcesResponse"])
NodePrepareResourceResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["NodePrepareResourceResponse"])
Device = GetMessageClass(DESCRIPTOR.message_types_by_name["Device"])
NodeUnprepareResourcesRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["NodeUnprepareResourcesRequest"])
NodeUnprepareResourcesResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["NodeUnprepareResourcesResponse"])
NodeUnprepareResourceResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["NodeUnprepareResourceResponse"])
