"""The remote methods of drahealth.proto. Written by `make generated`: do not edit."""

from gpu_fabric.publish.kubelet import rpc
from gpu_fabric.publish.kubelet.api import drahealth_pb2 as api

NODE_WATCH_RESOURCES = rpc.Streaming("v1alpha1.DRAResourceHealth", "NodeWatchResources", api.NodeWatchResourcesRequest, api.NodeWatchResourcesResponse)
