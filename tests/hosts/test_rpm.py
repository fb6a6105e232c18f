"""The RPM, installed with Debian's rpm. Its dependencies are not resolved, because Debian has no RPM database."""

import shlex
import subprocess
from pathlib import Path

import lab


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def test_rpm_has_the_files_of_the_deb_and_installs(tmp_path: Path) -> None:
    build_script = lab.PROJECT_ROOT / "packaging/build-rpm"
    fast_compression = ["--define", "_binary_payload w1.zstdio"]
    lab.run_shell(
        f"CARGO_TARGET_DIR={tmp_path} {build_script} --binaries {lab.BINARY_DIRECTORY} {shlex.join(fast_compression)}"
    )
    (package,) = tmp_path.glob("rpm/kvd-*.rpm")

    def list_names(paths: list[str]) -> set[str]:
        return {Path(path).name for path in paths}

    deb_rows = run("dpkg-deb", "--contents", lab.build_package("1.0")).splitlines()
    deb_paths = [row.split()[-1] for row in deb_rows if row.startswith("-")]
    rpm_paths = run("rpm", "--query", "--list", "--package", package).split()
    assert list_names(deb_paths) - list_names(rpm_paths) == {"copyright"}

    root = tmp_path / "root"
    output = run(
        *("unshare", "--mount", "bash", "-euc"),
        f"""
        cd {tmp_path}; mkdir upper work root
        mount -t overlay overlay -o lowerdir=$KVD_HOST_ROOT,upperdir=upper,workdir=work root
        mount -t proc proc root/proc
        rpm --root {root} --install --nodeps {package}
        chroot root stat --format '%U %a' /etc/kvd/kvd.conf /var/lib/kvd /usr/lib/systemd/system/kvd.service
        chroot root runuser -u kvd -- kvd --check-config /etc/kvd/kvd.conf
        chroot root runuser -u kvd -- kvsentinel --check-config /etc/kvd/sentinel.conf
        echo 'maxmemory 1gb' >>root/etc/kvd/kvd.conf
        touch root/var/lib/kvd/dump.rdb
        rpm --root {root} --upgrade --replacepkgs --nodeps {package}
        tail -n 1 root/etc/kvd/kvd.conf
        rpm --root {root} --erase kvd
        test ! -e root/usr/bin/kvd
        ls root/var/lib/kvd
        """,
    )
    assert output.splitlines() == [
        *("kvd 640", "kvd 750", "root 644"),
        *["the configuration is valid"] * 2,
        *("maxmemory 1gb", "dump.rdb"),
    ]
