"""Hosts in containers, and Ansible run against them. `run` has put this process in a private network namespace."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

TEST_DIRECTORY = Path(__file__).parent
PROJECT_ROOT = TEST_DIRECTORY.parent.parent
WORK_DIRECTORY = Path(os.environ["KVD_LAB"])
ANSIBLE_DIRECTORY = PROJECT_ROOT / "ansible"
BINARY_DIRECTORY = Path(os.environ["KVD_BINARIES"])
# A package that exists in this directory is not built again.
PACKAGE_DIRECTORY = Path(os.environ.get("KVD_PACKAGE_CACHE", WORK_DIRECTORY))
TIMEOUT_SECONDS = 120
SSH_OPTIONS = [
    *(
        "-F",
        "none",
        "-i",
        f"{WORK_DIRECTORY}/key",
        "-o",
        f"UserKnownHostsFile={WORK_DIRECTORY}/known_hosts",
    ),
    *("-o", "BatchMode=yes", "-o", "ServerAliveInterval=5"),
]


def run_shell(script: str, directory: Path = WORK_DIRECTORY) -> None:
    subprocess.run(["bash", "-euc", script], cwd=directory, check=True)


def wait_until(description: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.2)


def prepare_environment() -> None:
    """Creates the network, and the overlay layer that turns a plain Debian root into a test host."""
    run_shell("""
        ip link set lo up
        ip link add br0 up type bridge
        ip addr add 10.77.0.1/24 dev br0
        ip addr add fd77::1/64 dev br0 nodad
        ssh-keygen -q -t ed25519 -N '' -f key
        echo "10.77.0.* $(cut -d' ' -f1,2 "$KVD_HOST_ROOT/etc/ssh/ssh_host_ed25519_key.pub")" >known_hosts
        mkdir -p layer/etc/{systemd/system,sudoers.d,sysusers.d,ssh/sshd_config.d,tmpfiles.d}
        cd layer/etc
        touch machine-id resolv.conf hostname
        echo '127.0.0.1 localhost h1 h2 h3 h4 h5 h6' >hosts
        cp "$KVD_HOST_ROOT"/etc/{passwd,group,shadow} .
        echo 'deploy:x:1000:100::/home/deploy:/bin/bash' >>passwd
        echo 'deploy:*:20000::::::' >>shadow
        install -d -o 1000 ../home/deploy
        install -Dm644 ../../key.pub ../home/deploy/.ssh/authorized_keys
        echo 'deploy ALL=(ALL) NOPASSWD:ALL' >sudoers.d/deploy
        for unit in {apt-daily,apt-daily-upgrade,fstrim,e2scrub_all}.timer {e2scrub_reap,console-getty}.service; do
            ln -s /dev/null systemd/system/$unit
        done
    """)


class Host:
    def __init__(self, number: int) -> None:
        self.name = f"h{number}"
        self.address = f"10.77.0.1{number}"
        self.ipv6_address = f"fd77::1{number}"
        self.process: subprocess.Popen[bytes] | None = None
        run_shell(f"""
            ip netns add {self.name}
            ip link add {self.name} master br0 type veth peer name eth0 netns {self.name}
            ip -n {self.name} addr add {self.address}/24 dev eth0
            ip -n {self.name} addr add {self.ipv6_address}/64 dev eth0 nodad
            ip -n {self.name} link set eth0 up
            ip -n {self.name} link set lo up
        """)

    def set_link_state(self, is_up: bool) -> None:
        run_shell(f"ip link set {self.name} {'up' if is_up else 'down'}")

    def power_on(self) -> None:
        self.set_link_state(True)
        self.process = subprocess.Popen(
            [TEST_DIRECTORY / "boot", self.name, WORK_DIRECTORY / self.name],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.wait_for_boot()

    def wait_for_boot(self) -> None:
        command = "systemctl is-system-running --wait"
        wait_until(self.name, lambda: self.try_run(command).stdout == "running\n")

    def power_off(self) -> None:
        """Takes the link down first, so that peers see timeouts instead of closed connections."""
        if self.process is None:
            return
        self.set_link_state(False)
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process = None
        pids_command = ["ip", "netns", "pids", self.name]
        wait_until(
            "the host's processes to exit",
            lambda: not subprocess.check_output(pids_command),
        )
        for control_socket in WORK_DIRECTORY.glob(f"ssh-{self.address}"):
            control_socket.unlink()

    def erase(self) -> None:
        self.power_off()
        if (WORK_DIRECTORY / self.name).exists():
            shutil.rmtree(WORK_DIRECTORY / self.name)

    def reboot(self) -> None:
        boot_id_command = "cat /proc/sys/kernel/random/boot_id"
        old_boot_id = self.run(boot_id_command)
        self.try_run("systemctl reboot")
        wait_until(
            "a new boot",
            lambda: self.try_run(boot_id_command).stdout not in ("", old_boot_id),
        )
        self.wait_for_boot()

    def try_run(self, script: str) -> subprocess.CompletedProcess[str]:
        ssh = ["ssh", *SSH_OPTIONS, "-o", "ConnectTimeout=20", f"deploy@{self.address}"]
        return subprocess.run(
            [*ssh, "sudo bash -e"],
            input=script,
            capture_output=True,
            text=True,
            check=False,
        )

    def run(self, script: str) -> str:
        result = self.try_run(script)
        assert result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}"
        return result.stdout


def build_package(version: str, binaries: Path = BINARY_DIRECTORY) -> Path:
    path = PACKAGE_DIRECTORY / f"kvd_{version}.deb"
    if not path.exists():
        options = f"--fast --offline --deb-version {version} --output {path}"
        run_shell(
            f"packaging/build-deb --binaries '{binaries}' {options}",
            PROJECT_ROOT,
        )
    return path


@dataclass
class PlaybookResult:
    exit_code: int
    output: str

    @property
    def changed_counts(self) -> dict[str, int]:
        rows = re.findall(
            r"^(h\d\S*) +: ok=\d+ +changed=(\d+)", self.output, re.MULTILINE
        )
        return {host: int(count) for host, count in rows}


def run_playbook(
    inventory_hosts: dict[str, dict[str, object]],
    variables: dict[str, object],
    directory: Path,
    playbook: str | Path,
    *flags: str,
) -> PlaybookResult:
    """`directory` is the working directory, whose ansible.cfg and roles apply."""
    inventory = WORK_DIRECTORY / "inventory.json"
    inventory.write_text(
        json.dumps({"kvd": {"hosts": inventory_hosts, "vars": variables}})
    )
    multiplexing_options = f"-o ControlMaster=auto -o ControlPersist=30s -o ControlPath={WORK_DIRECTORY}/ssh-%h"
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "ansible",
            "playbook",
            "-i",
            inventory,
            playbook,
            *flags,
        ],
        cwd=directory,
        env=os.environ
        | {
            "ANSIBLE_HOME": f"{WORK_DIRECTORY}/ansible",
            "ANSIBLE_ROLES_PATH": f"{directory}/roles",
            "ANSIBLE_REMOTE_USER": "deploy",
            "ANSIBLE_SSH_ARGS": " ".join([*SSH_OPTIONS, multiplexing_options]),
            "ANSIBLE_TIMEOUT": "60",
            "ANSIBLE_PYTHON_INTERPRETER": "/usr/bin/python3",
            "PYTHONWARNINGS": "ignore",
            "LC_ALL": "C.UTF-8",
        },
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print(f"$ ansible-playbook {playbook} {' '.join(flags)}\n{result.stdout}")
    return PlaybookResult(result.returncode, result.stdout)
