"""The state of a host's daemons and of their group."""

from __future__ import annotations

import json
import re
import time
from pathlib import Path
from typing import Any

from .kvd_directives import get_last_arguments, parse_directives
from .kvd_host import EXIT_NO_MASTER, ConnectError, Host, read_text_or_empty
from .kvd_inventory import SENTINEL, SERVER, RoleError
from .kvd_render import render_first_role


def get_restart_marker_path(host: Host, program: str) -> Path:
    """The file has the invocation ID of a process that runs with an outdated config."""
    return host.inventory.config_directory / f".{program}-needs-restart"


def has_outdated_files(properties: dict[str, str], *other_paths: Path) -> bool:
    """Whether a running unit started before its unit files or `other_paths` changed.

    Unlike a handler, this also detects a change made by an interrupted run.
    """
    start_time = int(properties["ExecMainStartTimestampMonotonic"]) / 1e6
    start_time += time.time() - time.monotonic()
    unit_paths = [
        properties["FragmentPath"],
        *properties.get("DropInPaths", "").split(),
    ]
    paths = [*map(Path, unit_paths), *other_paths]
    return any(path.stat().st_ctime > start_time for path in paths if path.exists())


def is_stale(host: Host, program: str) -> bool:
    """Whether a running daemon needs a restart."""
    inventory = host.inventory
    properties = host.show_unit(inventory.add_instance(program))
    if properties["ActiveState"] != "active":
        return False
    modules = inventory.modules if program == SERVER else []
    marker = read_text_or_empty(get_restart_marker_path(host, program))
    return marker == properties["InvocationID"] or has_outdated_files(
        properties, Path("/usr/bin", program), *map(inventory.get_module_path, modules)
    )


def is_in_group(host: Host, program: str) -> bool:
    directory = host.inventory.get_state_directory(program)
    if program == SENTINEL:
        return any(directory.glob("*.state"))
    if host.inventory.cluster:
        nodes = read_text_or_empty(directory / "nodes.conf")
        return len(re.findall(r"^[0-9a-f]{40} ", nodes, re.MULTILINE)) > 1
    path = directory / "dump.group"
    if not path.exists():
        return False
    try:
        configuration = json.loads(read_text_or_empty(path))["state"]["record"]
        return bool(configuration and configuration["voters"])
    except (ValueError, KeyError, TypeError) as error:
        raise RoleError(
            f"{path} is corrupt or has an unknown format: {error!r}"
        ) from error


def has_data_files(directory: Path) -> bool:
    return any((directory / name).exists() for name in ["dump.rdb", "appendonlydir"])


def inspect_daemon(host: Host, program: str) -> dict[str, Any]:
    is_running = host.is_running(program)
    daemon = {
        "is_running": is_running,
        "is_configured": host.inventory.get_config_path(program, "-secrets").exists(),
        "is_in_group": is_in_group(host, program),
        "connection_error": "",
    }
    info = {}
    try:
        info = host.query_info(program) if is_running else {}
    except ConnectError as error:
        daemon["connection_error"] = str(error)
    if program == SENTINEL:
        return daemon
    if info.get("loading") == "0":
        has_data = any(re.fullmatch(r"db\d+", name) for name in info)
    else:
        has_data = has_data_files(host.inventory.get_state_directory(SERVER))
    return daemon | {
        "is_master": info.get("role") == "master",
        # A replica's data is a copy of its master's.
        "has_local_data": has_data and info.get("master_link_status") != "up",
    }


def find_master(host: Host) -> list[str]:
    """Returns the address and port that the sentinels report, once any failover has ended."""
    results = []

    def query_master() -> bool:
        results.append(host.try_run_tool("master", "--json"))
        return results[-1].returncode != EXIT_NO_MASTER

    host.poll_until(query_master)
    if results[-1].returncode != 0:
        raise RoleError(
            f"No sentinel reports a master ({(results[-1].stdout + results[-1].stderr).strip()}), so this host"
            " stays stopped. A new group is bootstrapped only if every server's host can be reached and none"
            " is in a group."
        )
    master = json.loads(results[-1].stdout)
    return [master["host"], str(master["port"])]


def read_first_role(host: Host) -> list[str]:
    text = read_text_or_empty(host.inventory.config_directory / "first-role.conf")
    return get_last_arguments(parse_directives(text), "replicaof")


def write_first_role(host: Host, master: list[str]) -> bool:
    path = host.inventory.config_directory / "first-role.conf"
    text = render_first_role(master)
    return host.write_file(path, text, 0o640, host.inventory.system_user)


def end_bootstrap(host: Host) -> None:
    """Prevents the initial master from restarting as an empty master if it loses its data directory."""
    inventory = host.inventory
    if inventory.cluster or read_first_role(host) or not is_in_group(host, SERVER):
        return
    other_nodes = (node for node in inventory.nodes if node is not inventory.node)
    server = next(node for node in other_nodes if node.is_server)
    write_first_role(host, [server.address, str(server.port)])


def wait_for_sync(host: Host) -> None:
    """The sentinels may not have discovered a new server yet, so the group's health does not imply this."""
    inventory = host.inventory

    def is_in_sync() -> bool:
        info = host.query_info(SERVER, "replication")
        is_protected = info.get("protection") == "protected" or inventory.cluster
        return is_protected and info.get("master_link_status") != "down"

    if inventory.node.is_server:
        host.wait_until("this server to be in sync with a protected group", is_in_sync)


def list_drift_flags(host: Host) -> list[str]:
    """While hosts change one at a time, their settings differ."""
    return [] if host.is_first_release else ["--ignore-drift"]


def wait_for_health(host: Host, requires_protection: bool = True) -> None:
    flags = ["--protected"] * (requires_protection and not host.inventory.cluster)
    timeout = host.inventory.wait_seconds
    host.run_tool("status", *flags, *list_drift_flags(host), "--wait", timeout)
