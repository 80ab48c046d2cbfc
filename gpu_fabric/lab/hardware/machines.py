"""The PCI layouts that the lab simulates.

Addresses, IDs and classes follow public `lspci` listings of real machines. Where a listing gives no IOMMU groups or
NUMA nodes, they are made up, and so are the root ports above the GPUs.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

__all__ = ["MACHINES", "Device", "Machine"]


@dataclass(frozen=True)
class Device:
    address: str
    id: str
    class_code: str
    group: int
    numa: int = -1
    boot_display: bool = False
    vpd: str | None = None
    physfn: str | None = None  # set on an SR-IOV virtual function
    bridge: str | None = None  # the one directly above it


@dataclass(frozen=True)
class Machine:
    name: str
    devices: tuple[Device, ...]
    cpu: str = "intel"  # or "amd", "grace"
    model: str = "NVIDIA GPU"

    def bridge_of(self, address: str) -> str | None:
        return next(device.bridge for device in self.devices if device.address == address)

    @property
    def gpus(self) -> tuple[Device, ...]:
        return tuple(d for d in self.devices if d.id[:4] == "10de" and d.class_code[:2] == "03" and not d.physfn)

    @property
    def nvswitches(self) -> tuple[Device, ...]:
        """Those on the PCI bus, and the ConnectX-7 functions that manage those which are not."""
        bridges = {d.address[:-2] for d in self.devices if "SW_MNG" in (d.vpd or "")}  # some mark only two of four
        return tuple(d for d in self.devices if d.class_code == "068000" or (d.vpd and d.address[:-2] in bridges))


def _row(buses: str, id_: str, class_code: str, groups: Iterable[int], *, two_sockets: bool = False) -> list[Device]:
    pairs = list(zip(buses.split(), groups, strict=True))
    return [
        Device(f"0000:{bus}:00.0", id_, class_code, group, numa=2 * index // len(pairs) if two_sockets else 0)
        for index, (bus, group) in enumerate(pairs)
    ]


def _gpus(buses: str, id_: str, groups: Iterable[int] = range(20, 28)) -> list[Device]:
    return _row(buses, id_, "030200", groups, two_sockets=True)


def _turing(bus: str, group: int) -> list[Device]:
    functions = (("1e04", "030000"), ("10f7", "040300"), ("1ad6", "0c0330"), ("1ad7", "0c8000"))
    return [Device(f"0000:{bus}:00.{n}", f"10de:{id_}", code, group, 0) for n, (id_, code) in enumerate(functions)]


_HOST_BRIDGE = Device("0000:00:00.0", "8086:09a2", "060000", 0, 0)
_BMC = Device("0000:04:00.0", "1a03:2000", "030000", 4, 0, boot_display=True)
_HGX_BUSES = "1b 43 52 61 9d c3 d1 df"


def _server(name: str, model: str, *devices: Device) -> Machine:
    """A machine with a root port above each IOMMU group that has a GPU."""
    ports: dict[int, Device] = {}
    for gpu in Machine(name, devices).gpus:
        slot = len(ports) + 1
        ports.setdefault(gpu.group, Device(f"0000:00:{slot:02x}.0", "8086:352a", "060400", 150 + slot, gpu.numa))
    by_slot = {device.address[:-1]: ports[device.group].address for device in devices if device.group in ports}
    below = (replace(device, bridge=by_slot.get(device.address[:-1])) for device in devices)
    return Machine(name, (_HOST_BRIDGE, *ports.values(), _BMC, *below), model=model)


_ALL = (
    _server(
        "hgx-a100",
        "NVIDIA A100-SXM4-80GB",
        *_gpus("10 16 49 4d 8a 8f c6 ca", "10de:20b2"),
        *_row("54 55 56 57 58 59", "10de:1af1", "068000", range(10, 16)),
    ),
    _server(
        "hgx-h100",
        "NVIDIA H100 80GB HBM3",
        *_gpus(_HGX_BUSES, "10de:2330"),
        *_row("07 08 09 0a", "10de:22a3", "068000", range(10, 14)),
    ),
    _server(
        "hgx-h100-shared-groups",
        "NVIDIA H100 80GB HBM3",
        *_gpus("11 12 41 44 86 87 bb be", "10de:2330", (29, 29, 17, 18, 58, 58, 49, 50)),
        *_row("05 06 07 08", "10de:22a3", "068000", range(86, 90)),
        Device("10000:00:05.0", "8086:352c", "060400", 45),
        Device("10000:00:07.0", "8086:352d", "060400", 45),
    ),
    _server(
        "hgx-h200",
        "NVIDIA H200",
        *_gpus("18 2a 3a 5d 9a ab ba db", "10de:2335", (59, 50, 41, 15, 107, 98, 89, 79)),
        *_row("05 06 07 08", "10de:22a3", "068000", [114] * 4),
    ),
    _server(
        "hgx-b200",
        "NVIDIA B200",
        *_gpus(_HGX_BUSES, "10de:2901"),
        *(Device(f"0000:05:00.{n}", "15b3:1021", "020700", 10 + n, 0, vpd="CX7 SMDL=SW_MNG") for n in range(4)),
        *(
            replace(adapter, vpd="ConnectX-7 adapter")
            for adapter in _row("18 40 4f 5e 9a c0 ce dc", "15b3:1021", "020700", range(30, 38), two_sockets=True)
        ),
    ),
    Machine(
        "gh200",
        (
            Device("0009:00:00.0", "10de:22b1", "060400", 18, 0),
            Device("0009:01:00.0", "10de:2342", "030200", 19, 0, bridge="0009:00:00.0"),
        ),
        cpu="grace",
        model="NVIDIA GH200 480GB",
    ),
    _server("pcie-l40s", "NVIDIA L40S", *_gpus("17 3d 97 bd", "10de:26b9", range(20, 24))),
    _server("workstation", "NVIDIA GeForce RTX 2080 Ti", *_turing("3d", 48), *_turing("3f", 49)),
    Machine(
        "desktop",
        (
            Device("0000:02:00.0", "1022:43d5", "0c0330", 15),
            Device("0000:02:00.1", "1022:43c8", "010601", 15),
            Device("0000:02:00.2", "1022:43c6", "060400", 15),
            *(Device(f"0000:03:0{slot}.0", "1022:43c7", "060400", 15) for slot in (0, 1, 4)),
            Device("0000:05:00.0", "10ec:8125", "020000", 15),
            Device("0000:06:00.0", "10de:1288", "030000", 15),
            Device("0000:06:00.1", "10de:0e0f", "040300", 15),
            *(replace(device, numa=-1, boot_display=device.address[-1] == "0") for device in _turing("07", 16)),
        ),
        cpu="amd",
        model="NVIDIA GeForce",
    ),
    _server(
        "sriov",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        *_row("42 82", "10de:2bb5", "030200", (200, 210), two_sockets=True),
        *(Device(f"0000:42:00.{n}", "10de:2bb5", "030200", 200 + n, 0, physfn="0000:42:00.0") for n in (2, 3)),
    ),
)

MACHINES: Mapping[str, Machine] = {machine.name: machine for machine in _ALL}
