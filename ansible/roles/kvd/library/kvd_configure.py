"""An Ansible module that configures and starts a host's daemons. It restarts none that is in a group."""

from __future__ import annotations

import json
from typing import Any

from ..module_utils.kvd_backups import install_backup_units
from ..module_utils.kvd_directives import parse_directives
from ..module_utils.kvd_host import Host, run_module
from ..module_utils.kvd_inventory import SENTINEL, SERVER, RoleError
from ..module_utils.kvd_overrides import copy_overrides, report_overrides
from ..module_utils.kvd_provision import (
    ACCEPT,
    RETIRE,
    SWITCH,
    DaemonOrigin,
    build_config,
    install_config,
    install_tools,
    install_unit,
    needs_validation,
    prepare_host,
    read_origin,
    start_unit,
    validate_config,
)
from ..module_utils.kvd_state import (
    end_bootstrap,
    find_master,
    is_in_group,
    is_stale,
    write_first_role,
)

DOCUMENTATION = """
module: kvd_configure
short_description: Configure and start a host's daemons
description: It is internal to the role C(kvd).
author: The kvd contributors
options:
  inventory: {description: The role's variables as JSON., type: str, required: true}
  step:
    description: The step of a change of passwords. Every host must have completed the previous one.
    choices: [accept, switch, retire]
    default: accept
  is_new_group: {description: Whether no server is in a group yet., type: bool, default: false}
  inherited: {description: The credentials of a host that is in the group as JSON., type: str, default: ""}
"""

EXAMPLES = """
- name: Configure and start a host's daemons
  kvd_configure: {inventory: "{{ kvd_inventory_json }}", step: accept}
"""


def find_initial_master(host: Host) -> list[str]:
    inventory = host.inventory
    if host.params["is_new_group"] or host.is_check_mode:
        node = inventory.find_node(inventory.first_master)
        return [node.address, str(node.port)]
    return find_master(host)


def find_origins(host: Host, inherited: dict[str, Any]) -> dict[str, DaemonOrigin]:
    inventory, node = host.inventory, host.inventory.node
    origins, master = {}, None
    for program in node.list_programs():
        origin = origins[program] = read_origin(host, program)
        if is_in_group(host, program) and (program == SERVER or origin.master):
            continue
        if program in inherited and not host.is_running(program):
            origin.credentials = parse_directives(inherited[program]["secrets"])
        if program == SENTINEL and node.is_remote:
            server = next(n for n in inventory.nodes if n.is_remote and n.is_server)
            origin.master = [server.address, str(server.port)]
        elif not inventory.cluster:
            origin.master = master = master or find_initial_master(host)
    return origins


def configure_host(host: Host) -> dict[str, Any]:
    inventory, node, step = host.inventory, host.inventory.node, host.params["step"]
    inherited = json.loads(host.params["inherited"] or "{}")
    prepare_host(host)
    origins = find_origins(host, inherited)
    configs = [build_config(host, p, origin, step) for p, origin in origins.items()]
    for config in configs:
        if needs_validation(host, config):
            validate_config(host, config)

    if node.is_server and origins[SERVER].master:
        master = origins[SERVER].master
        is_first_master = (
            host.params["is_new_group"] and node.name == inventory.first_master
        )
        # It is in no group yet, and the group may not become healthy without it.
        if write_first_role(host, [] if is_first_master else master) and (
            host.is_running(SERVER)
        ):
            host.apply("systemctl", "stop", inventory.add_instance(SERVER))
    elif node.is_server:
        end_bootstrap(host)

    restart_reasons = {}
    for config in configs:
        program = config.program
        install_unit(host, program)
        reasons = install_config(host, config)
        if reasons and step != ACCEPT:
            raise RoleError(f"{program} keeps its old passwords: {'; '.join(reasons)}")
        if program in inherited and not is_in_group(host, program):
            copy_overrides(host, program, inherited[program]["overrides"])
        report_overrides(host, program)
        if program in node.list_active_programs():
            start_unit(host, inventory.add_instance(program))
            if reasons or is_stale(host, program):
                restart_reasons[program] = reasons or ["its files have changed"]
    is_rotating = [
        install_backup_units(host, step),
        install_tools(host, step),
        *(config.is_rotating for config in configs),
    ]
    return {"restart_reasons": restart_reasons, "is_rotating": any(is_rotating)}


def main() -> None:
    run_module(
        configure_host,
        step={"choices": [ACCEPT, SWITCH, RETIRE], "default": ACCEPT},
        is_new_group={"type": "bool", "default": False},
        inherited={"default": "", "no_log": True},
    )


if __name__ == "__main__":
    main()
