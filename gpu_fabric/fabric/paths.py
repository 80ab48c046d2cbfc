"""Where the driver and Fabric Manager keep things, as paths on the host."""

from gpu_fabric.spec import names

CONTAINER_DRIVER_ROOT = names.CONTAINER_DRIVER_ROOT
DAEMONS_STATUS = "/run/nvidia/validations/.driver-daemons-status"
CONTAINER_READY = "/run/nvidia/validations/.driver-ctr-ready"  # the GPU Operator's validator waits for it
DRIVER_DIGEST = "/run/nvidia/nvidia-driver.state"  # the DRIVER_CONFIG_DIGEST of the modules that are loaded
ENTRY_POINT_PID = "/run/nvidia/nvidia-driver.pid"

# In the driver's pod alone.
POD_HOST_DEV = "/gpu-fabric/host-dev"
POD_HOST_ETC = "/gpu-fabric/host-etc"
POD_REPOSITORIES = "/gpu-fabric/repositories"
POD_CERTIFICATES = "/gpu-fabric/certificates"

# Below the driver's root.
CONFIG = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"
SETUP_COPY = "/usr/share/nvidia/nvswitch/gpu-fabric.json"  # beside the file whose original it holds
NVIDIA_SMI = "/usr/bin/nvidia-smi"
FABRIC_MANAGER = "/usr/bin/nv-fabricmanager"

# Shared with the driver container. It outlives a restart of Fabric Manager but not a reboot, as a partition does.
RUN_DIR = "/run/nvidia-fabricmanager"
SOCKET = f"{RUN_DIR}/socket"
PID_FILE = f"{RUN_DIR}/nv-fabricmanager.pid"
STATE_FILE = f"{RUN_DIR}/fabricmanager.state"
ACTIVE_RECORD = f"{RUN_DIR}/gpu-fabric-partitions.json"


def driver_root(source: str) -> str:
    """The root of the file system that holds the driver's programs and libraries."""
    return "/" if source == "host" else CONTAINER_DRIVER_ROOT
