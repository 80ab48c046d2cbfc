"""The remote methods of podresources.proto. Written by `make generated`: do not edit."""

from gpu_fabric.publish.kubelet import rpc
from gpu_fabric.publish.kubelet.api import podresources_pb2 as api

LIST = rpc.Unary("v1.PodResourcesLister", "List", api.ListPodResourcesRequest, api.ListPodResourcesResponse)
GET_ALLOCATABLE_RESOURCES = rpc.Unary("v1.PodResourcesLister", "GetAllocatableResources", api.AllocatableResourcesRequest, api.AllocatableResourcesResponse)
GET = rpc.Unary("v1.PodResourcesLister", "Get", api.GetPodResourcesRequest, api.GetPodResourcesResponse)
