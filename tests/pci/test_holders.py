from gpu_fabric.pci import Selection, holders, scan


def test_a_holder_is_found_by_device_number_under_any_name(machine):
    host, binder = machine("gh200")
    host.path("proc/42/fd").mkdir(parents=True)
    host.path("proc/42/fd/7").symlink_to("/dev/zero")
    host.path("proc/42/comm").write_text("qemu\n")
    binder.bind(Selection())
    assert holders(host, scan(host), ["0009:01:00.0"]) == []
    host.path("sys/class/vfio/19").mkdir(parents=True)
    host.path("sys/class/vfio/19/dev").write_text("1:5\n")
    assert list(map(str, holders(host, scan(host), ["0009:01:00.0"]))) == ["qemu (pid 42)"]
