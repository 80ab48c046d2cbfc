# Kata pods with whole GPUs, and with a board's NVSwitches on request. Install Kata with kata-deploy.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: kata
      nodeSelector:
        example.com/pool: kata
      workload: kata
