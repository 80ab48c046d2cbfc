"""Stand-ins for the pods of NVIDIA's DRA driver, device plugin and GPU Operator, on a simulated host."""
