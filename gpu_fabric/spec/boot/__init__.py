"""What settings do to a node at boot, on any system, and whether that suits its pool."""
