"""What a tenant declares: a VM, and the pool that it runs in."""
