"""The role's variables for one host, and the names and paths that follow from them."""

from __future__ import annotations

import ipaddress
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SERVER = "kvd"
SENTINEL = "kvsentinel"
BACKUP = "kvbackup"
ARCHIVER = "kvarchive"


class RoleError(Exception):
    """A failure whose message is for the operator, and contains no secret."""


def normalize_address(address: str) -> str:
    """Returns the form in which the daemons report an IP address. Validation rejects any other text."""
    try:
        return str(ipaddress.ip_address(address))
    except ValueError:
        return address


def format_endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


@dataclass
class Node:
    """One host of the inventory. Several can share a machine, with different instances and ports."""

    name: str
    address: str
    port: int
    sentinel_port: int
    instance: str
    data_directory: str
    is_server: bool
    is_sentinel: bool
    is_remote: bool

    def __post_init__(self) -> None:
        self.address = normalize_address(self.address)

    def get_port(self, program: str) -> int:
        return self.port if program == SERVER else self.sentinel_port

    def get_endpoint(self, program: str) -> str:
        return format_endpoint(self.address, self.get_port(program))

    def list_programs(self) -> list[str]:
        return [SERVER] * self.is_server + [SENTINEL] * self.is_sentinel

    def list_active_programs(self) -> list[str]:
        """The sentinels of a remote site stay stopped until that site is promoted."""
        return [SERVER] * self.is_server + [SENTINEL] * (
            self.is_sentinel and not self.is_remote
        )


@dataclass
class Inventory:
    """Each field is the variable of that name with the prefix `kvd_`. vars/main.yml builds it."""

    node: Node
    nodes: list[Node]
    group: str
    cluster: bool
    cluster_replicas: int
    first_master: str
    quorum: int
    package: str
    binaries: str
    modules: list[dict[str, str]]
    password: str
    other_passwords: list[str]
    user_passwords: dict[str, Any]
    app_rules: str
    users: dict[str, Any]
    sentinel_users: dict[str, Any]
    tls: bool
    tls_ca: str
    tls_certificate: str
    tls_key: str
    settings: dict[str, Any]
    sentinel_settings: dict[str, Any]
    group_settings: dict[str, Any]
    backup_repository: str
    backup_hosts: list[str]
    backup_schedule: str
    backup_keep: int
    backup_keep_for: str
    backup_archive: bool
    backup_instance_credentials: bool
    backup_environment: dict[str, Any]
    wait_seconds: int
    switch_back: bool

    @classmethod
    def from_json(cls, text: str) -> Inventory:
        fields = json.loads(text)
        fields["nodes"] = [Node(**node) for node in fields["nodes"]]
        fields["other_passwords"] = [str(text) for text in fields["other_passwords"]]
        # A host that runs neither daemon gets only the tools.
        tool_node = Node(fields["node"], "127.0.0.1", 0, 0, "", "", False, False, False)
        own_nodes = (node for node in fields["nodes"] if node.name == fields["node"])
        return cls(**fields | {"node": next(own_nodes, tool_node)})

    def add_instance(self, name: str) -> str:
        """Returns this instance's name for a unit, a system user, a directory or a script."""
        return f"{name}-{self.node.instance}" if self.node.instance else name

    def list_endpoints(self, program: str, is_remote: bool = False) -> list[str]:
        return [
            node.get_endpoint(program)
            for node in self.nodes
            if program in node.list_programs() and node.is_remote == is_remote
        ]

    def find_node(self, name: str) -> Node:
        for node in self.nodes:
            if node.name == name:
                return node
        raise RoleError(f"{name} is not a host of the group {self.group}.")

    @property
    def admin_passwords(self) -> list[str]:
        return [self.password, *self.other_passwords]

    @property
    def system_user(self) -> str:
        return self.add_instance("kvd")

    @property
    def runs_backups(self) -> bool:
        return bool(self.backup_repository) and self.node.name in self.backup_hosts

    @property
    def config_directory(self) -> Path:
        return Path("/etc", self.add_instance("kvd"))

    def get_config_path(self, program: str, suffix: str = "") -> Path:
        basename = "kvd" if program == SERVER else "sentinel"
        return self.config_directory / f"{basename}{suffix}.conf"

    def get_state_directory(self, program: str) -> Path:
        if program == SERVER and self.node.data_directory:
            return Path(self.node.data_directory)
        return Path("/var/lib", self.add_instance(program))

    def get_module_path(self, module: dict[str, str]) -> Path:
        if "path" in module:
            return Path(module["path"])
        return Path(
            "/usr/local/lib", self.add_instance("kvd"), Path(module["src"]).name
        )

    def list_tls_flags(self, directory: object = None) -> list[str]:
        directory = directory or self.config_directory
        pem_path = f"{directory}/node.pem"
        flags = ["--cacert", f"{directory}/ca.crt", "--cert", pem_path]
        return ["--tls", *flags, "--key", pem_path] if self.tls else []
