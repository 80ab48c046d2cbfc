"""The remote methods of dra.proto. Written by `make generated`: do not edit."""

from gpu_fabric.publish.kubelet import rpc
from gpu_fabric.publish.kubelet.api import dra_pb2 as api

NODE_PREPARE_RESOURCES = rpc.Unary("k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin", "NodePrepareResources", api.NodePrepareResourcesRequest, api.NodePrepareResourcesResponse)
NODE_UNPREPARE_RESOURCES = rpc.Unary("k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin", "NodeUnprepareResources", api.NodeUnprepareResourcesRequest, api.NodeUnprepareResourcesResponse)
