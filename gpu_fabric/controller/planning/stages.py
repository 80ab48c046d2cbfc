"""What a node's change costs, and the stage that it has reached. Both are read from the cluster on every pass."""

import functools
import re
from enum import Enum, auto
from typing import Literal

from gpu_fabric.api.views.pods import PodView
from gpu_fabric.controller.integrations.gpu_operator import operands, plugin, takeover
from gpu_fabric.controller.planning.node_state import DRA_COMPONENTS, NodeState
from gpu_fabric.controller.planning.pod_failures import failing_container, why_cannot_start
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.plan.publishers import Interface
from gpu_fabric.spec import resources

Cost = Literal["resplit", "drain", "release"]


class Stage(Enum):
    """The stages of a change, in order. A change skips those that it does not need."""

    REPLACING_AGENT = auto()  # first, since an old agent may not know the new keys
    REPLACING_FAILED_PODS = auto()
    HANDING_PLUGIN_OVER = auto()  # to the GPU Operator's. Containers keep their GPUs, so it needs no drain
    STARTING_RESPLIT = auto()  # the agent drains the GPUs that change sides, while the others serve
    STARTING_DRAIN = auto()
    AWAITING_AGENT = auto()  # until it reports that it is idle, or has released the node
    STOPPING_PUBLISHER = auto()
    AWAITING_KUBELET = auto()  # until it has dropped the stopped plugin's resource
    DELETING_SLICES = auto()  # NVIDIA's DRA driver leaves them behind, whether we ran it or the GPU Operator did
    STARTING_RELEASE = auto()
    STOPPING_DRIVER = auto()
    OPTING_OUT_OF_OPERATOR = auto()
    STOPPING_OPERANDS = auto()
    AWAITING_SHARED_DRIVER = auto()  # until every node that shares the GPU Operator's driver is idle too
    LEAVING = auto()
    RESTARTING_OPERATOR_DRIVER = auto()
    STARTING_TO_SERVE = auto()
    DONE = auto()


