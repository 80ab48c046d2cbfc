"""The remote methods of deviceplugin.proto. Written by `make generated`: do not edit."""

from gpu_fabric.publish.kubelet import rpc
from gpu_fabric.publish.kubelet.api import deviceplugin_pb2 as api

REGISTER = rpc.Unary("v1beta1.Registration", "Register", api.RegisterRequest, api.Empty)
GET_DEVICE_PLUGIN_OPTIONS = rpc.Unary("v1beta1.DevicePlugin", "GetDevicePluginOptions", api.Empty, api.DevicePluginOptions)
LIST_AND_WATCH = rpc.Streaming("v1beta1.DevicePlugin", "ListAndWatch", api.Empty, api.ListAndWatchResponse)
GET_PREFERRED_ALLOCATION = rpc.Unary("v1beta1.DevicePlugin", "GetPreferredAllocation", api.PreferredAllocationRequest, api.PreferredAllocationResponse)
ALLOCATE = rpc.Unary("v1beta1.DevicePlugin", "Allocate", api.AllocateRequest, api.AllocateResponse)
PRE_START_CONTAINER = rpc.Unary("v1beta1.DevicePlugin", "PreStartContainer", api.PreStartContainerRequest, api.PreStartContainerResponse)
