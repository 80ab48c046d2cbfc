"""Prints the surface that needs no cluster, of whichever gpu-fabric is first on the path."""

from tests.compatibility import children, commands, python_names, surface

if __name__ == "__main__":
    print(surface.dump(python_names.collect() | commands.collect() | children.collect()), end="")
