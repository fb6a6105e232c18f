"""The files in which daemons store the changes of `kvgroup config` and `kvgroup user`."""

from __future__ import annotations

import re
from pathlib import Path

from .kvd_directives import split_arguments
from .kvd_host import Host, read_text_or_empty
from .kvd_inventory import SENTINEL

PER_NODE_SETTINGS = re.compile(
    r"replica-(priority|announce.*|asynchronous|delay.*)|(cluster-)?announce-.*|cluster-replica-no-failover"
    r"|availability-zone|bind-source-addr|tls-(cert|key|client|ca-cert)-.*"
)


def get_overrides_path(host: Host, program: str) -> Path:
    inventory = host.inventory
    stem = "nodes.conf" if inventory.cluster else "dump"
    if program == SENTINEL:
        stem = f"sentinel-{inventory.node.sentinel_port}"
    return inventory.get_state_directory(program) / f"{stem}.overrides"


def list_entries(text: str) -> list[tuple[str, str, str]]:
    """Returns the scope, the name and the line of each entry."""
    rows = ((split_arguments(line), line) for line in text.split("\n"))
    scopes = ("setting", "user", "role", "sentinel", "group:")
    return [
        (arguments[0], arguments[1], line)
        for arguments, line in rows
        if len(arguments) > 1 and arguments[0].startswith(scopes)
    ]


def copy_overrides(host: Host, program: str, text: str) -> None:
    """Gives a new daemon the changes that the whole group has, such as a rotated password."""
    path, user = get_overrides_path(host, program), host.inventory.system_user
    per_node_lines = [
        line
        for scope, name, line in list_entries(text)
        if scope in ("setting", "sentinel") and PER_NODE_SETTINGS.fullmatch(name)
    ]
    if not text or path.exists() or host.is_check_mode or host.is_running(program):
        return
    host.is_changed = True
    # As the daemon's user, who controls the directory.
    host.run(
        *("sh", "-c", 'cat >"$0.new" && mv "$0.new" "$0"', path),
        input="\n".join(x for x in text.split("\n") if x not in per_node_lines),
        user=user,
        group=user,
        extra_groups=[],
        umask=0o077,
    )


def report_overrides(host: Host, program: str) -> None:
    entries = list_entries(read_text_or_empty(get_overrides_path(host, program)))
    names = [
        f"{scope} {name}" if scope in ("user", "role") else name
        for scope, name, _ in entries
    ]
    if names:
        host.module.warn(
            f"{program} on {host.inventory.node.name} has live changes that override the inventory:"
            f" {', '.join(names)}. Put their values in the inventory."
        )
