"""The API server in memory answers as a real one does, in all that the storms rely on."""

import contextlib

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.processes import wait_for
from tests.storm.cluster.api_server import DEFINITION, ApiServer
from tests.storm.runtime import virtual_runtime

GROUP = "storm.example.com"
WIDGET = kinds.Kind(f"{GROUP}/v1", "Widget", "widgets")
_ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
_VERSION = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}, "schema": _ANYTHING}
WIDGETS = {
    "apiVersion": DEFINITION.api_version,
    "kind": DEFINITION.name,
    "metadata": {"name": f"widgets.{GROUP}"},
    "spec": {
        "group": GROUP,
        "scope": "Cluster",
        "names": {"kind": "Widget", "plural": "widgets"},
        "versions": [_VERSION],
    },
}


class InMemory(ApiServer):
    get = ApiServer.find


@pytest.fixture(params=["memory", pytest.param("real", marks=pytest.mark.lab)])
def api(request):
    with contextlib.ExitStack() as stack:
        if request.param == "real":
            api = request.getfixturevalue("control_plane").api
        else:
            api = InMemory(stack.enter_context(virtual_runtime(0)))
        api.create(WIDGETS)
        yield api
        for name in ("a", "b"):
            with contextlib.suppress(ApiError):
                api.patch(WIDGET, name, {"metadata": {"finalizers": None}})
        api.delete(DEFINITION, WIDGETS["metadata"]["name"])
        wait_for(lambda: not api.get(DEFINITION, WIDGETS["metadata"]["name"]), "the CRD to go")


def widget(name="a", **metadata):
    return {
        "apiVersion": WIDGET.api_version,
        "kind": "Widget",
        "metadata": {"name": name, **metadata},
        "spec": {"n": 1},
    }


def code_of(request, *arguments, **options):
    try:
        request(*arguments, **options)
    except ApiError as error:
        return error.code
    return 200


def created(api, obj):
    wait_for(lambda: code_of(api.create, obj) == 200, "the kind to be served")
    return api.get(WIDGET, obj["metadata"]["name"])


def test_versions_generations_and_the_status(api):
    first = created(api, widget() | {"status": {"s": 1}})
    assert (first["metadata"]["generation"], "status" in first) == (1, False)
    assert code_of(api.create, widget()) == 409
    assert code_of(api.replace, widget()) == 422

    reported = api.replace(first | {"spec": {"n": 9}, "status": {"s": 2}}, "status")
    assert (reported["metadata"]["generation"], reported["spec"], reported["status"]) == (1, {"n": 1}, {"s": 2})
    assert code_of(api.replace, first) == 409
    assert (
        code_of(api.patch, WIDGET, "a", {"metadata": {"resourceVersion": first["metadata"]["resourceVersion"]}}) == 409
    )

    changed = api.replace(reported | {"spec": {"n": 2}, "status": {"s": 9}})
    assert (changed["metadata"]["generation"], changed["status"]) == (2, {"s": 2})
    assert api.replace(changed)["metadata"]["resourceVersion"] == changed["metadata"]["resourceVersion"]
    assert api.patch(WIDGET, "a", {"metadata": {"labels": {"k": "v"}}})["metadata"]["generation"] == 2
    assert "labels" not in api.patch(WIDGET, "a", {"metadata": {"labels": {"k": None}}})["metadata"]
    assert code_of(api.patch, WIDGET, "b", {}) == 404


def test_finalizers_and_the_deletion_of_a_crd(api):
    created(api, widget(finalizers=[f"{GROUP}/one"]))
    created(api, widget("b"))
    assert code_of(api.delete, WIDGET, "a", preconditions={"uid": "another"}) == 409

    api.delete(DEFINITION, WIDGETS["metadata"]["name"])
    wait_for(lambda: not api.get(WIDGET, "b"), "the widget without a finalizer to go")
    wait_for(lambda: "deletionTimestamp" in api.get(WIDGET, "a")["metadata"], "the other to be marked")
    assert api.get(WIDGET, "a")["metadata"]["generation"] == 2
    assert code_of(api.patch, WIDGET, "a", {"metadata": {"finalizers": [f"{GROUP}/one", f"{GROUP}/two"]}}) == 422
    wait_for(lambda: code_of(api.create, widget("b")) == 403, "new widgets to be refused")

    api.patch(WIDGET, "a", {"metadata": {"finalizers": None}})
    wait_for(lambda: code_of(api.create, widget("b")) == 404, "the kind to go")
