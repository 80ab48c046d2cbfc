"""`python -m tests.compatibility.snapshot` writes both surface files, from the code of `release.COMMIT`."""

import tempfile
from pathlib import Path

from tests.compatibility import release, surface
from tests.compatibility.installation import released_installation

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tree = release.unpack(Path(folder))
        surface.OFFLINE.write_text(release.run_python(tree, "-m", "tests.compatibility.offline"))
        with released_installation(tree) as installation:
            surface.LIVE.write_text(surface.dump(installation.live_surface(installation.old_program)))
