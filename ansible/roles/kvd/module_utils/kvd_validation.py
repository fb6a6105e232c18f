"""Checks the variables, without looking at the host."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from .kvd_directives import format_settings, parse_directives
from .kvd_inventory import SENTINEL, SERVER, Inventory
from .kvd_users import APP_USER, INTERNAL_USERS, MONITORING_USER

# Other variables or the group's state determine these settings.
RESERVED_SETTINGS = {
    *("aclfile", "appenddirname", "appendfilename", "dbfilename", "dir"),
    *("failover-group", "lossless-failover", "replicaof", "slaveof"),
    *("masterauth", "masteruser", "primaryauth", "primaryuser", "requirepass", "user"),
    *("auth-pass", "auth-user", "sentinel-pass", "sentinel-user", "monitor"),
    *("port", "tls-port", "cluster-enabled", "cluster-config-file"),
}
# The units hide these directories, or make them read-only.
UNUSABLE_DIRECTORIES = r"/(boot|dev|etc|home|proc|root|run|sys|tmp|usr|var/tmp)(/|$)"


def is_valid_password(password: object) -> bool:
    return (
        isinstance(password, str)
        and len(password) >= 8
        and password.splitlines() == [password]
    )


def is_usable_directory(path: str) -> bool:
    return (
        bool(re.fullmatch(r"(/[\w.@+-]+)+/?", path, re.ASCII))
        and ".." not in PurePosixPath(path).parts
        and not re.match(UNUSABLE_DIRECTORIES, str(PurePosixPath(path)))
    )


def find_layout_errors(inventory: Inventory) -> Iterator[str]:
    server_count = len(inventory.list_endpoints(SERVER))
    sentinel_count = len(inventory.list_endpoints(SENTINEL))
    if inventory.cluster:
        if any(node.is_sentinel or node.is_remote for node in inventory.nodes):
            yield "With kvd_cluster, kvd_sentinels and kvd_remote_hosts must be empty."
        if server_count < 3:
            yield f"To survive a host failure, a cluster needs 3 servers. kvd_servers has {server_count}."
    else:
        if server_count < 2 or sentinel_count < max(3, inventory.quorum + 1):
            yield (
                "To survive a host failure, a group needs 2 servers, 3 sentinels, and more sentinels than"
                f" kvd_quorum. Outside kvd_remote_hosts, kvd_servers has {server_count} and kvd_sentinels has"
                f" {sentinel_count}. kvd_quorum is {inventory.quorum}."
            )
        if not any(
            node.is_server and node.name == inventory.first_master
            for node in inventory.nodes
        ):
            yield f"kvd_first_master is {inventory.first_master}, which is not in kvd_servers."
        if inventory.list_endpoints(SENTINEL, True) and not inventory.list_endpoints(
            SERVER, True
        ):
            yield "kvd_remote_hosts has sentinels, but no server."
    owners: dict[str, str] = {}
    for node in inventory.nodes:
        try:
            ipaddress.ip_address(node.address)
        except ValueError:
            yield f"{node.name} needs an IP address in kvd_address or ansible_host, but has '{node.address}'."
        # Only a cluster's nodes may share a machine, because it places replicas on other machines itself.
        location = node.get_endpoint(SERVER) if inventory.cluster else node.address
        if owners.setdefault(location, node.name) != node.name:
            yield f"{node.name} and {owners[location]} have the same address, {location}."


def find_credential_errors(inventory: Inventory) -> Iterator[str]:
    if not is_valid_password(inventory.password):
        yield "kvd_password must be one line of text, of at least 8 characters."
    builtin_users = [APP_USER, MONITORING_USER, *INTERNAL_USERS]
    for name, value in inventory.user_passwords.items():
        if name not in builtin_users:
            yield f"kvd_user_passwords has {name}, which is not one of {', '.join(builtin_users)}."
        elif value and name in inventory.users:
            yield f"The user {name} is in both kvd_user_passwords and kvd_users."
        elif value and not all(
            map(is_valid_password, value if isinstance(value, list) else [value])
        ):
            yield f"Each password of {name} in kvd_user_passwords must be one line of text, of at least 8 characters."
    for name, rules in [*inventory.users.items(), *inventory.sentinel_users.items()]:
        if name in INTERNAL_USERS:
            yield f"The role manages the user {name}; remove it from kvd_users and kvd_sentinel_users."
        if not isinstance(rules, (str, list)):
            yield f"The rules of the user {name} must be a string or a list."
    if inventory.tls and not all(
        [inventory.tls_ca, inventory.tls_certificate, inventory.tls_key]
    ):
        yield "kvd_tls needs kvd_tls_ca, kvd_tls_certificate and kvd_tls_key."


def find_setting_errors(inventory: Inventory) -> Iterator[str]:
    for settings in [
        inventory.settings,
        inventory.sentinel_settings,
        inventory.group_settings,
    ]:
        for name, value in settings.items():
            lines = format_settings({name: value})
            items = value if isinstance(value, list) else [value]
            if any(re.search(r"[\r\n]", line) for line in lines) or any(
                item is None or isinstance(item, (dict, list)) for item in items
            ):
                yield f"The setting {name} must be one line of text, or a list of such lines."
            for key in parse_directives("\n".join(lines)):
                for reserved_name in RESERVED_SETTINGS & {key[0], key[-1]}:
                    yield f"The role manages {reserved_name}; remove it from the settings variables."
    for index, module in enumerate(inventory.modules):
        if set(module) - {"args"} not in [{"src"}, {"path"}] or "\n" in str(
            module.get("args")
        ):
            yield f"Item {index} of kvd_modules needs either src or path, and may have one line of args."


def find_backup_errors(inventory: Inventory) -> Iterator[str]:
    repository = inventory.backup_repository
    if not (repository.startswith("s3://") or is_usable_directory(repository)):
        yield f"kvd_backup_repository is '{repository}', but must be s3://BUCKET/PREFIX or a directory such as /srv/backups."
    names = {node.name for node in inventory.nodes}
    if not inventory.backup_hosts or not set(inventory.backup_hosts) <= names:
        yield f"kvd_backup_hosts is {inventory.backup_hosts}, but must name hosts of the group."
    if not re.fullmatch(r"(\d+[a-z]+)*", inventory.backup_keep_for):
        yield f"kvd_backup_keep_for is '{inventory.backup_keep_for}', but must be a duration such as 30d."
    for name, value in inventory.backup_environment.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\n" in str(value):
            yield f"{name} in kvd_backup_environment must be a variable's name, with one line of text."


def find_errors(inventory: Inventory) -> Iterator[str]:
    if bool(inventory.package) == bool(inventory.binaries):
        yield "Set exactly one of kvd_package and kvd_binaries."
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", inventory.group):
        yield f"kvd_group is '{inventory.group}', but must start with a letter or digit and contain only letters, digits and _ . -"
    # It becomes part of the name of a system user, which has at most 32 characters.
    if not re.fullmatch(r"[a-z0-9_-]{0,23}", inventory.node.instance):
        yield f"kvd_instance is '{inventory.node.instance}', but must be at most 23 lowercase letters, digits, _ and -."
    if inventory.node.data_directory and not is_usable_directory(
        inventory.node.data_directory
    ):
        yield (
            f"kvd_data_directory is '{inventory.node.data_directory}', but must be an absolute path without spaces,"
            " outside home, temporary and system directories."
        )
    yield from find_layout_errors(inventory)
    yield from find_credential_errors(inventory)
    yield from find_setting_errors(inventory)
    if inventory.backup_repository:
        yield from find_backup_errors(inventory)
