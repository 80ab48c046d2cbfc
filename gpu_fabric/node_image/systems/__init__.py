"""One renderer for each operating system."""
