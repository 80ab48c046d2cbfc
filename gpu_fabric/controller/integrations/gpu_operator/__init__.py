"""Living beside NVIDIA's GPU Operator: taking nodes over, and setting Fabric Manager up in its driver pods."""
