"""A local control plane and simulated GPU nodes. Only the command line and tests import it."""
