"""The ctypes layer and its child process, against a C library with libnvfm's layouts."""

import shutil
import subprocess
from pathlib import Path

import pytest

from gpu_fabric.fabric import Board, Driver, FabricError, Partition
from gpu_fabric.host import Host
from tests.clock import SkippingClock

pytestmark = pytest.mark.slow

MODULES = {1: "0000:4c:00.0", 2: "0000:19:00.0", 3: "0000:5d:00.0", 4: "0000:3b:00.0"}
ACTIVATE, DEACTIVATE = "fmActivateFabricPartition", "fmDeactivateFabricPartition"
LIST = "fmGetSupportedFabricPartitions"
HANG, CRASH, ACT_THEN = 1000, 1001, 2000


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    built = tmp_path_factory.mktemp("libnvfm") / "libnvfm.so.595.91.07"
    source = Path(__file__).with_name("fake_libnvfm.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", built, source], check=True)
    return built


class Fabric:
    """A plain tree, with no simulation: the real helper process loads the real file."""

    def __init__(self, root, library):
        self.root, self.folder = root, root / "run/nvidia-fabricmanager"
        self.put("proc/sys/kernel/random/boot_id", "boot")
        self.put("run/nvidia-fabricmanager/socket", "")
        self.put("usr/lib64/.keep", "")
        shutil.copy(library, root / "usr/lib64")
        (root / "usr/lib64/libnvfm.so.1").symlink_to(f"/usr/lib64/{library.name}")  # absolute, as on the host
        self.start(7)
        self.board = self.open()

    def open(self, **options):
        host = Host(self.root)
        host.clock = SkippingClock()
        return Board(Driver(host, "/"), lambda: MODULES, **options)

    def put(self, relative, text):
        (self.root / relative).parent.mkdir(parents=True, exist_ok=True)
        (self.root / relative).write_text(text)

    def start(self, pid, *flags, mode=1):
        shutil.rmtree(self.root / f"proc/{pid - 1}", ignore_errors=True)
        self.put(f"proc/{pid}/comm", "nv-fabricmanage\n")
        self.put(f"proc/{pid}/cmdline", "\0".join(["nv-fabricmanager", "-c", "/etc/fm.cfg", *flags]))
        self.put("etc/fm.cfg", f"FABRIC_MODE={mode}\nFM_CMD_UNIX_SOCKET_PATH=/run/nvidia-fabricmanager/socket\n")

    def script(self, function, *codes):
        (self.folder / function).write_text(" ".join(map(str, codes)))

    def active(self):
        return [partition.id for partition in self.board.partitions() if partition.active]


@pytest.fixture
def fabric(tmp_path, library):
    return Fabric(tmp_path, library)


@pytest.mark.parametrize("only_v1", [False, True])
def test_the_table_is_fabric_managers_and_the_addresses_are_the_maps(fabric, only_v1):
    if only_v1:
        fabric.script("only-v1")
    assert fabric.board.partitions() == [
        Partition(0, ("0000:19:00.0", "0000:3b:00.0", "0000:4c:00.0", "0000:5d:00.0"), False, (1, 2, 3, 4)),
        Partition(7, ("0000:4c:00.0",), False, (1,)),
        Partition(40, ("0000:3b:00.0", "0000:4c:00.0"), False, (1, 4)),
        Partition(41, ("0000:19:00.0", "0000:5d:00.0"), False, (2, 3)),
    ]
    assert fabric.board.table()[-1] == Partition(63, (), False, tuple(range(9, 17)))


def test_changes_are_idempotent_and_id_0_is_a_partition(fabric):
    for change, expected in [(fabric.board.activate, [0])] * 2 + [(fabric.board.deactivate, [])] * 2:
        change(0)
        assert fabric.active() == expected


@pytest.mark.parametrize(("already_active", "not_active"), [(7, 4), (17, 18)])
def test_is_active_decides_whatever_the_code(fabric, already_active, not_active):
    fabric.script(ACTIVATE, ACT_THEN + already_active)
    fabric.script(DEACTIVATE, ACT_THEN + not_active)
    fabric.board.activate(40)
    assert fabric.active() == [40]
    fabric.script(ACTIVATE, -already_active)
    with pytest.raises(FabricError) as raised:
        fabric.board.activate(41)
    assert raised.value.code == -already_active
    fabric.board.deactivate(40)
    assert fabric.active() == []


def test_a_fabric_manager_that_is_still_starting_is_tried_again(fabric):
    fabric.script(LIST, -8, -22)
    fabric.script(ACTIVATE, -22, -8)
    fabric.board.activate(41)
    assert fabric.active() == [41]


@pytest.mark.parametrize(
    ("function", "codes", "words", "transient"),
    [
        ("fmConnect", [-9], "cannot be reached", True),
        ("fmConnect", [-6, -6], "VERSION_MISMATCH", False),
        (LIST, [-3], "Check FABRIC_MODE", False),
        (LIST, [-4], "internal one", False),
        (LIST, [-8] * 4, "still starting", True),
        (LIST, [CRASH], "signal 6", True),
        (ACTIVATE, [-1], "BADPARAM", False),
        (ACTIVATE, [-5], "TIMEOUT", True),
        (ACTIVATE, [-10], "NVLINK_ERROR", False),
        (ACTIVATE, [-24], "with -24", False),
    ],
)
def test_errors_are_explained_and_the_next_call_works(fabric, function, codes, words, transient):
    fabric.script(function, *codes)
    with pytest.raises(FabricError, match=words) as raised:
        fabric.board.activate(40)
    assert raised.value.transient == transient
    assert (fabric.active(), fabric.board.activations()) == ([], [])


def test_a_hang_ends_with_the_child(fabric):
    fabric.script("fmConnect", *[HANG] * 2)
    with pytest.raises(FabricError, match="no answer in 1 s"):
        fabric.open(timeout=1).partitions()
    fabric.script("fmConnect")
    assert fabric.active() == []


def test_an_overlap_or_an_unknown_id_is_refused_by_name(fabric):
    fabric.board.activate(40)
    with pytest.raises(FabricError, match="shares a GPU with active partition 40"):
        fabric.board.activate(7)
    with pytest.raises(FabricError, match="It offers: 0, 7, 40, 41, 63"):
        fabric.board.deactivate(1)


def test_virtual_functions_arrive_in_order(fabric):
    fabric.start(8, mode=2)
    fabric.board.activate(40, ["10000:4c:00.4", "0000:3b:1f.7"])
    assert (fabric.folder / "vfs").read_text() == "10000 4c 0 4\n0 3b 1f 7\n"


@pytest.mark.parametrize(("partitions", "told"), [([], "0:"), ([41, 40], "2: 40 41")])
def test_a_restarted_fabric_manager_is_told_the_list_even_if_it_is_empty(fabric, partitions, told):
    for partition in partitions:
        fabric.board.activate(partition)
    fabric.start(8, "--restart")
    fabric.open().partitions()
    assert (fabric.folder / "resumed").read_text() == told


def test_a_broken_library_is_named(fabric):
    (fabric.root / "usr/lib64/libnvfm.so.595.91.07").write_text("not a library")
    with pytest.raises(FabricError, match=r"Cannot use .*libnvfm"):
        fabric.board.partitions()
