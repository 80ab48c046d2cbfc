from gpu_fabric.lab import programs


def executable(path):
    path.parent.mkdir()
    path.touch(mode=0o755)
    return path


def link(path, target):
    path.parent.mkdir()
    path.symlink_to(target)
    return path


def test_a_shim_keeps_its_name(tmp_path, monkeypatch):
    shim = link(tmp_path / "shims/pulumi", executable(tmp_path / "tools/mise"))
    for found in (shim, link(tmp_path / "lab/pulumi", shim)):
        monkeypatch.setenv("PATH", str(found.parent))
        assert programs.program("pulumi") == shim


def test_a_plain_link_leads_to_the_folder_with_the_language_hosts(tmp_path, monkeypatch):
    real = executable(tmp_path / "release/pulumi")
    monkeypatch.setenv("PATH", str(link(tmp_path / "bin/pulumi", "../release/pulumi").parent))
    assert programs.program("pulumi") == real
