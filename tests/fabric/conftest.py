import pytest

pytest.register_assert_rewrite("tests.fabric.nodes")


@pytest.fixture
def make_node(tmp_path):
    from tests.fabric.nodes import Node

    nodes = []

    def make(machine="hgx-h100", **options):
        nodes.append(Node(tmp_path / str(len(nodes)), machine, **options))
        return nodes[-1]

    yield make
    for node in nodes:
        node.kill_pod()


@pytest.fixture
def node(make_node):
    """An HGX H100 whose image has NVIDIA's driver and Fabric Manager."""
    return make_node()
