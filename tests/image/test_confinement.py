"""The guard that stands between the shipped DaemonSet and this machine's hardware."""

import pytest

from tests.image.shipped import assert_confined, for_the_lab, shipped_objects


@pytest.fixture
def tree(tmp_path):
    (tmp_path / ".gpu-fabric-lab").mkdir()
    return tmp_path


@pytest.fixture
def agent():
    return next(obj for obj in shipped_objects() if obj["kind"] == "DaemonSet")


def test_the_daemon_set_is_refused_as_shipped(agent, tree):
    with pytest.raises(AssertionError, match="is this machine's"):
        assert_confined(agent, tree)


def test_a_privileged_pod_with_its_own_sysfs_is_refused(agent, tree):
    changed = for_the_lab(agent, tree, 6443)
    assert_confined(changed, tree)
    changed["spec"]["template"]["spec"]["containers"][0]["volumeMounts"].pop()
    with pytest.raises(AssertionError, match="would see this machine's /sys"):
        assert_confined(changed, tree)


def test_a_tree_that_is_not_simulated_is_refused(agent, tmp_path):
    with pytest.raises(AssertionError, match="not a simulated host"):
        assert_confined(for_the_lab(agent, tmp_path, 6443), tmp_path)
