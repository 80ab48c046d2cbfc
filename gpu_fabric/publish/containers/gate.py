"""The file without which the pod of NVIDIA's device plugin cannot start on a node that also has VMs.

That plugin offers every GPU that it finds on `nvidia`, and after a boot all are there. The file is in /run, so the pod
waits until the agent has taken the VMs' GPUs away.
"""

from pathlib import Path

from gpu_fabric import store
from gpu_fabric.spec import names

_FORMAT = store.Format[frozenset[str]](lambda data: frozenset(data["gpus"]), lambda gpus: {"gpus": sorted(gpus)})


class Gate:
    """Open, closing while the plugin or its containers may still have a GPU that leaves, or closed.

    A change raises OSError or StoreError."""

    def __init__(self, host_root: Path) -> None:
        self._file = host_root / names.PLUGIN_GATE
        self._closing = self._file.with_suffix(".closing")

    @property
    def is_open(self) -> bool:
        return self._file.is_file()

    @property
    def is_closing(self) -> bool:
        return self._closing.exists()

    def gpus(self) -> frozenset[str]:
        """The GPUs for which it was opened. The plugin looks for them only as it starts."""
        try:
            return _FORMAT.load(self._file) or frozenset()
        except store.StoreError:
            return frozenset()

    def open(self, gpus: frozenset[str]) -> None:
        if self._file.is_dir():  # a runtime makes one where it restarts a container whose mount has gone
            self._file.rmdir()
        _FORMAT.save(self._file, gpus)

    def start_closing(self) -> None:
        if self.is_open:
            self._file.replace(self._closing)

    def reopen_closing(self) -> None:
        """Call a closed gate closing again."""
        if not self.is_open:
            _FORMAT.save(self._closing, frozenset())

    def finish_closing(self) -> None:
        self._closing.unlink(missing_ok=True)
