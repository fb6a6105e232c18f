"""An Ansible module that reports on a host's daemons, and changes nothing."""

from __future__ import annotations

import errno
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..module_utils.kvd_directives import get_last_arguments
from ..module_utils.kvd_host import Host, read_text_or_empty, run_module
from ..module_utils.kvd_inventory import SENTINEL, SERVER, RoleError
from ..module_utils.kvd_overrides import get_overrides_path
from ..module_utils.kvd_state import (
    has_data_files,
    inspect_daemon,
    is_in_group,
)
from ..module_utils.kvd_validation import find_errors

DOCUMENTATION = """
module: kvd_inspect
short_description: Validate the variables, and report on a host's daemons
description: It is internal to the role C(kvd).
author: The kvd contributors
options:
  inventory: {description: The role's variables as JSON., type: str, required: true}
  mode:
    description:
      - C(validate) checks the variables against the host, and C(migrate) also lets Redis have the ports.
      - C(state) only reports, and C(credentials) returns the secrets that a new host needs.
    choices: [validate, migrate, state, credentials]
    default: state
"""

EXAMPLES = """
- name: Validate the variables, and report on a host's daemons
  kvd_inspect: {inventory: "{{ kvd_inventory_json }}", mode: validate}
"""

PACKAGE_PATH = Path("/var/cache/kvd.deb")


def is_port_in_use(address: str, port: int) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        socket.create_server((address, port), family=family).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def find_server_conflicts(host: Host, server: dict[str, Any]) -> Iterator[str]:
    inventory, config = host.inventory, host.read_config(SERVER)
    directory = inventory.get_state_directory(SERVER)
    old_directory = Path(*get_last_arguments(config, "dir"))
    if old_directory != directory and (
        server["is_running"] or has_data_files(old_directory)
    ):
        yield (
            f"kvd_data_directory is {directory}, but the data is in {old_directory}. Stop"
            f" {inventory.add_instance(SERVER)} on this host, move the files, and run the playbook again."
        )
    if (("cluster-enabled",) in config) != inventory.cluster:
        yield "kvd_cluster cannot be changed. Import the data into a new cluster or group."
    if inventory.node.is_remote and server["is_master"]:
        yield f"{inventory.node.name} is in kvd_remote_hosts, but is the master. Update that variable, or switch over."
    if server["is_master"]:
        paths = {str(inventory.get_module_path(module)) for module in inventory.modules}
        old_paths = {line[0] for line in config.get(("loadmodule",), [])}
        # A module at another path may be a new version.
        has_fewer = (
            len(paths) < len(old_paths) and "loadmodule" not in inventory.settings
        )
        for module in host.query(SERVER, "MODULE", "LIST") if has_fewer else []:
            if module["path"] in old_paths - paths:
                yield (
                    f"A replica without the module {module['name']} cannot take over from this master. Send it"
                    " MODULE UNLOAD, or stop all servers, and run the playbook again."
                )


def find_conflicts(host: Host, state: dict[str, Any]) -> Iterator[str]:
    """Finds the variables that do not fit this host's daemons."""
    inventory, node = host.inventory, host.inventory.node
    for program in node.list_programs():
        daemon, port = state[program], node.get_port(program)
        if daemon["connection_error"]:
            yield (
                "Cannot connect to a running daemon with the configured address, port, password and kvd_tls"
                f" ({daemon['connection_error']}). A restart with these values would disconnect it from its"
                " group. Another group on this host needs its own kvd_instance."
            )
        is_new = not daemon["is_configured"] and not daemon["is_running"]
        may_be_redis = host.params["mode"] == "migrate"
        if is_new and not may_be_redis and is_port_in_use(node.address, port):
            yield f"Another program listens on {node.get_endpoint(program)}. If it is Redis or Valkey, run migrate.yml."
    if node.is_server and state[SERVER]["is_configured"]:
        yield from find_server_conflicts(host, state[SERVER])
    monitor = get_last_arguments(host.read_config(SENTINEL), "sentinel", "monitor")
    if state[SENTINEL]["is_in_group"] and monitor[:1] not in ([], [inventory.group]):
        yield f"kvd_group is {inventory.group}, but this host is in the group {monitor[0]}, which cannot be renamed."


def is_package_installed(host: Host) -> bool:
    if not (host.inventory.package and PACKAGE_PATH.exists()):
        return False
    show = ["--show", "--showformat"]
    copied = host.try_run("dpkg-deb", *show, "installed ${Version}", PACKAGE_PATH)
    installed = host.try_run(
        "dpkg-query", *show, "${db:Status-Status} ${Version}", "kvd"
    )
    return copied.returncode == 0 and copied.stdout == installed.stdout


def read_credentials(host: Host) -> dict[str, Any]:
    return {
        program: {
            "secrets": read_text_or_empty(
                host.inventory.get_config_path(program, "-secrets")
            ),
            "overrides": read_text_or_empty(get_overrides_path(host, program)),
        }
        for program in host.inventory.node.list_programs()
        if is_in_group(host, program)
    }


def inspect_host(host: Host) -> dict[str, Any]:
    mode, node = host.params["mode"], host.inventory.node
    if mode == "credentials":
        return {"credentials": read_credentials(host)}
    errors = [] if mode == "state" else list(find_errors(host.inventory))
    if errors:
        raise RoleError(" ".join(errors))
    state = {program: inspect_daemon(host, program) for program in [SERVER, SENTINEL]}
    errors = [] if mode == "state" else list(find_conflicts(host, state))
    if errors:
        raise RoleError(" ".join(errors))
    is_established = all(
        state[p]["is_configured"] for p in node.list_programs()
    ) and all(state[p]["is_in_group"] for p in node.list_active_programs())
    return state | {
        "name": node.name,
        "endpoint": node.get_endpoint(SERVER),
        "is_established": is_established,
        "is_package_installed": is_package_installed(host),
    }


def main() -> None:
    modes = ["validate", "migrate", "state", "credentials"]
    run_module(inspect_host, mode={"choices": modes, "default": "state"})


if __name__ == "__main__":
    main()
