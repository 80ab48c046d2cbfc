"""The messages of pluginregistration.proto. Written by `make generated`: do not edit."""

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_POOL = DescriptorPool()
DESCRIPTOR = _POOL.AddSerializedFile(
    b'\n7gpu_fabric/publish/kubelet/api/pluginregistration.proto\x12\x12plugi'
    b'nregistration"\r\n\x0bInfoRequest"\x7f\n\nPluginInfo\x12\x12\n\x04type\x18\x01 \x01(\tR\x04type\x12\x12'
    b'\n\x04name\x18\x02 \x01(\tR\x04name\x12\x1a\n\x08endpoint\x18\x03 \x01(\tR\x08endpoint\x12-\n\x12supported_vers'
    b'ions\x18\x04 \x03(\tR\x11supportedVersions"W\n\x12RegistrationStatus\x12+\n\x11plugin_re'
    b'gistered\x18\x01 \x01(\x08R\x10pluginRegistered\x12\x14\n\x05error\x18\x02 \x01(\tR\x05error"\x1c\n\x1aRegist'
    b'rationStatusResponse2\xce\x01\n\x0cRegistration\x12J\n\x07GetInfo\x12\x1f.pluginregistr'
    b'ation.InfoRequest\x1a\x1e.pluginregistration.PluginInfo\x12r\n\x18NotifyRegis'
    b'trationStatus\x12&.pluginregistration.RegistrationStatus\x1a..pluginre'
    b'gistration.RegistrationStatusResponseb\x06proto3'
)

InfoRequest = GetMessageClass(DESCRIPTOR.message_types_by_name["InfoRequest"])
PluginInfo = GetMessageClass(DESCRIPTOR.message_types_by_name["PluginInfo"])
RegistrationStatus = GetMessageClass(DESCRIPTOR.message_types_by_name["RegistrationStatus"])
RegistrationStatusResponse = GetMessageClass(DESCRIPTOR.message_types_by_name["RegistrationStatusResponse"])
