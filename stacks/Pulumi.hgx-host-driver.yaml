# HGX boards shared between VMs, on nodes whose image has NVIDIA's driver, nvidia-fabricmanager and its -dev package.
# Needs boards of eight GPUs, which have NVSwitches.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: hgx
      nodeSelector:
        example.com/pool: hgx
      fabricManager:
        mode: shared-nvswitch
        logLevel: warning
        extraConfig:
          LOG_USE_SYSLOG: "1"
