"""Names that appear in a cluster. They are public: people select and alert on them."""

GROUP = "gpu-fabric.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
DEFAULT_NAMESPACE = "gpu-fabric"

# Node labels. The controller alone writes them, and they alone place our DaemonSets.
AGENT_LABEL = f"{GROUP}/agent"  # "true"
POOL_LABEL = f"{GROUP}/pool"  # the pool's name
DRIVER_LABEL = f"{GROUP}/driver"  # the name of the driver DaemonSet that belongs on the node
PUBLISHER_LABEL = f"{GROUP}/publisher"  # the name of the publisher DaemonSet that belongs on the node
NODE_LABELS = (AGENT_LABEL, POOL_LABEL, DRIVER_LABEL, PUBLISHER_LABEL)

STARTUP_TAINT = f"{GROUP}/not-ready"  # set by the node image, lifted by the controller
DRAINING_TAINT = f"{GROUP}/draining"  # keeps new work away from a publisher that is not ours

# On a Node: the extended resources, comma-separated, that its agent may write into capacity and allocatable.
RESOURCES_ANNOTATION = f"{GROUP}/resources"
# On a Node: the GPU Operator's labels as they were before we took the node over, as JSON.
OPERATOR_LABELS_ANNOTATION = f"{GROUP}/operator-labels.v1"
# On a Node, followed by a GPU's address with dashes for colons: why an administrator has cordoned that GPU.
CORDON_ANNOTATION_PREFIX = f"cordon.v1.{GROUP}/"
# Likewise: the node need not have that GPU while it is gone from the bus.
RETIRED_ANNOTATION_PREFIX = f"retired.v1.{GROUP}/"
# On a GpuNode: its change has begun. "paced" if it counts against maxUnavailable, else "unpaced".
CHANGING_ANNOTATION = f"{GROUP}/changing"
# On a GpuNode, as FIRST-LAST: generations that differ only in cordoned and retired GPUs.
GENERATIONS_ANNOTATION = f"{GROUP}/generations.v1"
# On a GpuNode: the UID of the Node that those GPUs were copied from.
COPIED_FROM_ANNOTATION = f"{GROUP}/copied-from.v1"
# On an agent's pod: it understands those keys. One of the first release refuses them.
KNOWS_CORDONS_ANNOTATION = f"{GROUP}/knows-cordons"
# On a pod template or an inline object: a digest of what was declared.
REVISION_ANNOTATION = f"{GROUP}/revision"
# On the namespace, followed by a digest: the component and stack that own the installation.
OWNER_ANNOTATION_PREFIX = f"owner.{GROUP}/"
# On a FabricManagerPolicy or DraDriver that was declared inside its pool.
INLINE_ANNOTATION = f"{GROUP}/inline"

COMPONENT_LABEL = "app.kubernetes.io/component"  # agent, controller, driver, dra-driver, device-plugin
PART_OF_LABEL = "app.kubernetes.io/part-of"
PART_OF = "gpu-fabric"

FINALIZER = f"{GROUP}/release-nodes"
POOL_FINALIZER_PREFIX = f"pool.{GROUP}/"

AGENT = "gpu-fabric-agent"
CONTROLLER = "gpu-fabric-controller"
QUOTA = "gpu-fabric-quota"  # a tenant's ResourceQuota. The names of its policies start with it
INSTALLATION = "gpu-fabric-installation"

KUBELET_DIR = "/var/lib/kubelet"
CONTAINER_DRIVER_ROOT = "/run/nvidia/driver"  # where NVIDIA's driver container mounts its root on the node

HTTP_PORT = 9465  # /healthz, /readyz and /metrics of both

# Under the host's root. While it is missing, the plugin for `containerGpus` cannot start.
PLUGIN_GATE = "run/gpu-fabric/container-gpus.json"
