"""The files, units, daemons and tools of the host on which a module runs."""

from __future__ import annotations

import grp
import json
import os
import pwd
import re
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule  # type: ignore[import-untyped]

from .kvd_directives import Directives, format_line, parse_directives
from .kvd_inventory import SENTINEL, SERVER, Inventory, RoleError
from .kvd_render import list_seed_endpoints

EXIT_NO_MASTER = 2
EXIT_UNREACHABLE = 3


class ConnectError(RoleError):
    """A daemon is unreachable, or accepts none of the passwords."""


def read_text_or_empty(path: Path) -> str:
    """Follows no link and opens no device, because a daemon may own the directory."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return ""
    with open(descriptor, encoding="utf-8", errors="surrogateescape") as file:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise RoleError(f"{path} is not a regular file.")
        return file.read()


def parse_info(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+):(.*?)\r?$", text, re.MULTILINE))


def get_error(reply: Any) -> str:
    return str(reply.get("error", "")) if isinstance(reply, dict) else ""


class Host:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.params: dict[str, Any] = module.params
        self.is_check_mode: bool = module.check_mode
        self.inventory = Inventory.from_json(module.params["inventory"])
        self.is_changed = False
        self.diffs: list[dict[str, str]] = []
        # The password that each daemon has last accepted.
        self.passwords: dict[str, str] = {}
        self.seed_endpoints = list_seed_endpoints(self.inventory)

    def try_run(
        self,
        *command: object,
        environment: dict[str, str] | None = None,
        **options: Any,
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [str(argument) for argument in command],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **(environment or {})},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
            **{"input": "", "cwd": "/", **options},
        )

    def run(self, *command: object, **options: Any) -> str:
        return check_result(self.try_run(*command, **options))

    def apply(self, *command: object) -> None:
        """Runs a command that changes the host."""
        self.is_changed = True
        if not self.is_check_mode:
            self.run(*command)

    def show_unit(self, unit: str) -> dict[str, str]:
        output = self.run("systemctl", "show", unit)
        return dict(re.findall(r"^(\w+)=(.*)$", output, re.MULTILINE))

    def is_active(self, unit: str) -> bool:
        return self.try_run("systemctl", "is-active", unit).returncode == 0

    def is_running(self, program: str) -> bool:
        return self.is_active(self.inventory.add_instance(program))

    @cached_property
    def is_first_release(self) -> bool:
        """Whether the binaries are 0.1.0, which a rollback installs. It has no history and no backups."""
        return Path("/usr/bin/kvd").exists() and " 0.1." in self.run("kvd", "--version")

    def read_config(self, program: str) -> Directives:
        paths = (self.inventory.get_config_path(program, s) for s in ["", "-secrets"])
        return parse_directives("\n".join(map(read_text_or_empty, paths)))

    def set_attributes(self, path: Path, owner: str, group: str, mode: int) -> None:
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            path = path.resolve()
            status = path.lstat()
        try:
            ids = pwd.getpwnam(owner).pw_uid, grp.getgrnam(group).gr_gid
        except KeyError:
            if self.is_check_mode:
                return
            raise
        if (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) != (*ids, mode):
            self.is_changed = True
            if not self.is_check_mode:
                os.chown(path, *ids)
                path.chmod(mode)

    def create_directory(self, path: Path, owner: str, group: str, mode: int) -> None:
        if not path.exists():
            self.apply("install", "--directory", "--mode", f"{mode:o}", path)
        if path.exists():
            self.set_attributes(path, owner, group, mode)

    def write_file(
        self,
        path: Path,
        text: str,
        mode: int,
        group: str = "root",
        is_secret: bool = False,
    ) -> bool:
        """Replaces a file of root's atomically, or removes it if `text` is empty. Returns whether its text changed."""
        old_text = read_text_or_empty(path)
        if old_text == text:
            if text:
                self.set_attributes(path, "root", group, mode)
            return False
        self.is_changed = True
        header = {"before_header": str(path), "after_header": str(path)}
        if is_secret:
            self.diffs.append({"prepared": f"{path} has changed. It is secret.\n"})
        else:
            self.diffs.append(header | {"before": old_text, "after": text})
        if self.is_check_mode:
            return True
        if not text:
            path.unlink()
            return True
        path.parent.mkdir(mode=0o755, exist_ok=True)
        descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=".kvd.")
        with open(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            os.fchown(descriptor, 0, grp.getgrnam(group).gr_gid)
            os.fchmod(descriptor, mode)
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, path)
        self.module.set_default_selinux_context(str(path), False)
        return True

    def list_candidate_passwords(self) -> list[str]:
        """The password file comes first. It changes last, so every node accepts it during a rotation."""
        passwords = self.inventory.admin_passwords
        path = self.inventory.config_directory / "password"
        stored_password = read_text_or_empty(path).rstrip("\n")
        return sorted(passwords, key=lambda password: password != stored_password)

    def call(
        self, program: str, *commands: Sequence[object], node_name: str = ""
    ) -> list[Any]:
        """Sends `commands` to a daemon of this host or of `node_name`. Returns the replies, including errors."""
        node = self.inventory.find_node(node_name or self.inventory.node.name)
        cli = ["kvd", "cli", "--json", "--timeout", 30, "--user", "default"]
        cli += ["-h", node.address, "-p", node.get_port(program)]
        for password in self.list_candidate_passwords():
            result = self.try_run(
                *cli,
                *self.inventory.list_tls_flags(),
                environment={"KVD_PASSWORD": password},
                input="".join(format_line(*command) + "\n" for command in commands),
            )
            if result.returncode in (0, 1):
                self.passwords[program] = password
                return [json.loads(line) for line in result.stdout.split("\n")[:-1]]
            if "WRONGPASS" not in result.stderr:
                break
        raise ConnectError(f"{program}: {result.stderr.strip()}")

    def query(self, program: str, *command: object, node_name: str = "") -> Any:
        (reply,) = self.call(program, command, node_name=node_name)
        if get_error(reply):
            raise RoleError(f"{program} rejected {command[0]}: {get_error(reply)}")
        return reply

    def query_info(self, program: str, section: str = "default") -> dict[str, str]:
        return parse_info(self.query(program, "INFO", section))

    def try_run_tool(
        self, subcommand: str, *arguments: object
    ) -> subprocess.CompletedProcess[str]:
        """Runs a subcommand of `kvsentinel` or `kvd cluster` for the group."""
        inventory = self.inventory
        environment = {
            "KVD_CLUSTER_NODES": ",".join(self.seed_endpoints),
            "KVSENTINEL_ADDRESSES": ",".join(inventory.list_endpoints(SENTINEL)),
            "KVD_USER": "default",
            "KVSENTINEL_USER": "default",
        }
        command = ["kvd", "cluster", subcommand]
        if not inventory.cluster:
            command = ["kvsentinel", subcommand, inventory.group]
        for password in self.list_candidate_passwords():
            result = self.try_run(
                *command,
                *inventory.list_tls_flags(),
                *arguments,
                environment=environment
                | {
                    "KVD_PASSWORD": self.passwords.get(SERVER, password),
                    # A Redis group's sentinels often have another password than its servers.
                    "KVSENTINEL_PASSWORD": self.passwords.get(SENTINEL, password),
                },
            )
            if result.returncode != EXIT_UNREACHABLE:
                break
        return result

    def run_tool(self, subcommand: str, *arguments: object) -> str:
        return check_result(self.try_run_tool(subcommand, *arguments))

    def poll_until(self, condition: Callable[[], object]) -> bool:
        """Returns whether `condition` held within kvd_wait_seconds."""
        deadline = time.monotonic() + self.inventory.wait_seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.5)
        return True

    def wait_until(self, description: str, condition: Callable[[], object]) -> None:
        if not self.poll_until(condition):
            raise RoleError(
                f"Timed out waiting for {description}. kvd_wait_seconds is {self.inventory.wait_seconds}."
            )


def check_result(result: subprocess.CompletedProcess[str]) -> str:
    if result.returncode != 0:
        command = " ".join(result.args[:3])
        output = f"{result.stdout}{result.stderr}".strip()
        raise RoleError(f"`{command}` exited with {result.returncode}:\n{output}")
    return result.stdout


def run_module(
    function: Callable[[Host], dict[str, Any]], **options: dict[str, Any]
) -> None:
    # As one string, so that Ansible does not mask each of its words in the result.
    inventory_option = {"required": True, "no_log": True}
    module = AnsibleModule(
        {"inventory": inventory_option, **options}, supports_check_mode=True
    )
    os.umask(0o022)
    try:
        host = Host(module)
        result = function(host)
    except (RoleError, OSError) as error:
        module.fail_json(msg=str(error))
    else:
        module.exit_json(changed=host.is_changed, diff=host.diffs, **result)
