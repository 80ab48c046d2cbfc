"""The remote methods of pluginregistration.proto. Written by `make generated`: do not edit."""

from gpu_fabric.publish.kubelet import rpc
from gpu_fabric.publish.kubelet.api import pluginregistration_pb2 as api

GET_INFO = rpc.Unary("pluginregistration.Registration", "GetInfo", api.InfoRequest, api.PluginInfo)
NOTIFY_REGISTRATION_STATUS = rpc.Unary("pluginregistration.Registration", "NotifyRegistrationStatus", api.RegistrationStatus, api.RegistrationStatusResponse)
