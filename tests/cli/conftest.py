from tests.pci.conftest import machine, memory_path

__all__ = ["machine", "memory_path"]
