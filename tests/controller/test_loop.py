import pytest

from gpu_fabric.controller import loop
from gpu_fabric.controller.snapshot import Write
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.kube.election import Election


@pytest.mark.parametrize(
    ("code", "at_once", "in_the_end"), [(409, 0, 0), (0, 0, 0), (503, 0, 1), (401, 0, 1), (403, 1, 1)]
)
def test_only_a_refusal_that_will_not_pass_fails_a_node(monkeypatch, code, at_once, in_the_end):
    class Refusing:
        def patch(self, *_):
            raise ApiError(code, "no")

    monkeypatch.setattr(Election, "leading", True)
    controller = loop.Controller(Refusing(), "ns", "me", pod_deadline_seconds=1, manage_kubevirt=False)
    writes = [Write("patch", kinds.NODE, "n1", {})]
    assert (controller._write_in_order(writes), len(controller._refused)) == (False, at_once)
    monkeypatch.setattr(loop, "_STUMBLE_SECONDS", 0)
    assert (controller._write_in_order(writes), len(controller._refused)) == (False, in_the_end)
