"""An Ansible module that replaces the daemons of a running Redis or Valkey group, one at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..module_utils.kvd_directives import (
    Directives,
    get_last_arguments,
    parse_directives,
)
from ..module_utils.kvd_host import ConnectError, Host, run_module
from ..module_utils.kvd_inventory import SENTINEL, SERVER, RoleError
from ..module_utils.kvd_live import SENTINEL_STATE_KEYS, read_default_settings
from ..module_utils.kvd_provision import (
    ACCEPT,
    DaemonConfig,
    DaemonOrigin,
    build_config,
    install_config,
    install_tools,
    install_unit,
    prepare_host,
    start_unit,
    stop_unit,
    validate_config,
)
from ..module_utils.kvd_redis import (
    find_missing_directives,
    find_missing_settings,
    find_missing_users,
)
from ..module_utils.kvd_state import (
    find_master,
    has_data_files,
    wait_for_health,
    write_first_role,
)
from ..module_utils.kvd_users import build_users, select_logins

DOCUMENTATION = """
module: kvd_migrate
short_description: Replace the daemons of a Redis or Valkey group
description: It is internal to the role C(kvd).
author: The kvd contributors
options:
  inventory: {description: The role's variables as JSON., type: str, required: true}
  operation:
    description: C(check) compares this host with the inventory, and C(preflight) checks the whole group.
    choices: [check, preflight, replace_server, replace_sentinel, switch_over]
    required: true
  units: {description: "The unit that kvd replaces, and the one that kvsentinel does.", type: dict, required: true}
  preflight_flags: {description: Additional flags for C(kvsentinel preflight)., type: list, elements: str, default: []}
"""

EXAMPLES = """
- name: Replace the daemons of a Redis or Valkey group
  kvd_migrate: {inventory: "{{ kvd_inventory_json }}", operation: check, units: {kvd: redis-server, kvsentinel: redis-sentinel}}
"""


def runs_redis(host: Host, program: str) -> bool:
    return host.is_active(host.params["units"][program])


def log_in(host: Host) -> None:
    """Finds the passwords that the servers and the sentinels accept, for the tools."""
    for program in [SERVER, SENTINEL]:
        nodes = [n for n in host.inventory.nodes if program in n.list_active_programs()]
        # A kvd accepts all of the inventory's passwords, so prefer one that Redis accepts.
        for node in nodes:
            if "kvd_version" not in host.query(program, "INFO", node_name=node.name):
                break


def read_redis_config(host: Host, program: str) -> Directives:
    path = host.query_info(program, "server")["config_file"]
    return parse_directives(Path(path).read_text(encoding="utf-8") if path else "")


def build_replacement_config(host: Host, program: str) -> DaemonConfig:
    """The new daemon logs in as the old one did, until every node has the role's users."""
    config = read_redis_config(host, program)
    if program == SERVER:
        values = host.query(SERVER, "CONFIG", "GET", "master*")
        logins: Directives = {
            (name,): [[value]] for name, value in values.items() if value
        }
        origin = DaemonOrigin(select_logins(logins, SERVER))
    else:
        logins = select_logins(config, SENTINEL)
        if get_last_arguments(config, "requirepass"):
            logins.setdefault(("sentinel", "sentinel-pass"), config["requirepass",])
        master = get_last_arguments(config, "sentinel", "monitor")[1:3]
        state: Directives = {
            key: config[key] for key in SENTINEL_STATE_KEYS if key in config
        }
        origin = DaemonOrigin(logins, master, state)
    return build_config(host, program, origin, ACCEPT)


def find_daemon_errors(host: Host, program: str) -> Iterator[str]:
    inventory = host.inventory
    config = build_replacement_config(host, program)
    validate_config(host, config)
    new = parse_directives(config.main_text + config.secrets_text)
    yield from find_missing_directives(read_redis_config(host, program), new)
    users = parse_directives("\n".join(host.query(program, "ACL", "LIST")))
    yield from find_missing_users(users, build_users(inventory, program), program)
    if program == SERVER:
        values = host.query(SERVER, "CONFIG", "GET", "*")
        yield from find_missing_settings(values, read_default_settings(host), new)
        directory = inventory.get_state_directory(SERVER)
        if (
            has_data_files(directory)
            and not inventory.get_config_path(SERVER, "-secrets").exists()
        ):
            yield f"{directory} has data, which a full sync would replace. Move it."
    else:
        names = [group["name"] for group in host.query(SENTINEL, "SENTINEL", "MASTERS")]
        if names != [inventory.group]:
            yield f"The sentinel must monitor only kvd_group, {inventory.group}, but monitors: {', '.join(names)}."


def check(host: Host) -> dict[str, Any]:
    """Fails if the inventory lacks something that this host's Redis has."""
    inventory = host.inventory
    prepare_host(host)
    errors: list[str] = []
    for program in inventory.node.list_active_programs():
        if runs_redis(host, program):
            errors += find_daemon_errors(host, program)
        elif inventory.get_config_path(program, "-secrets").exists():
            # An earlier run has replaced it, or was interrupted while it did.
            start_unit(host, inventory.add_instance(program))
        else:
            errors.append(
                f"The unit {host.params['units'][program]} is not running. See kvd_redis_units."
            )
    if errors:
        raise RoleError("\n".join(["The inventory does not match this host:", *errors]))
    role = host.query_info(SERVER)["role"] if inventory.node.is_server else ""
    return {"is_redis_master": role == "master" and runs_redis(host, SERVER)}


def preflight(host: Host) -> dict[str, Any]:
    inventory = host.inventory
    log_in(host)
    # `check` has validated the configs that replace Redis's.
    flags = ["--skip", "config-files,tls,defaults", *host.params["preflight_flags"]]
    report = host.run_tool("preflight", *flags)
    wait_for_health(host, requires_protection=False)
    (group,) = json.loads(host.try_run_tool("status", "--json").stdout)["groups"]
    for program, nodes in [(SERVER, group["servers"]), (SENTINEL, group["sentinels"])]:
        endpoints = inventory.list_endpoints(program)
        endpoints += inventory.list_endpoints(SERVER, True) * (program == SERVER)
        known_endpoints = sorted(node["address"] for node in nodes)
        if known_endpoints != sorted(endpoints):
            raise RoleError(
                f"The sentinels know {', '.join(known_endpoints)}, but the inventory has {', '.join(endpoints)}."
            )
    return {"report": report}


def is_linked(host: Host) -> bool:
    return host.query_info(SERVER).get("master_link_status") == "up"


def replace_daemon(host: Host, program: str) -> dict[str, Any]:
    """Redis's files stay as they are. The new server takes a full sync."""
    if not runs_redis(host, program):
        return {}
    log_in(host)
    wait_for_health(host, requires_protection=False)
    if program == SERVER:
        if host.query_info(SERVER)["role"] == "master":
            raise RoleError(
                "This server has become the master. Run the playbook again."
            )
        write_first_role(host, find_master(host))
    install_unit(host, program)
    install_config(host, build_replacement_config(host, program))
    redis_unit, unit = (
        host.params["units"][program],
        host.inventory.add_instance(program),
    )
    stop_unit(host, redis_unit)
    try:
        start_unit(host, unit)
        if program == SERVER:
            host.wait_until("the full sync", lambda: is_linked(host))
    except RoleError:
        stop_unit(host, unit)
        start_unit(host, redis_unit)
        raise
    install_tools(host, ACCEPT)
    wait_for_health(host, requires_protection=False)
    return {}


def switch_over(host: Host) -> dict[str, Any]:
    """Runs on the Redis master, once all other daemons are replaced."""
    log_in(host)
    host.is_changed = True
    host.run_tool("failover", "--wait", host.inventory.wait_seconds)
    wait_for_health(host)
    return {}


OPERATIONS = {
    "check": check,
    "preflight": preflight,
    "replace_server": lambda host: replace_daemon(host, SERVER),
    "replace_sentinel": lambda host: replace_daemon(host, SENTINEL),
    "switch_over": switch_over,
}


def run_operation(host: Host) -> dict[str, Any]:
    if host.is_check_mode:
        raise RoleError("Use -e kvd_migration_last_step=preflight instead of --check.")
    try:
        return OPERATIONS[host.params["operation"]](host)
    except ConnectError as error:
        raise RoleError(
            f"Cannot log in as the user default with kvd_password or kvd_other_passwords ({error})."
        ) from error


def main() -> None:
    run_module(
        run_operation,
        operation={"choices": list(OPERATIONS), "required": True},
        units={"type": "dict", "required": True},
        preflight_flags={"type": "list", "elements": "str", "default": []},
    )


if __name__ == "__main__":
    main()
