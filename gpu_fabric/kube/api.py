"""Requests to the API server."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2
from lightkube import ConfigError

from gpu_fabric.kube import config, connection
from gpu_fabric.kube.exec_plugin import LoginError
from gpu_fabric.kube.kinds import Kind, kind_of

Object = dict[str, Any]

WATCH_GRACE_SECONDS = 10  # how late a server may be in ending a watch

_REQUEST_SECONDS = 20
_PAGE_SIZE = 500


class ApiError(Exception):
    """A request failed. `code` is the HTTP status, or 0 where no API server answered."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Api:
    """Thread-safe. Without `kubeconfig` it uses $KUBECONFIG, ~/.kube/config, or the pod's service account."""

    def __init__(self, kubeconfig: Path | str | None = None, *, manager: str = "gpu-fabric", context: str = "") -> None:
        try:
            found = config.load(kubeconfig, context)
            self._http = connection.connect(found, httpx2.Timeout(_REQUEST_SECONDS))
        except Exception as error:  # a malformed file surfaces as whatever the parser tripped over
            raise ApiError(
                0, f"no usable Kubernetes configuration ({error}); point KUBECONFIG at one, or see `gpu-fabric lab up`"
            ) from None
        self._http.headers["User-Agent"] = manager
        self._manager = manager
        self.namespace: str = found.parsed.namespace  # the context's

    def close(self) -> None:
        self._http.close()

    def get(self, kind: Kind, name: str, namespace: str = "") -> Object | None:
        try:
            return self._json("GET", kind.path(namespace, name))
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    def items(self, kind: Kind, namespace: str = "", **selectors: str) -> list[Object]:
        return [item for page in self.pages(kind, namespace, **selectors) for item in page["items"]]

    def pages(self, kind: Kind, namespace: str = "", **selectors: str) -> Iterator[Object]:
        params = {"limit": str(_PAGE_SIZE), **selectors}
        while True:
            page = self._json("GET", kind.path(namespace), params=params)
            yield page
            if not page["metadata"].get("continue"):
                return
            params["continue"] = page["metadata"]["continue"]

    def watch(
        self, kind: Kind, version: str, namespace: str = "", *, seconds: int = 300, **selectors: str
    ) -> Iterator[tuple[str, Object]]:
        """Events after `version`, until the server ends the watch, which it is asked to do after `seconds`."""
        params = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "1", "timeoutSeconds": str(seconds)}
        # A connection that outlives the server's own limit is dead, whatever TCP believes.
        timeout = httpx2.Timeout(_REQUEST_SECONDS, read=seconds + WATCH_GRACE_SECONDS)
        try:
            with self._http.stream("GET", kind.path(namespace), params=params | selectors, timeout=timeout) as response:
                _raise_for_status(response)
                pending = b""
                for chunk in response.iter_bytes():  # not iter_lines, which also splits at U+0085 inside strings
                    *lines, pending = (pending + chunk).split(b"\n")
                    for event in map(json.loads, lines):
                        if event["type"] == "ERROR":
                            raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                        yield event["type"], event["object"]
        except LoginError as error:
            raise ApiError(401, str(error)) from None
        except (httpx2.HTTPError, ValueError, KeyError, TypeError) as error:
            raise self._unreachable(error) from None

    def create(self, obj: Object, *, dry_run: bool = False) -> Object:
        path = kind_of(obj).path(obj["metadata"].get("namespace", ""))
        return self._write("POST", path, obj, "application/json", dry_run)

    def apply(self, obj: Object, *, dry_run: bool = False) -> Object:
        path = kind_of(obj).path(obj["metadata"].get("namespace", ""), obj["metadata"]["name"])
        return self._write("PATCH", path, obj, "application/apply-patch+yaml", dry_run, force="true")

    def replace(self, obj: Object, subresource: str = "") -> Object:
        """Fails with 409 if the object has changed since it was read."""
        path = kind_of(obj).path(obj["metadata"].get("namespace", ""), obj["metadata"]["name"], subresource)
        return self._write("PUT", path, obj, "application/json")

    def patch(
        self, kind: Kind, name: str, patch: Object, namespace: str = "", subresource: str = "", *, dry_run: bool = False
    ) -> Object:
        """A JSON merge patch. Give `metadata.resourceVersion` to make it conditional."""
        return self._write(
            "PATCH", kind.path(namespace, name, subresource), patch, "application/merge-patch+json", dry_run
        )

    def post(self, path: str, body: Object) -> Object:
        return self._write("POST", path, body, "application/json")

    def delete(self, kind: Kind, name: str, namespace: str = "", **options: object) -> None:
        """`options` are fields of DeleteOptions. An object that is already gone is no error."""
        try:
            self._json("DELETE", kind.path(namespace, name), json=options)
        except ApiError as error:
            if error.code != 404:
                raise

    def text(self, path: str) -> str:
        return self._request("GET", path).text

    def _write(self, method: str, path: str, body: Object, media: str, dry_run: bool = False, **params: str) -> Object:
        params |= {"fieldManager": self._manager, "fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self._json(method, path, params=params, content=json.dumps(body), headers={"Content-Type": media})

    def _json(self, method: str, path: str, **options: Any) -> Object:
        try:
            answer = self._request(method, path, **options).json()
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or "kind" not in answer:  # such as a proxy's login page
            fix = "check `server` in the kubeconfig, and any proxy on the way"
            raise ApiError(0, f"what answers at {self._http.base_url} is not a Kubernetes API server; {fix}")
        return answer

    def _request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        try:
            response = self._http.request(method, path, **options)
        except LoginError as error:
            raise ApiError(401, str(error)) from None
        except (httpx2.HTTPError, ConfigError, OSError) as error:
            raise self._unreachable(error) from None
        _raise_for_status(response)
        return response

    def _unreachable(self, error: Exception) -> ApiError:
        return ApiError(0, f"no answer from the API server at {self._http.base_url} ({error})")


def _raise_for_status(response: httpx2.Response) -> None:
    if response.is_success:
        return
    response.read()
    try:
        message = response.json()["message"]
    except (ValueError, KeyError, TypeError):
        message = response.text.strip()
    raise ApiError(response.status_code, message)
