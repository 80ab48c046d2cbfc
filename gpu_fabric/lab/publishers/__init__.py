"""Stand-ins for the pods of NVIDIA's DRA driver and device plugin, on a simulated host."""
