"""What Pulumi runs to serve the components to other languages."""

from pulumi_gpu_fabric._provider import serve

serve()
