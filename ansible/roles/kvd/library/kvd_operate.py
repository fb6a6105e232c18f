"""An Ansible module for the steps that change which daemons of a running group are up."""

from __future__ import annotations

import json
from typing import Any

from ..module_utils.kvd_backups import install_backup_units
from ..module_utils.kvd_host import Host, check_result, run_module
from ..module_utils.kvd_inventory import SENTINEL, SERVER, Node
from ..module_utils.kvd_provision import ACCEPT, install_tools, stop_unit
from ..module_utils.kvd_state import (
    end_bootstrap,
    is_in_group,
    list_drift_flags,
    wait_for_health,
    wait_for_sync,
)

DOCUMENTATION = """
module: kvd_operate
short_description: Wait for the group, or restart, stop or remove daemons
description: It is internal to the role C(kvd).
author: The kvd contributors
options:
  inventory: {description: The role's variables as JSON., type: str, required: true}
  operation:
    description: What to do. The function of that name describes it.
    choices: [wait_for_health, wait_for_sync, converge, restart, stop, forget, update_tools, deactivate_sentinel]
    required: true
  programs: {description: The daemons to restart., type: list, elements: str, default: []}
  old_node: {description: The host that leaves the group., type: str, default: ""}
"""

EXAMPLES = """
- name: Wait for the group, or restart, stop or remove daemons
  kvd_operate: {inventory: "{{ kvd_inventory_json }}", operation: converge}
"""


def is_outside_cluster(host: Host) -> bool:
    return host.inventory.cluster and not is_in_group(host, SERVER)


def converge(host: Host) -> None:
    """Waits until this host's server is in sync, and the group is healthy."""
    if is_outside_cluster(host):
        return
    wait_for_sync(host)
    wait_for_health(host)
    if host.inventory.node.is_server:
        end_bootstrap(host)


def switch_over(host: Host, *flags: str) -> None:
    shard = [host.inventory.node.get_endpoint(SERVER)] * host.inventory.cluster
    host.run_tool("failover", *shard, *list_drift_flags(host), *flags)


def restart(host: Host) -> None:
    """Restarts `programs`, while the group is healthy and this host is not its master."""
    inventory, programs = host.inventory, host.params["programs"]
    is_master = False
    if not is_outside_cluster(host):
        wait_for_health(host)
    if SERVER in programs:
        info = host.query_info(SERVER, "replication")
        is_master = info["role"] == "master" and info["connected_slaves"] != "0"
    if is_master:
        switch_over(host)
    for program in programs:
        host.apply("systemctl", "restart", inventory.add_instance(program))
    converge(host)
    if is_master and inventory.switch_back:
        switch_over(host, "--to", inventory.node.get_endpoint(SERVER))


def stop(host: Host) -> None:
    """Stops and disables this host's units. A master switches over as it stops."""
    add_instance = host.inventory.add_instance
    for name in ["kvarchive", SERVER, SENTINEL]:
        stop_unit(host, add_instance(name))
    stop_unit(host, add_instance("kvbackup") + ".timer")


def forget_daemon(host: Host, node: Node, program: str) -> None:
    results = []

    def try_forget() -> bool:
        results.append(
            host.try_run_tool("forget", node.get_endpoint(program), "--json")
        )
        host.is_changed |= results[-1].returncode == 0
        # That code means that an earlier run has removed it.
        return results[-1].returncode == 0 or (
            json.loads(results[-1].stdout or "{}").get("code") == "unknown-node"
        )

    if not host.poll_until(try_forget):
        check_result(results[-1])


def forget(host: Host) -> None:
    """Removes `old_node` from the sentinels."""
    node = host.inventory.find_node(host.params["old_node"])
    for program in node.list_programs():
        forget_daemon(host, node, program)


def update_tools(host: Host) -> None:
    """Removes `old_node` from kvgroup and the backup units, and waits until the group is healthy without it."""
    inventory = host.inventory
    inventory.nodes.remove(inventory.find_node(host.params["old_node"]))
    install_tools(host, ACCEPT)
    install_backup_units(host, ACCEPT)
    wait_for_health(host)


def deactivate_sentinel(host: Host) -> None:
    """Takes this host's sentinel out of the group, and leaves it ready for the promotion of its site."""
    inventory = host.inventory
    stop_unit(host, inventory.add_instance(SENTINEL))
    forget_daemon(host, inventory.node, SENTINEL)
    directory = inventory.get_state_directory(SENTINEL)
    patterns = ["-name", "*.state*", "-o", "-name", "*.replicas*"]
    host.apply("find", "-H", directory, "(", *patterns, ")", "-delete")


OPERATIONS = {
    function.__name__: function
    for function in [
        *(converge, restart, stop, forget, update_tools, deactivate_sentinel),
    ]
} | {"wait_for_health": wait_for_health, "wait_for_sync": wait_for_sync}


def run_operation(host: Host) -> dict[str, Any]:
    operation = host.params["operation"]
    if host.is_check_mode:
        host.is_changed = operation in ("restart", "stop", "deactivate_sentinel")
    else:
        OPERATIONS[operation](host)
    return {}


def main() -> None:
    run_module(
        run_operation,
        operation={"choices": list(OPERATIONS), "required": True},
        programs={"type": "list", "elements": "str", "default": []},
        old_node={"default": ""},
    )


if __name__ == "__main__":
    main()
