"""An Ansible module that forms a cluster, and changes its nodes. It runs on one host."""

from __future__ import annotations

import json
from typing import Any

from ..module_utils.kvd_host import ConnectError, Host, check_result, run_module
from ..module_utils.kvd_inventory import SERVER, Node, RoleError
from ..module_utils.kvd_state import wait_for_health

DOCUMENTATION = """
module: kvd_cluster
short_description: Form a cluster, or change its nodes
description: It is internal to the role C(kvd).
author: The kvd contributors
options:
  inventory: {description: The role's variables as JSON., type: str, required: true}
  operation:
    description: C(form) creates the cluster, or lets rebuilt hosts rejoin it.
    choices: [form, add_replicas, add_shard, remove_nodes]
    required: true
  nodes: {description: The hosts to add or remove., type: list, elements: str, default: []}
"""

EXAMPLES = """
- name: Form a cluster, or change its nodes
  kvd_cluster: {inventory: "{{ kvd_inventory_json }}", operation: form}
"""


def query_nodes(host: Host) -> dict[str, list[str]]:
    """Returns the lines of CLUSTER NODES of each host that replies."""
    topologies = {}
    for node in host.inventory.nodes:
        try:
            text = host.query(SERVER, "CLUSTER", "NODES", node_name=node.name)
        except ConnectError:
            continue
        topologies[node.name] = text.splitlines()
    return topologies


def change_cluster(host: Host, subcommand: str, *arguments: object) -> None:
    host.is_changed = True
    host.run_tool(subcommand, *arguments, "--wait", host.inventory.wait_seconds)


def query_status(host: Host) -> Any:
    result = host.try_run_tool("status", "--json")
    status = json.loads(result.stdout or "{}")
    if "shards" not in status:
        check_result(result)
    return status


def list_status_nodes(status: Any) -> list[Any]:
    return [node for shard in status["shards"] for node in shard["nodes"]]


def replace_node(host: Host, node: Node, old_id: str) -> None:
    """A rebuilt host has a new id. It takes the place of its old one."""
    change_cluster(host, "add-node", node.get_endpoint(SERVER), "--replica-of", old_id)
    change_cluster(host, "remove-node", old_id)


def form_cluster(host: Host, topologies: dict[str, list[str]]) -> None:
    inventory = host.inventory
    status = query_status(host) if host.seed_endpoints else None
    # An interrupted `create` leaves slots without an owner, and is repeated.
    if status is None or status["unassigned_slots"]:
        if len(topologies) < len(inventory.nodes):
            host.module.warn("The cluster is created once every node is up.")
            return
        endpoints = inventory.list_endpoints(SERVER)
        host.seed_endpoints = endpoints
        change_cluster(
            host, "create", *endpoints, "--replicas", inventory.cluster_replicas
        )
        return
    for name, lines in topologies.items():
        node = inventory.find_node(name)
        own_id = next(line.split()[0] for line in lines if "myself" in line)
        ids = [
            entry["id"]
            for entry in list_status_nodes(status)
            if entry["address"] == node.get_endpoint(SERVER)
        ]
        if not ids:
            host.module.warn(
                f"{name} is not in the cluster. Run add-node.yml or add-shard.yml."
            )
        for old_id in set(ids) - {own_id}:
            replace_node(host, node, old_id)


def run_operation(host: Host) -> dict[str, Any]:
    if host.is_check_mode:
        return {}
    inventory, operation = host.inventory, host.params["operation"]
    names = host.params["nodes"]
    endpoints = [inventory.find_node(name).get_endpoint(SERVER) for name in names]
    topologies = query_nodes(host)
    host.seed_endpoints = [
        inventory.find_node(name).get_endpoint(SERVER)
        for name, lines in topologies.items()
        if len(lines) > 1 and name not in names
    ]
    if operation == "form":
        form_cluster(host, topologies)
        return {}
    if not host.seed_endpoints:
        raise RoleError("No other node of the cluster replies. Run site.yml first.")
    known_endpoints = {n["address"] for n in list_status_nodes(query_status(host))}
    if operation == "remove_nodes":
        if known_endpoints & set(endpoints):
            change_cluster(host, "remove-node", *known_endpoints & set(endpoints))
        return {}
    # These commands skip what an earlier run has done.
    change_cluster(
        host, "add-node", *endpoints, *["--new-shard"] * (operation == "add_shard")
    )
    host.is_changed = not known_endpoints >= set(endpoints)
    wait_for_health(host)
    if operation == "add_shard":
        output = host.run_tool("rebalance", "--json", "--wait", inventory.wait_seconds)
        host.is_changed |= json.loads(output)["slot_count"] > 0
    return {}


def main() -> None:
    operations = ["form", "add_replicas", "add_shard", "remove_nodes"]
    run_module(
        run_operation,
        operation={"choices": operations, "required": True},
        nodes={"type": "list", "elements": "str", "default": []},
    )


if __name__ == "__main__":
    main()
