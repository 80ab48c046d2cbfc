"""The containers' share of a VM pool's node: which GPUs it has, and when NVIDIA's device plugin may offer them."""
