"""NVIDIA's Fabric Manager on one host: its configuration, its partitions and the module map."""
