"""NUMA hints, as a kubelet with a Topology Manager policy reads and uses them."""

import itertools

import pytest

from gpu_fabric.pci import Kind
from gpu_fabric.publish.claims.devices import Device
from gpu_fabric.publish.device_plugin.offer import Offer, ResourceNames, Usage
from gpu_fabric.publish.device_plugin.servers import socket_name
from gpu_fabric.publish.kubelet import rpc
from gpu_fabric.publish.kubelet.api import deviceplugin_pb2, deviceplugin_pb2_methods
from gpu_fabric.publish.kubelet.device_ids import address_of
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from tests.agent.rig import BASE
from tests.publish.rig import SHARED

HINTS = {"devicePlugin": {"numaHints": True}}
GPUS = "abcdefgh"
NAMES = ResourceNames(partitions={size: f"x{size}" for size in (1, 2, 4, 8)})
# Pairs are not neighbours on the bus, as on an H100 board.
TABLE = dict(enumerate(map(frozenset, [GPUS, "abcd", "efgh", "ac", "bd", "eg", "fh", *GPUS])))


def offer_on(nodes):
    devices = {a: Device(a, Kind.GPU, frozenset(a), (), (), numa) for a, numa in zip(GPUS, nodes, strict=True)}
    return Offer(NAMES, devices, TABLE, numa_hints=True)


def told(node, resource):
    """Each device's NUMA nodes in the list that a kubelet gets, in the order of their addresses."""
    with rpc.connect(KubeletPaths.of(node.host).device_plugins / socket_name(resource)) as channel:
        first = next(iter(deviceplugin_pb2_methods.LIST_AND_WATCH.call(channel, deviceplugin_pb2.Empty())))
    devices = sorted(first.devices, key=lambda device: address_of(device.ID))
    return [[each.ID for each in d.topology.nodes] if d.HasField("topology") else None for d in devices]


def test_gpus_have_their_own_node_and_switches_none(rig):
    node = rig(**HINTS)
    node.publish()
    assert told(node, BASE) == [[0]] * 4 + [[1]] * 4
    assert told(node, f"{BASE}-nvswitch") == [None] * 4


@pytest.mark.slow
def test_a_partitions_gpus_have_all_its_nodes(rig):
    node = rig(**SHARED, **HINTS)
    node.publish()
    assert told(node, f"{BASE}-x4") == [[0]] * 4 + [[1]] * 4
    assert told(node, f"{BASE}-x8") == [[0, 1]] * 8


@pytest.mark.slow
def test_there_are_none_unless_the_pool_asks(board):
    assert told(board, f"{BASE}-x4") == [None] * 8


def test_one_gpu_on_no_known_node_ends_the_hints():
    assert offer_on([0, 0, 0, None, 1, 1, 1, 1]).hints("x2") == {}


@pytest.mark.parametrize("nodes", [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 2, 2, 3, 3]], ids=["two", "four"])
def test_whichever_nodes_the_kubelet_chooses_it_ends_with_a_whole_partition(nodes):
    offer, tried = offer_on(nodes), 0
    masks = [set(mask) for count in range(1, 5) for mask in itertools.combinations(set(nodes), count)]
    states = [frozenset(taken) for count in range(3) for taken in itertools.combinations(GPUS, count)]
    for (size, resource), mask, taken in itertools.product(NAMES.partitions.items(), masks, states):
        usage, hints = Usage(occupied=taken), offer.hints(resource)
        aligned = [a for a, ok in offer.health(resource, usage).items() if ok and mask.intersection(hints[a])]
        if len(aligned) >= size:
            # devicesToAllocate asks for our preference only if it has more aligned devices than it needs.
            chosen = offer.choose(resource, aligned, (), size, usage) if len(aligned) > size else aligned
            assert frozenset(chosen) in TABLE.values()
            tried += 1
    assert tried > 200
