"""The node agent. `loop` ties it to its GpuNode, `node` makes one pass, and `runner` runs that pass's `steps`."""
