"""One node's loop: observe, plan, apply, report. `node` does the work; `loop` ties it to the node's GpuNode."""
