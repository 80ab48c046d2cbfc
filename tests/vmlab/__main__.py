"""`python -m tests.vmlab COMMAND`: run one bash command in the emulated host."""

import argparse
import sys

from tests import vmlab

parser = argparse.ArgumentParser(prog="python -m tests.vmlab", description=__doc__)
parser.add_argument("-t", "--topology", default="mixed", help="hgx, mixed, or a list such as quad,gpu*2")
parser.add_argument("-k", "--kernel", default="6.1", choices=list(vmlab.KERNELS))
parser.add_argument("--append", default="", help="more kernel arguments")
parser.add_argument("--no-iommu", dest="iommu", action="store_false", help="leave the IOMMU out")
parser.add_argument("--no-acs", dest="acs", action="store_false", help="root ports join their card's IOMMU group")
parser.add_argument("--timeout", type=int, default=300, help="seconds")
parser.add_argument("command")
options = vars(parser.parse_args())
try:
    done = vmlab.run(**options) if not vmlab.missing() else sys.exit(vmlab.missing())
except vmlab.LabError as error:
    sys.exit(str(error))
print(done.stdout, end="")
print(done.stderr, end="", file=sys.stderr)
sys.exit(done.returncode)
