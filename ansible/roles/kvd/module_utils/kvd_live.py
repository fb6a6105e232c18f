"""Applies changed config lines to a running daemon."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

from .kvd_directives import Directives, Key, get_last_arguments, list_changed_keys
from .kvd_host import Host, get_error
from .kvd_inventory import SERVER

# What a Redis sentinel stores in its config file. Only the first start reads these.
SENTINEL_STATE_KEYS = [
    ("sentinel", name)
    for name in [
        *("myid", "current-epoch", "config-epoch", "leader-epoch"),
        *("known-replica", "known-slave", "known-sentinel"),
    ]
]
# The live options of a sentinel and of its group, with their defaults. None means that it has no value.
SENTINEL_OPTIONS = {
    "announce-ip": "",
    "announce-port": "0",
    "announce-hostnames": "no",
    "resolve-hostnames": "no",
    "sentinel-user": "",
    "sentinel-pass": "",
}
GROUP_OPTIONS = {
    "auth-user": "",
    "auth-pass": "",
    "down-after-milliseconds": None,
    "failover-timeout": "180000",
    "parallel-syncs": "1",
    "master-reboot-down-after-period": "0",
    "primary-reboot-down-after-period": "0",
}


def read_default_settings(host: Host) -> dict[str, str]:
    """Asks a temporary server, which has only a Unix socket, because defaults differ between releases."""
    with tempfile.TemporaryDirectory() as directory:
        socket_path = Path(directory, "socket")
        command = ["/usr/bin/kvd", "--port", "0", "--unixsocket", str(socket_path)]
        with subprocess.Popen(
            command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server:
            try:
                host.wait_until("a temporary server", socket_path.exists)
                cli = ["kvd", "cli", "-s", socket_path, "--json"]
                defaults: dict[str, str] = host.module.from_json(
                    host.run(*cli, "CONFIG", "GET", "*")
                )
                return defaults
            finally:
                server.kill()


def format_value(name: str, lines: list[list[str]], default: str) -> str:
    """Returns the argument of CONFIG SET that has the effect of `lines`."""
    if name == "client-output-buffer-limit":
        # A line sets only its own class.
        lines = [[default], *lines]
    elif name == "save" and lines:
        while [""] in lines:
            lines = lines[lines.index([""]) + 1 :]
    else:
        lines = lines[-1:] or [[default]]
    return " ".join(argument for line in lines for argument in line)


def build_acl_commands(keys: list[Key], new: Directives) -> list[list[str]]:
    # ACL SETROLE rejects `reset`.
    channel_rule = new.get(("acl-pubsub-default",), [["resetchannels"]])[-1][0]
    role_reset_rules = ["clearselectors", "resetkeys", channel_rule, "alldbs", "-@all"]
    commands = []
    for key in keys:
        kind, name = key[0].upper(), key[1]
        if key in new:
            reset_rules = role_reset_rules if kind == "ROLE" else ["reset"]
            commands.append(["ACL", f"SET{kind}", name, *reset_rules, *new[key][-1]])
        else:
            commands.append(["ACL", f"DEL{kind}", name])
    order = ["SETROLE", "SETUSER", "DELUSER", "DELROLE"]
    return sorted(commands, key=lambda command: order.index(command[1]))


def build_server_commands(
    host: Host, keys: list[Key], new: Directives
) -> tuple[list[list[str]], list[Key]]:
    """Returns the commands, and the keys that need a restart."""
    names = [key[0] for key in keys]
    current_values = host.query(SERVER, "CONFIG", "GET", *names)
    known_names = [name for name in names if name in current_values]
    # Setting the current value changes nothing, but fails for a setting that is not live.
    probes = (["CONFIG", "SET", name, current_values[name]] for name in known_names)
    replies = host.call(SERVER, *probes)
    live_names = [n for n, reply in zip(known_names, replies) if not get_error(reply)]
    defaults = {}
    if any((n,) not in new or n == "client-output-buffer-limit" for n in live_names):
        defaults = read_default_settings(host)
    # Only a module knows the defaults of its settings.
    live_names = [name for name in live_names if (name,) in new or name in defaults]
    # One command, so that a user and its password change together.
    command = ["CONFIG", "SET"]
    for name in live_names:
        value = format_value(name, new.get((name,), []), defaults.get(name, ""))
        command += [name, value]
    return [command] * bool(live_names), [k for k in keys if k[0] not in live_names]


def build_sentinel_commands(
    host: Host, keys: list[Key], new: Directives
) -> tuple[list[list[str]], list[Key]]:
    """Returns the commands, and the keys that need a restart."""
    group_pairs, own_pairs, restart_keys = [], [], []
    for key in keys:
        option = key[-1]
        default = {**SENTINEL_OPTIONS, **GROUP_OPTIONS, "loglevel": "notice"}.get(
            option
        )
        value = get_last_arguments(new, *key)[-1] if key in new else default
        if value is None:
            restart_keys.append(key)
        elif option in [*GROUP_OPTIONS, "monitor"]:
            group_pairs += ["quorum" if option == "monitor" else option, value]
        elif option in [*SENTINEL_OPTIONS, "loglevel"]:
            own_pairs += [option, value]
        else:
            restart_keys.append(key)
    commands = [["SENTINEL", "CONFIG", "SET", *own_pairs]] * bool(own_pairs)
    if group_pairs:
        commands.append(["SENTINEL", "SET", host.inventory.group, *group_pairs])
    return commands, restart_keys


def apply_changes(
    host: Host, program: str, old: Directives, new: Directives
) -> list[str]:
    """Changes only what differs between `old` and `new`. Returns the reasons for a restart."""
    keys = [k for k in list_changed_keys(old, new) if k not in SENTINEL_STATE_KEYS]
    acl_keys = [key for key in keys if key[0] in ("user", "role")]
    other_keys = [key for key in keys if key not in acl_keys]
    build = build_server_commands if program == SERVER else build_sentinel_commands
    commands, restart_keys = build(host, other_keys, new) if other_keys else ([], [])
    commands = build_acl_commands(acl_keys, new) + commands
    reasons = [f"{' '.join(key)} cannot change live" for key in restart_keys]
    if commands and not host.is_check_mode:
        # This drops the overrides of the changed lines. 0.1.0 has none, and rejects it.
        host.call(program, ["ACL", "STORE"])
        errors = filter(None, map(get_error, host.call(program, *commands)))
        # A sentinel cannot write its config file, which already has the change.
        reasons += [e for e in errors if not e.startswith("ERR Failed to save config")]
    return reasons
