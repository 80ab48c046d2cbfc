"""NVIDIA's software as a simulated host has it installed: nvidia-smi, Fabric Manager and libnvfm."""
