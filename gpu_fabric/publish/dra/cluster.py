"""What our DRA driver needs of the API server."""

from collections.abc import Callable
from typing import Any, Protocol

from gpu_fabric.api.views.dra import ClaimView

Object = dict[str, Any]


class Cluster(Protocol):
    """The claims of a node's pods, and that node's own slices. Thread-safe. A request may raise ClusterError."""

    @property
    def node(self) -> str: ...

    def node_uid(self) -> str: ...

    def claim(self, namespace: str, name: str) -> ClaimView | None: ...

    def watch_slices(self, on_change: Callable[[], None]) -> None:
        """From now until `stop_watching`, `slices` seldom needs a request. Repeatable."""

    def stop_watching(self) -> None: ...

    def slices(self) -> list[Object]: ...

    def write_slice(self, obj: Object) -> None:
        """Create it, or replace it if it has a name."""

    def delete_slice(self, obj: Object) -> None: ...
