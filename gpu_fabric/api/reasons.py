"""Every reason that a status, an event or `explain` can give. docs/reference/reasons.md is made from it."""

from enum import StrEnum
from typing import Literal, Self

from gpu_fabric.outcome import Outcome

ReasonState = Literal["ready", "progressing", "waiting", "failed", "warning"]

_STEP_STATES: dict[ReasonState, Literal["done", "working", "blocked", "failed"]] = {
    "ready": "done",
    "warning": "done",
    "progressing": "working",
    "waiting": "blocked",
    "failed": "failed",
}


class Reason(StrEnum):
    """A reason as users see it, with its usual state, its cause and its fix.

    A progressing reason that outlasts its deadline is reported as failed.
    """

    state: ReasonState
    cause: str
    fix: str

    def __new__(cls, value: str, state: ReasonState = "failed", cause: str = "", fix: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_, member.state, member.cause, member.fix = value, state, cause, fix
        return member

    def outcome(self, message: str = "", warnings: tuple[str, ...] = ()) -> Outcome:
        """The outcome of a step that ends for this reason."""
        return Outcome(_STEP_STATES[self.state], self, message, warnings)

    # A node.
    AGENT_CANNOT_START = (
        "AgentCannotStart",
        "failed",
        "The kubelet cannot pull or start the agent's pod, or it keeps crashing",
        "`kubectl describe` the pod that is named; check the image and `imagePullSecrets`",
    )
    DRIVER_CANNOT_START = (
        "DriverCannotStart",
        "failed",
        "The kubelet cannot pull or start the driver's pod, or it keeps crashing",
        "`kubectl describe` the pod that is named; check the image and `imagePullSecrets`",
    )
    PUBLISHER_CANNOT_START = (
        "PublisherCannotStart",
        "failed",
        "The kubelet cannot pull or start the publisher's pod, or it keeps crashing",
        "`kubectl describe` the pod that is named; check the image and `imagePullSecrets`",
    )
    AGENT_NOT_READY = (
        "AgentNotReady",
        "failed",
        "By the deadline the agent's pod was not made, is not Ready, or has not answered",
        "Read its log, or its DaemonSet's events",
    )
    PUBLISHER_NOT_READY = (
        "PublisherNotReady",
        "failed",
        "By the deadline the publisher's pod was not made, or has offered no GPU",
        "Read its log, or its DaemonSet's events",
    )
    AGENT_OUTDATED = "AgentOutdated", "failed", "The old agent's pod does not stop", "Check the node's kubelet"
    DRIVER_LEAVING = (
        "DriverLeaving",
        "progressing",
        "The driver's pod has not gone yet",
        "Past the deadline, look for a finalizer or a process that has a GPU open",
    )
    PUBLISHER_LEAVING = (
        "PublisherLeaving",
        "progressing",
        "The publisher's pod has not gone yet",
        "Past the deadline, look for a finalizer or a process that has a GPU open",
    )
    OPERATOR_LEAVING = (
        "OperatorLeaving",
        "progressing",
        "A pod of the GPU Operator has not gone yet",
        "Past the deadline, look for a finalizer or a process that has a GPU open",
    )
    WRITE_REFUSED = (
        "WriteRefused",
        "failed",
        "The API server refused the controller's write, and its answer is given. As a pool's warning, it is about "
        "another object",
        "Mend the admission policy or quota; `pulumi up --refresh` restores our RBAC",
    )
    FUSER_MISSING = (
        "FuserMissing",
        "failed",
        "NVIDIA's DRA driver runs the host's `fuser` before it moves a GPU to vfio, and the host has none",
        "Install psmisc, or publish through the device plugin",
    )
    NEED_NOT_MET = (
        "NeedNotMet",
        "warning",
        "The node lacks something that the [support table](support-table.md) says its pool needs",
        "The message names it, and the way to get it",
    )
    UNSUPPORTED = (
        "Unsupported",
        "warning",
        "By the [support table](support-table.md), the pool cannot work on the system or GPUs that the node has",
        "Change the key that is named, or move the node to another pool",
    )
    DRIVER_ROOT_STALE = (
        "DriverRootStale",
        "waiting",
        "The driver container restarted, and the DRA driver's pod still sees its old files, so new claims fail",
        "Stop or move the VMs that are named; the pod is then replaced",
    )
    DRA_RESTARTING = (
        "DraRestarting",
        "progressing",
        "The DRA driver's pod is replaced, since the driver container restarted",
    )
    OPERATOR_PLUGIN = (
        "OperatorPlugin",
        "warning",
        "Beside the GPU Operator, the pool's settings for NVIDIA's plugin have no effect, or give containers no GPU",
        "Configure or turn on the plugin in the `ClusterPolicy`",
    )
    NOT_USABLE = (
        "NotUsable",
        "failed",
        "A bound function cannot be opened through vfio, or the kernel has failed to wake it",
        "Run `gpu-fabric doctor` on the node",
    )
    ASKING_KUBELET = (
        "AskingKubelet",
        "progressing",
        "The agent asks the kubelet which pods still have GPUs",
        "After 2 minutes, check the kubelet, and that `kubeletDir` is its `--root-dir`",
    )
    SPEC_NOT_UNDERSTOOD = (
        "SpecNotUnderstood",
        "failed",
        "The agent is older than the declaration",
        "Set `image` to the version of the SDK",
    )
    INTERNAL_ERROR = (
        "InternalError",
        "failed",
        "A fault in the agent or the controller, which keeps trying",
        "Report it, with the log that is named",
    )
    WORKLOADS_RUNNING = (
        "WorkloadsRunning",
        "waiting",
        "A change or a destroy waits for the pods that are named. Nothing is evicted",
        "Stop them when it suits",
    )
    UNREACHABLE = "Unreachable", "waiting", "The Node is not Ready", "Mend it, or delete the Node"
    QUEUED = (
        "Queued",
        "waiting",
        "`maxUnavailable` nodes are changing already. It is progressing while they are",
        "Let them finish, or raise `maxUnavailable`",
    )
    PAUSED = "Paused", "waiting", "The pool has `paused: true`", "Set it to false"
    ROLLOUT_HALTED = (
        "RolloutHalted",
        "waiting",
        "More nodes have failed than `maxFailed` allows",
        "Mend them, correct the pool, or raise `maxFailed`",
    )
    SHARED_DRIVER = (
        "SharedDriver",
        "waiting",
        "The GPU Operator restarts this driver on all of its nodes at once, and one is not idle or is unreachable",
        "Stop the workloads on the others; mend or delete that node",
    )
    NOT_IN_POOL = "NotInPool", "waiting", "No pool selects the node", "Run the `kubectl label` command that is given"
    JOINING = "Joining", "progressing", "The node is entering its pool"
    LEAVING = "Leaving", "progressing", "The node is leaving its pool"
    AGENT_STARTING = (
        "AgentStarting",
        "progressing",
        "The agent's pod is being started, or is no longer Ready",
    )
    AGENT_UPDATING = "AgentUpdating", "progressing", "The agent's pod is being replaced"
    PUBLISHER_STARTING = "PublisherStarting", "progressing", "The publisher's pod is being started"
    STARTING = "Starting", "progressing", "The agent is taking its first look"
    DRAINING = "Draining", "progressing", "The node stops offering GPUs"
    RELEASING = (
        "Releasing",
        "progressing",
        "The agent is undoing what it did, before a change of driver, fabric settings or binder",
    )
    DRIVER_RESTARTING = (
        "DriverRestarting",
        "progressing",
        "The GPU Operator has the driver's new settings, and has yet to replace its pod",
    )
    CONVERGING = "Converging", "progressing", "After a drain, the agent is given the new declaration"
    UPDATING = "Updating", "progressing", "The agent is given a declaration that needs no drain"
    ABANDONED = (
        "Abandoned",
        "progressing",
        "A deletion let go of a node that the controller has seen unreachable for over 5 minutes",
        "If it comes back without a reboot, run `gpu-fabric restore --all` on it",
    )
    HOST_READY = "HostReady", "ready", "The selection matches, and the IOMMU is on"
    BOUND = "Bound", "ready", "The selected cards are on vfio"
    ON_HOST_DRIVERS = "OnHostDrivers", "ready", "Every function is on its host driver"
    USABLE = "Usable", "ready", "A VM could open the bound functions"
    IDLE = "Idle", "ready", "Nothing uses the GPUs, so the change can go on"
    READY = "Ready", "ready", "Everything has been read back as declared"

    # One GPU.
    GPU_CORDONED = (
        "GpuCordoned",
        "warning",
        "An administrator has taken the GPU out of service",
        "`gpu-fabric uncordon`",
    )
    INVALID_CORDON = (
        "InvalidCordon",
        "warning",
        "A Node's annotation for a cordoned or retired GPU names no PCI address, or is one too many",
        "Remove it, and use `gpu-fabric cordon`",
    )
    CORDON_PENDING = (
        "CordonPending",
        "warning",
        "The node's agent is from a release without cordons",
        "Let the upgrade reach the node; a paused pool keeps its old agents",
    )
    GPU_MISSING = (
        "GpuMissing",
        "warning",
        "A GPU that the node has shown is gone from the PCI bus",
        "Power-cycle the node or replace the GPU; `gpu-fabric retire` accepts the loss",
    )
    GPU_UNREACHABLE = (
        "GpuUnreachable",
        "warning",
        "Its configuration space keeps reading as all ones",
        "Once it is idle, power-cycle the node",
    )
    GPU_NOT_ANSWERING = (
        "GpuNotAnswering",
        "progressing",
        "A GPU that is not yet in service reads as all ones, as it may during a reset",
        "After a minute it counts as faulty",
    )
    FATAL_PCIE_ERROR = (
        "FatalPcieError",
        "warning",
        "The GPU or a bridge above it has counted a fatal AER error",
        "Read the kernel log; cordon the GPU if it recurs",
    )
    LINK_NARROWED = (
        "LinkNarrowed",
        "warning",
        "Its PCIe link has fewer lanes than it had earlier in this boot, or than both its ends have",
        "Reseat the card or its riser",
    )
    NOT_IN_FABRIC = (
        "NotInFabric",
        "warning",
        "Fabric Manager lists no partition with this GPU",
        "Read Fabric Manager's log; it looks again when it restarts",
    )
    ACTIVATION_FAILED = (
        "ActivationFailed",
        "warning",
        "Fabric Manager could not activate a partition with this GPU",
        "Read Fabric Manager's log",
    )
    GPU_RECOVERED = (
        "GpuRecovered",
        "ready",
        "A faulty or cordoned GPU is back in service",
    )
    TOO_FEW_GPUS = (
        "TooFewGpus",
        "failed",
        "The node has never shown as many GPUs as `devices.count`",
        "Look for the missing ones with `lspci -d 10de:`, or lower the count",
    )
    NO_GPU_IN_SERVICE = (
        "NoGpuInService",
        "waiting",
        "Too many of the node's GPUs are faulty or cordoned for any VM to start",
        "Mend or uncordon one; `gpu-fabric status --devices` lists them",
    )
    HEALTH_CHECKED = (
        "HealthChecked",
        "ready",
        "Each GPU's health has been read",
    )

    # A pool.
    CRD_MISSING = (
        "CrdMissing",
        "failed",
        "One of our CRDs has been deleted",
        "`pulumi up --refresh` restores it",
    )
    INVALID_POOL = (
        "InvalidPool",
        "failed",
        "Its objects, taken together, break a rule, or an older pool has its resource name",
        "Change the key that is named",
    )
    DECLARED_TWICE = "DeclaredTwice", "failed", "Two FabricManagerPolicy or DraDriver objects apply to it", "Remove one"
    DAEMON_SET_MISSING = (
        "DaemonSetMissing",
        "failed",
        "Its driver or publisher DaemonSet is not in gpu-fabric's namespace",
        "Give the pool the `namespace` of the GpuPassthroughCluster",
    )
    AWAITING_OBJECTS = "AwaitingObjects", "progressing", "An object that was declared with it has not arrived yet"
    INCOMPLETE = (
        "Incomplete",
        "failed",
        "That object has not arrived by the deadline",
        "Check `namespace`, and run `pulumi up --refresh`",
    )
    DRA_DRIVER_OUTDATED = (
        "DraDriverOutdated",
        "waiting",
        "The pool has changed, and its DraDriver in another stack has not",
        "Run `pulumi up` on that stack",
    )
    NO_POOL = (
        "NoPool",
        "waiting",
        "A FabricManagerPolicy or DraDriver names a pool that does not exist",
        "Create the pool, or correct `pool`",
    )
    NO_NODES = (
        "NoNodes",
        "warning",
        "No node has the pool's labels",
        "Label the nodes. Those that get the labels later join by themselves",
    )
    OVERLAP = "Overlap", "warning", "Two pools select a node, and the older keeps it", "Make the selectors differ"
    DELETING = "Deleting", "progressing", "The pool has no nodes left, and is about to go"
    GRACE_GATES_MISSING = (
        "GraceGatesMissing",
        "warning",
        "The pool has Grace GPUs, and KubeVirt lacks feature gates without which their VMs do not start",
        "Turn them on, after reading what they do to other VMs",
    )
    IOMMUFD_WITH_DRA = (
        "IommufdWithDra",
        "warning",
        "KubeVirt's gate `IOMMUFD` is on, and this pool's DRA claims give a VM no iommufd device",
        "Turn the gate off, or publish with the device plugin",
    )
    GATE_DISABLED = (
        "GateDisabled",
        "warning",
        "The pool needs a feature gate that is in KubeVirt's `disabledFeatureGates`",
        "Take it off that list",
    )
    SECOND_PUBLISHER = (
        "SecondPublisher",
        "warning",
        "KubeVirt's own device plugin would offer the pool's GPUs as well",
        "Remove that entry of `permittedHostDevices`, or give it `externalResourceProvider: true`",
    )
    KUBE_VIRT_LEFT_ALONE = (
        "KubeVirtLeftAlone",
        "warning",
        "A newer gpu-fabric last changed the KubeVirt resource, so this one does not",
        "Upgrade, or remove the annotation that is named",
    )
    CLUSTER_DELETING = (
        "ClusterDeleting",
        "waiting",
        "A destroy of the GpuPassthroughCluster waits for pools that other stacks declare",
        "Destroy those stacks",
    )
    POOLS_REMAIN = (
        "PoolsRemain",
        "waiting",
        "A destroy of the GpuPassthroughCluster waits for pools that other stacks declare",
        "Destroy those stacks",
    )
    CONTROLLER_DOWN = (
        "ControllerDown",
        "failed",
        "No controller pod is ready. Running VMs are safe, but nothing changes",
        "`kubectl describe` its pod",
    )
    POOL_FAILED = (
        "PoolFailed",
        "failed",
        "An event with a new error or warning of a pool in phase Failed",
        "See the reason in its message",
    )
    POOL_DEGRADED = (
        "PoolDegraded",
        "warning",
        "An event with a new error or warning of a pool in phase Degraded",
        "See the reason in its message",
    )
    POOL_WAITING = (
        "PoolWaiting",
        "waiting",
        "An event with a new error or warning of a pool in phase Waiting",
        "See the reason in its message",
    )
    POOL_DELETING = (
        "PoolDeleting",
        "progressing",
        "An event with a new error or warning of a pool in phase Deleting",
        "See the reason in its message",
    )
    POOL_READY = (
        "PoolReady",
        "ready",
        "An event with a new error or warning of a pool in phase Ready",
        "See the reason in its message",
    )

    # A VM or pod, from `explain`.
    GPUS_TAKEN = "GpusTaken", "waiting", "The pods that are named hold the GPUs", "Stop one, or add a node"
    PART_OF_A_BOARD = (
        "PartOfABoard",
        "warning",
        "In full passthrough, a VM that has less than a whole HGX board gets no NVLink",
        "Set `wholeBoard`, use mode `shared-nvswitch`, or list `part-of-a-board` in `acceptWarnings`",
    )
    BOARD_PARTLY_HELD = (
        "BoardPartlyHeld",
        "waiting",
        "It asks for a board's NVSwitches, and another pod holds some of that board",
        "Stop that pod, or add a node. `wholeBoard` keeps this from happening",
    )
    QUOTA_EXCEEDED = (
        "QuotaExceeded",
        "waiting",
        "The namespace's GpuQuota has no room for it, or does not allow its pool or size",
        "Stop another VM of the namespace, ask for what the message names, or have the quota raised",
    )
    NO_FREE_PARTITION = (
        "NoFreePartition",
        "waiting",
        "Enough GPUs are free, but no NVLink partition of that size is",
        "Stop a pod that is named, ask for another size, or add a node",
    )
    REQUEST_TOO_LARGE = "RequestTooLarge", "failed", "No node has that many GPUs in the pool", "Ask for fewer"
    NOT_ENOUGH_OFFERED = (
        "NotEnoughOffered",
        "waiting",
        "The node is ready, yet offers too few devices, even if every pod on it stopped",
        "Ask for less, or read the publisher's log",
    )
    NOT_OFFERED = (
        "NotOffered",
        "failed",
        "The pool's mode, layout or publisher does not offer that resource, or NVIDIA's standard DeviceClass is not "
        "there",
        "Ask for one of those that are given, or set `dra.standardDeviceClasses`. GpuVirtualMachine does so by itself",
    )
    UNKNOWN_RESOURCE = "UnknownResource", "failed", "No pool has that resource or DeviceClass", "Correct the name"
    MIXED_POOLS = "MixedPools", "failed", "It asks for resources of two pools", "Ask for those of one"
    SELECTOR_MISMATCH = (
        "SelectorMismatch",
        "failed",
        "Its `nodeSelector` or node affinity rules out every node of the pool",
        "Change it, or label a node. Leave gpu-fabric's and KubeVirt's labels to them",
    )
    TAINTED = (
        "Tainted",
        "waiting",
        "A node that has room has a taint that it does not tolerate",
        "Tolerate or remove the taint",
    )
    GPUS_OUT_OF_SERVICE = (
        "GpusOutOfService",
        "waiting",
        "There would be room but for faulty or cordoned GPUs",
        "Mend or uncordon them",
    )
    CORDONED = "Cordoned", "waiting", "A node that has room is cordoned", "Uncordon the node"
    AWAITING_CONTROLLER = (
        "AwaitingController",
        "progressing",
        "The node is ready, and the controller has yet to lift its taint or set its label",
    )
    VIRT_HANDLER_NOT_READY = (
        "VirtHandlerNotReady",
        "waiting",
        "A node that has room lacks `kubevirt.io/schedulable=true`, which virt-handler sets",
        "Check virt-handler's pod there, and KubeVirt's `workloads` placement",
    )
    UNSCHEDULABLE = (
        "Unschedulable",
        "waiting",
        "The GPUs are there, and something else is not, such as memory or huge pages. Or its GPUs are on nodes "
        "outside our pools",
        "Follow the scheduler's message",
    )
    NO_GPU_REQUEST = (
        "NoGpuRequest",
        "waiting",
        "It asks for nothing that a pool offers",
        "Follow the scheduler's message",
    )
    SCHEDULING_GATED = "SchedulingGated", "waiting", "A scheduling gate holds it, usually a queue's", "Ask that queue"
    CLAIM_MISSING = (
        "ClaimMissing",
        "waiting",
        "Its ResourceClaim, or the template of one, does not exist",
        "Create it in the pod's namespace",
    )
    ADMISSION_REFUSED = (
        "AdmissionRefused",
        "failed",
        "The kubelet refused it, usually because another pod took the GPUs first",
        "Create the pod again. A VM that runs `Always` does so by itself",
    )
    CONTAINER_CANNOT_START = (
        "ContainerCannotStart",
        "failed",
        "A container cannot be pulled or started",
        "`kubectl describe` the pod",
    )
    START_FAILING = (
        "StartFailing",
        "failed",
        "The kubelet cannot prepare a claim, volume or sandbox",
        "Mend what its event says",
    )
    POD_FAILED = "PodFailed", "failed", "The pod ended with an error", "Read its log"
    VM_STOPPED = "VmStopped", "waiting", "The VM is not meant to run, or its guest has ended", "`virtctl start` it"
    VM_FAILED = (
        "VmFailed",
        "failed",
        "The VM's instance has failed, whatever became of its pod",
        "Read its events and its launcher pod's log, then start it again",
    )
    VM_CRASH_LOOPING = (
        "VmCrashLooping",
        "failed",
        "Its starts keep failing, and KubeVirt is waiting to try again",
        "Read its events, and its launcher pod's log at the next try",
    )
    DEVICE_NOT_PERMITTED = (
        "DeviceNotPermitted",
        "failed",
        "KubeVirt's `permittedHostDevices` lacks the device's name",
        "Correct the name. With `kubevirt.manage: false`, add the [entries](../how-to/publishers.md#kubevirt)",
    )
    DISK_NOT_READY = (
        "DiskNotReady",
        "waiting",
        "Its disk is being imported, or cannot be",
        "See its DataVolume and PersistentVolumeClaim",
    )
    KUBE_VIRT_REFUSED = (
        "KubeVirtRefused",
        "failed",
        "KubeVirt could not make its instance or pod",
        "Mend what KubeVirt's message says",
    )
    AWAITING_KUBE_VIRT = (
        "AwaitingKubeVirt",
        "progressing",
        "KubeVirt has not acted yet",
        "If it lasts, check virt-controller",
    )
    POD_STARTING = "PodStarting", "progressing", "Its pod is starting"
    GUEST_STARTING = "GuestStarting", "progressing", "Its guest is booting"
    STOPPING = "Stopping", "progressing", "It is shutting down"
    TERMINATING = "Terminating", "progressing", "It is being deleted"
    RUNNING = "Running", "ready", "It runs"
    COMPLETED = "Completed", "ready", "It has ended without an error"

    # The binder.
    IN_USE = (
        "InUse",
        "waiting",
        "A process has it open or mapped, through `nvidia` or vfio. The message names the process and its pod",
        "Stop it, or wait",
    )
    FABRIC_MANAGER_ACTIVE = (
        "FabricManagerActive",
        "waiting",
        "Fabric Manager or `nvlsm` runs, and the NVSwitch is on its host driver",
        "Stop it, or leave the switches out",
    )
    ANOTHER_RUN = "AnotherRun", "waiting", "Another run held the lock for the whole timeout", "Try again"
    NO_MATCH = "NoMatch", "failed", "The selection matches no GPU", "Choose from the GPUs listed"
    NO_SUCH_DEVICE = "NoSuchDevice", "failed", "The selection names an absent address", "Choose from the GPUs listed"
    NOT_A_GPU = "NotAGpu", "failed", "The selection names something other than a GPU", "Choose from the GPUs listed"
    NO_IOMMU = (
        "NoIommu",
        "failed",
        "The function has no IOMMU group",
        "The message names a kernel argument such as `intel_iommu=off` if that is why; else enable it in the firmware",
    )
    FOREIGN_DEVICE = (
        "ForeignDevice",
        "failed",
        "The group holds another device on a host driver. Bridges on `pcieport` are fine",
        "Use another slot, enable ACS, or add that address with `-d`",
    )
    SPLIT_GROUP = (
        "SplitGroup",
        "failed",
        "The group holds another GPU or NVSwitch that is not selected",
        "Select both or neither",
    )
    VFS_ENABLED = "VfsEnabled", "failed", "SR-IOV virtual functions are enabled", "Write 0 to `sriov_numvfs`"
    BOOT_DISPLAY = (
        "BootDisplay",
        "failed",
        "It is the host's console",
        "Choose another in the firmware, or `--allow-boot-display`",
    )
    FRAMEBUFFER = (
        "Framebuffer",
        "failed",
        "The firmware's framebuffer lies in the card's memory, and vfio will not evict it",
        "Choose another display, or boot with `initcall_blacklist=sysfb_init`",
    )
    RESERVED_REGION = (
        "ReservedRegion",
        "failed",
        "The firmware reserves a one-to-one mapping for the card, so the kernel gives it to no VM",
        "Update the firmware, or turn off the feature that needs the region",
    )
    GROUP_NOT_VIABLE = (
        "GroupNotViable",
        "failed",
        "Another member of the IOMMU group is on a host driver",
        "Select that function too, unbind it, or turn on ACS in the firmware",
    )
    MEMORY_CLAIMED = (
        "MemoryClaimed",
        "failed",
        "Something on the host has claimed part of the card's memory",
        "Remove what `/proc/iomem` names there",
    )
    JOURNAL_LOST = (
        "JournalLost",
        "warning",
        "The journal was lost or damaged. What we had bound is recorded again",
    )
    BAR_UNASSIGNED = (
        "BarUnassigned",
        "failed",
        "The kernel found no address space for one of the card's BARs",
        "Enable Above 4G Decoding in the firmware, or boot with `pci=realloc`",
    )
    KERNEL_MODESET = (
        "KernelModeset",
        "failed",
        "`nvidia_drm` has it with `modeset=1`, in a driver before 580.105.08",
        "`modprobe -r nvidia_drm`, or a newer driver",
    )
    DRIVER_MISSING = (
        "DriverMissing",
        "failed",
        "The target driver is not loaded and `modprobe` cannot load it",
        "Have the node image load it: `gpu-fabric node-image`",
    )
    HOST_UNUSABLE = (
        "HostUnusable",
        "failed",
        "The host root has no PCI bus or boot ID, or `/sys` is not writable",
        "Correct `--host-root`, and run as root",
    )
    JOURNAL_UNREADABLE = (
        "JournalUnreadable",
        "failed",
        "The journal is corrupt, over 4 MiB, or from a newer release",
        "Put back a good copy, or move it away",
    )
    JOURNAL_UNWRITABLE = (
        "JournalUnwritable",
        "failed",
        "The state directory is full or read-only",
        "Make room, or choose another",
    )
    MOVE_FAILED = (
        "MoveFailed",
        "failed",
        "The kernel rejected a write, or the result did not read back. The card was undone",
        "See `dmesg`",
    )
    UNDO_FAILED = (
        "UndoFailed",
        "failed",
        "The way back failed too. Every function that could be given a driver has one",
        "See `dmesg`; the next run tries again",
    )
    STUCK = "Stuck", "failed", "A write has not returned", "Stop what uses the function and run again; else reboot"
    AUDIO_ON_VFIO = (
        "AudioOnVfio",
        "warning",
        "A GPU is on `nvidia` with its audio on vfio, which crashes some hosts",
        "Take the audio ID out of `ids=`, or `unbind` that function",
    )
    BEGAN_ON_VFIO = (
        "BeganOnVfio",
        "warning",
        "`restore` or a release left a GPU on vfio, where it was found",
    )
    HOST_DRIVER_MISSING = (
        "HostDriverMissing",
        "warning",
        "The agent gave back a function whose former driver is no longer loaded",
    )
    NO_VARIANT_DRIVER = (
        "NoVariantDriver",
        "warning",
        "A Grace GPU went to plain `vfio-pci`, because the kernel's `nvgrace_gpu_vfio_pci` does not list it",
        "Use a newer kernel",
    )
    PERSISTENCE_OFF = (
        "PersistenceOff",
        "warning",
        "Persistence mode could not be turned on again",
        "Run the command shown",
    )
    RECOVERED = "Recovered", "warning", "This run ended an interrupted move"
    SHARED_GROUP = (
        "SharedGroup",
        "warning",
        "The group holds a foreign device with no host driver. It was left alone, and must stay without one",
    )
    NO_KVM = "NoKvm", "warning", "`doctor` found no `/dev/kvm`"
    NO_INTERRUPT_REMAPPING = (
        "NoInterruptRemapping",
        "failed",
        "Interrupt remapping is off, so the kernel gives no device to a VM",
        "Enable it in the firmware, and take `intremap=off` off the kernel command line",
    )
    NOT_ROOT = "NotRoot", "warning", "Holders are hidden from the user who ran `doctor`"

    # The driver and Fabric Manager.
    WAITING_FOR_DRIVER = (
        "WaitingForDriver",
        "progressing",
        "The module is not loaded, has another version, or its container has not finished starting",
        "Read the driver pod's log, or install the driver",
    )
    DRIVER_TIMEOUT = (
        "DriverTimeout",
        "failed",
        "The wait of `WaitingForDriver` is over. The node recovers by itself if it ends after all",
        "Read the driver pod's log, or install the driver",
    )
    WAITING_FOR_FABRIC_MANAGER = (
        "WaitingForFabricManager",
        "progressing",
        "Fabric Manager does not run, is still starting, or does not answer",
        "See `/var/log/fabricmanager.log`; the message quotes its last error",
    )
    FABRIC_MANAGER_TIMEOUT = (
        "FabricManagerTimeout",
        "failed",
        "The wait of `WaitingForFabricManager` is over. The node recovers by itself if it ends after all",
        "See `/var/log/fabricmanager.log`; the message quotes its last error",
    )
    WAITING_FOR_MODULE_MAP = (
        "WaitingForModuleMap",
        "progressing",
        "`nvidia-smi -q` fails or shows no module ID",
        "Look at the kernel log, or use a newer driver",
    )
    MODULE_MAP_TIMEOUT = (
        "ModuleMapTimeout",
        "failed",
        "The wait of `WaitingForModuleMap` is over. The node recovers by itself if it ends after all",
        "Look at the kernel log, or use a newer driver",
    )
    WAITING_FOR_VFIO = (
        "WaitingForVfio",
        "progressing",
        "A bound GPU cannot be opened through vfio",
        "Run `gpu-fabric doctor`",
    )
    VFIO_TIMEOUT = (
        "VfioTimeout",
        "failed",
        "The wait of `WaitingForVfio` is over. The node recovers by itself if it ends after all",
        "Run `gpu-fabric doctor`",
    )
    FABRIC_MANAGER_BUSY = "FabricManagerBusy", "progressing", "A start or a GPU reset is under way"
    WAITING_FOR_WORKLOADS = (
        "WaitingForWorkloads",
        "waiting",
        "A change needs idle GPUs",
        "Stop the workloads that it names",
    )
    MODULE_MAP_INCOMPLETE = (
        "ModuleMapIncomplete",
        "waiting",
        "The map lacks GPUs that are in use",
        "Stop the VMs that it names",
    )
    MODULE_MAP_INVALID = (
        "ModuleMapInvalid",
        "failed",
        "Module IDs repeat, or are outside 1 to 16",
        "Check the board's firmware",
    )
    NO_NV_SWITCH = (
        "NoNvSwitch",
        "failed",
        "The pool is in shared mode, and the node has no NVSwitch",
        "Use `full-passthrough`",
    )
    UNSUPPORTED_BOARD = (
        "UnsupportedBoard",
        "failed",
        "The pool is in shared mode, and the board is an A100",
        "Use `full-passthrough`",
    )
    SWITCH_ON_VFIO = (
        "SwitchOnVfio",
        "failed",
        "Something else put the switches on vfio",
        "Take their ID out of `vfio-pci.ids`",
    )
    VERSION_MISMATCH = (
        "VersionMismatch",
        "failed",
        "Fabric Manager and the driver differ; both are named",
        "Install the matching Fabric Manager",
    )
    SETTINGS_IGNORED = (
        "SettingsIgnored",
        "failed",
        "Fabric Manager runs in another mode, or without a setting",
        "Use a newer image, or have the unit read the usual file",
    )
    FABRIC_MANAGER_MISSING = (
        "FabricManagerMissing",
        "failed",
        "The host has no `fabricmanager.cfg`",
        "Install `nvidia-fabricmanager`",
    )
    LIBRARY_MISSING = (
        "LibraryMissing",
        "failed",
        "The driver has no usable libnvfm",
        "Install `nvidia-fabricmanager-dev`",
    )
    MODULE_MISSING = "ModuleMissing", "failed", "`ib_umad` cannot be loaded", "Add it to the node image"
    HOST_DRIVER_IN_THE_WAY = (
        "HostDriverInTheWay",
        "failed",
        "Source `container` on a host that runs its own Fabric Manager",
        "Use source `host`",
    )
    FABRIC_MANAGER_ERROR = (
        "FabricManagerError",
        "failed",
        "libnvfm returned an error, which is named",
        "See Fabric Manager's log",
    )
    FILE_UNREADABLE = (
        "FileUnreadable",
        "failed",
        "The file that is named cannot be read",
        "Run as root, or replace the file",
    )
    FILE_UNWRITABLE = (
        "FileUnwritable",
        "failed",
        "The file that is named cannot be written",
        "Make room, or make it writable",
    )
    RECORD_CORRUPT = (
        "RecordCorrupt",
        "failed",
        "A [stored file](formats.md) is damaged",
        "Put back a good copy",
    )
    RECORD_TOO_NEW = "RecordTooNew", "failed", "A stored file is from a later release", "Use that release"
    OPERATOR_DRIVER_NOT_FOUND = (
        "OperatorDriverNotFound",
        "failed",
        "No operator object deploys a driver to the pool's nodes",
        "Add one, or change the source",
    )
    OPERATOR_DRIVER_SHARED = (
        "OperatorDriverShared",
        "failed",
        "That object also serves other nodes, or a pool with other settings",
        "Give the pool its own `NVIDIADriver`",
    )
    OPERATOR_RECORD_UNREADABLE = (
        "OperatorRecordUnreadable",
        "failed",
        "Our annotation on it is damaged",
        "Remove the annotation",
    )
    NO_SUCH_PARTITION = (
        "NoSuchPartition",
        "failed",
        "Fabric Manager has no partition with that ID",
        "Choose one from `gpu-fabric fabric list`",
    )
    PARTITION_IN_USE = (
        "PartitionInUse",
        "failed",
        "It overlaps an active partition, or its GPUs are held",
        "Deactivate that one, or stop the holder",
    )
    WRONG_FUNCTIONS = (
        "WrongFunctions",
        "failed",
        "The virtual functions do not suit the mode or the partition",
        "Give one `--vf` for each GPU in vGPU mode, and none otherwise",
    )
    FABRIC_MANAGER_READY = "FabricManagerReady", "ready", "The driver and Fabric Manager run as declared"
    DRIVER_READY = "DriverReady", "ready", "The driver runs as declared, on a node with no NVSwitch"
    FULL_PASSTHROUGH = "FullPassthrough", "ready", "A VM gets the switches, and runs Fabric Manager itself"
    FABRIC_MANAGER_NOT_NEEDED = "FabricManagerNotNeeded", "ready", "The pool asks nothing of the node's driver"
    VALIDATED = "Validated", "ready", "The driver and Fabric Manager still run as declared"
    RELEASED = "Released", "ready", "The host's Fabric Manager is as it was found"

    # Publishing.
    NVLINK_LOST = (
        "NvLinkLost",
        "warning",
        "A running VM's partition was deactivated, or the driver was reloaded under it",
        "Restart that VM",
    )
    PARTITION_UNCLAIMED = (
        "PartitionUnclaimed",
        "warning",
        "A partition is active, and nothing holds its GPUs",
        "`gpu-fabric fabric deactivate` on the node",
    )
    STATE_NOT_WRITABLE = (
        "StateNotWritable",
        "failed",
        "The agent's state folder is full or read-only, so no grant could be recorded",
        "Free space there, or mount it writable",
    )
    PUBLISHED = (
        "Published",
        "ready",
        "The kubelet, or the node's ResourceSlice, shows exactly the devices that are offered",
    )
    PUBLISHED_BY_OTHER = "PublishedByOther", "ready", "The pool uses one of NVIDIA's publishers"
    NOTHING_PUBLISHED = (
        "NothingPublished",
        "ready",
        "Both publishers are off, or the mode is `vgpu`",
        "Turn one on, if that was not meant",
    )
    SHARE_CHOSEN = "ShareChosen", "ready", "The node has chosen which GPUs go to containers"
    SPLIT_IMPOSSIBLE = (
        "SplitImpossible",
        "failed",
        "The node's partitions or IOMMU groups do not add up to `containerGpus`",
        "Write one of the counts that the message gives",
    )
    SIDES_SETTLED = "SidesSettled", "ready", "Nothing keeps a GPU from the side that it belongs to"
    LEAVING_THE_OFFER = (
        "LeavingTheOffer",
        "progressing",
        "GPUs that go to containers are being taken off the VMs' offer",
    )
    CHANGING_SIDES = (
        "ChangingSides",
        "waiting",
        "A new `containerGpus` waits for the VMs or containers on the GPUs that change sides",
        "Stop those that are named when it suits; nothing is evicted",
    )
    STOPPING_PLUGIN = (
        "StoppingPlugin",
        "progressing",
        "NVIDIA's device plugin must stop before the containers' GPUs can change",
        "If it lasts, see that the controller runs, and check the node's kubelet",
    )
    CONTAINERS_SERVED = "ContainersServed", "ready", "NVIDIA's device plugin may offer the containers' share"
    CONTAINERS_WAIT = "ContainersWait", "waiting", "The split is changing", "See the node's earlier conditions"
    CONTAINERS_UNSERVED = (
        "ContainersUnserved",
        "warning",
        "Every GPU of the containers' share is faulty, or in shared mode any, or its partition",
        "Mend the GPU that is named, or change `containerGpus`",
    )
    GATE_NOT_WRITABLE = (
        "GateNotWritable",
        "failed",
        "The file in `/run/gpu-fabric` that lets NVIDIA's device plugin start cannot be changed",
        "Make the folder writable",
    )
    SLICE_NOT_WRITTEN = (
        "SliceNotWritten",
        "failed",
        "Our DRA driver cannot write or delete its node's ResourceSlice",
        "It needs Kubernetes 1.34. Check that the node reaches the API server; `pulumi up --refresh` restores our RBAC",
    )
    NO_RIVAL = "NoRival", "ready", "No other publisher is in the way"
    NOT_GRANTING = "NotGranting", "ready", "The node is being drained, or an earlier step is not done"
    WITHDRAWN = "Withdrawn", "ready", "Our plugin has been removed from the node"
    WAITING_FOR_KUBELET = (
        "WaitingForKubelet",
        "progressing",
        "The kubelet is down, refuses the resource, or does not list the agent's pod",
        "If it lasts, read the kubelet's log",
    )
    WAITING_FOR_PARTITIONS = (
        "WaitingForPartitions",
        "progressing",
        "Fabric Manager does not list its partitions",
        "See [NVLink](../how-to/nvlink.md)",
    )
    COUNTER_NOT_PUBLISHED = (
        "CounterNotPublished",
        "progressing",
        "The API server refuses the agent's patch of the Node",
        "Check that the node reaches the API server; `pulumi up --refresh` restores our RBAC",
    )
    NODE_STATUS_NOT_CLEARED = (
        "NodeStatusNotCleared",
        "progressing",
        "The API server refuses the agent's patch of the Node",
        "Check that the node reaches the API server; `pulumi up --refresh` restores our RBAC",
    )
    DEACTIVATING_PARTITIONS = (
        "DeactivatingPartitions",
        "progressing",
        "Fabric Manager fails to deactivate a partition",
        "None: after 30 s the agent warns and goes on",
    )
    FOREIGN_PUBLISHER = "ForeignPublisher", "waiting", "Another publisher runs on the node", "Stop it there"
    GPUS_IN_USE = "GpusInUse", "waiting", "A pod holds GPUs that are to be withdrawn", "End the pod"
    NOTHING_TO_OFFER = (
        "NothingToOffer",
        "waiting",
        "No GPU, or no whole partition, is usable",
        "See the node's other conditions",
    )
    LAYOUT_DOES_NOT_FIT = (
        "LayoutDoesNotFit",
        "failed",
        "The board lacks partitions for the layout",
        "Choose a smaller layout",
    )
    CDI_NOT_WRITABLE = "CdiNotWritable", "failed", "`/run/cdi` cannot be written", "Make it writable"
    GRANT_RECORD_UNREADABLE = (
        "GrantRecordUnreadable",
        "failed",
        "The record cannot be read, or a later release wrote it",
        "Mend the disk, or run that release",
    )