class PendingChange:
    """What stands between one node and its pool's plan. Nothing does while the node is `frozen`."""

    def __init__(self, state: NodeState, snapshot: Snapshot, *, frozen: bool, driver_restarts: bool) -> None:
        self._state = state
        self._snapshot = snapshot
        self._driver_restarts = driver_restarts
        changeable = not frozen and state.gpu_node is not None
        self.cost = self._cost() if changeable else None
        # A node that is leaving keeps an agent that works: the new image may be why the pool is being destroyed.
        keeps_agent = frozen or (state.owner is None and not why_cannot_start(state.pods_of("agent")))
        self.old_agents = [] if keeps_agent else state.outdated("agent")
        self.failed_pods = self._failed_pods() if changeable and not self.cost else []
        self.hands_plugin_over = changeable and not self.cost and self._can_hand_plugin_over()

    def stage(self) -> Stage:
        state = self._state
        if self.old_agents:
            return Stage.REPLACING_AGENT
        if self.failed_pods:
            return Stage.REPLACING_FAILED_PODS
        if self.hands_plugin_over:
            return Stage.HANDING_PLUGIN_OVER
        if not self.cost:
            return Stage.DONE
        if self.cost == "resplit":
            return Stage.STARTING_RESPLIT
        if self._has_nothing_to_undo():
            return self._last_stage()
        if state.intent == "Serve" or not state.changing:
            return Stage.STARTING_DRAIN
        if state.phase not in ("Idle", "Released"):
            return Stage.AWAITING_AGENT
        return self._publisher_stage() or self._release_stage() or self._operator_stage() or self._last_stage()

    @functools.cached_property
    def may_be_in_use(self) -> bool:
        """Whether a node that is joining its pool may have workloads of another publisher, and so is only observed."""
        state, desired = self._state, self._state.desired
        return desired is not None and bool(
            self._driver_restarts
            or takeover.active_operands(state.node, desired, self._snapshot)
            or state.placed_driver not in (None, desired.driver_daemon_set)
            or state.placed_publisher not in (None, desired.publisher_daemon_set)
        )

    @functools.cached_property
    def remaining_operands(self) -> list[str]:
        """The GPU Operator's pods that have yet to leave."""
        desired = self._state.desired
        return takeover.remaining_pods(self._state.node, desired, self._snapshot) if desired else []

    @functools.cached_property
    def outdated_operator_drivers(self) -> list[str]:
        """The GPU Operator's driver pods that the pool keeps, and that have yet to restart with its settings."""
        desired = self._state.desired
        kept = desired is not None and operands.keeps_driver(desired)
        return takeover.outdated_driver_pods(self._state.node, self._snapshot) if kept else []

    def _cost(self) -> Cost | None:
        state, current, desired = self._state, self._state.current, self._state.desired
        if desired is None or current is None:
            return "release"
        change = "none" if desired is current else desired.plan.change_from(current.plan)
        untouched = state.intent == "Observe" and state.placed_driver is None
        if change == "release" and not untouched:
            return "release"
        if state.placed_driver not in (None, desired.driver_daemon_set) or state.has_other_settings("driver"):
            return "release"
        # While a share is being given up, its agent says when the plugin goes.
        stray = state.placed_publisher not in (None, desired.publisher_daemon_set) and not state.has_share
        if change == "drain" or stray:
            return "drain"
        if state.intent == "Observe" or self._driver_restarts or state.has_other_settings(*DRA_COMPONENTS):
            return "drain"
        return "resplit" if change == "resplit" else None

    def _can_hand_plugin_over(self) -> bool:
        state = self._state
        if state.intent != "Serve" or not plugin.is_withheld(state.node, state.current, self._snapshot):
            return False
        if state.placed_publisher is None or not plugin.may_share_gpus(self._snapshot):
            return True
        # An agent that has just started does not know of any workload yet.
        return not state.busy and not any(
            resources.NVIDIA_GPU in pod.limits and not pod.ended for pod in self._snapshot.every_pod_on(state.name)
        )

    def _failed_pods(self) -> list[PodView]:
        """The pods that serve no VM, and that a new one may mend."""
        state = self._state
        failed = [pod for pod in state.outdated("driver", *DRA_COMPONENTS) if failing_container(pod)]
        if state.has_dead_driver_root:  # the agent names the pod once no VM runs, and never its successor
            words = re.findall(r"[-\w]+", state.report.message)
            failed += [p for p in state.pods_of(*DRA_COMPONENTS) if p.uid in words and p not in failed]
        return failed

    def _has_nothing_to_undo(self) -> bool:
        state = self._state
        if state.placed_driver is not None or state.placed_publisher is not None:
            return False
        if state.intent == "Observe":
            return state.desired is None  # the takeover was called off
        return state.report.phase is None  # an agent reports before it first touches its node

    def _publisher_stage(self) -> Stage | None:
        state = self._state
        if state.has_publisher:
            return Stage.STOPPING_PUBLISHER
        if state.current is None or state.intent == "Observe" or state.current.publisher_daemon_set is None:
            return None
        if state.current.plan.groups[-1].publisher.interface is Interface.DRA:
            return Stage.DELETING_SLICES if self._snapshot.slices_of(state.name) else None
        if state.node.labels.get(operands.PLUGIN) == "true":  # the GPU Operator's plugin goes with its other pods
            return None
        return Stage.AWAITING_KUBELET if state.node.allocatable.get(resources.NVIDIA_GPU, "0") != "0" else None

    def _release_stage(self) -> Stage | None:
        state = self._state
        if self.cost != "release":
            return None
        if state.intent != "Release":
            return Stage.STARTING_RELEASE
        return Stage.STOPPING_DRIVER if state.pods_of("driver") or state.placed_driver is not None else None

    def _operator_stage(self) -> Stage | None:
        state, desired = self._state, self._state.desired
        if desired is None or (desired is state.current and state.intent != "Observe"):
            return None
        if takeover.active_operands(state.node, desired, self._snapshot):
            return Stage.OPTING_OUT_OF_OPERATOR
        if self.remaining_operands:
            return Stage.STOPPING_OPERANDS
        return Stage.DELETING_SLICES if self._snapshot.gpu_clusters and self._snapshot.slices_of(state.name) else None

    def _last_stage(self) -> Stage:
        if self._driver_restarts:
            return Stage.AWAITING_SHARED_DRIVER
        if self._state.desired is None:
            return Stage.LEAVING
        return Stage.RESTARTING_OPERATOR_DRIVER if self.outdated_operator_drivers else Stage.STARTING_TO_SERVE
