"""The text of each file that the role writes."""

from __future__ import annotations

import re
import shlex

from .kvd_directives import Directives, format_line, format_settings
from .kvd_inventory import ARCHIVER, BACKUP, SENTINEL, SERVER, Inventory
from .kvd_users import BACKUP_USER

HEADER = "# Ansible manages this file."
SECRET_SETTINGS = ["tls-key-file-pass", "tls-client-key-file-pass"]
DEFAULT_AOF_RETENTION_SECONDS = 86400


def join_lines(*lines: str) -> str:
    return "\n".join([HEADER, *lines, ""])


def format_directives(directives: Directives) -> list[str]:
    return [
        format_line(*key, *arguments)
        for key, lines in directives.items()
        for arguments in lines
    ]


def get_own_settings(inventory: Inventory, program: str) -> dict[str, object]:
    return inventory.settings if program == SERVER else inventory.sentinel_settings


def format_common_lines(inventory: Inventory, program: str) -> list[str]:
    port, directory = inventory.node.get_port(program), inventory.config_directory
    tls_lines = [
        "port 0",
        f"tls-port {port}",
        "tls-replication yes",
        *["tls-cluster yes"] * inventory.cluster,
        f"tls-cert-file {directory}/node.pem",
        f"tls-key-file {directory}/node.pem",
        f"tls-ca-cert-file {directory}/ca.crt",
    ]
    return [
        "bind " + " ".join(dict.fromkeys([inventory.node.address, "127.0.0.1"])),
        *(tls_lines if inventory.tls else [f"port {port}"]),
        f"dir {inventory.get_state_directory(program)}",
        f"include {inventory.get_config_path(program, '-secrets')}",
    ]


def format_public_settings(inventory: Inventory, program: str) -> list[str]:
    settings = get_own_settings(inventory, program).items()
    return format_settings({k: v for k, v in settings if k not in SECRET_SETTINGS})


def format_module_lines(inventory: Inventory) -> list[str]:
    return [
        f"{format_line(inventory.get_module_path(module))} {module.get('args', '')}".rstrip()
        for module in inventory.modules
    ]


def render_server_config(inventory: Inventory, supports_history: bool) -> str:
    lines = format_common_lines(inventory, SERVER)
    lines.append(f"replica-announce-ip {inventory.node.address}")
    if inventory.cluster:
        lines += [
            "cluster-enabled yes",
            f"cluster-announce-ip {inventory.node.address}",
        ]
    else:
        lines.append(f"include {inventory.config_directory}/first-role.conf")
    if inventory.node.is_remote:
        lines.append("replica-asynchronous yes")
    if supports_history and "aof-retention" not in inventory.settings:
        lines.append(f"aof-retention {DEFAULT_AOF_RETENTION_SECONDS}")
    lines += [f"loadmodule {line}" for line in format_module_lines(inventory)]
    return join_lines(*lines, "", *format_public_settings(inventory, SERVER))


def render_sentinel_config(
    inventory: Inventory, master: list[str], imported_state: Directives
) -> str:
    """`master` is an address and a port. `imported_state` is from the Redis sentinel that this one replaces."""
    return join_lines(
        *format_common_lines(inventory, SENTINEL),
        f"sentinel announce-ip {inventory.node.address}",
        "",
        "# The master when this sentinel joined. `kvgroup master` prints today's.",
        format_line("sentinel", "monitor", inventory.group, *master, inventory.quorum),
        *format_directives(imported_state),
        *format_settings(
            inventory.group_settings, f"sentinel {{}} {inventory.group} {{}}"
        ),
        *format_public_settings(inventory, SENTINEL),
    )


def render_secrets(
    inventory: Inventory, program: str, logins: Directives, users: dict[str, list[str]]
) -> str:
    settings = get_own_settings(inventory, program).items()
    return join_lines(
        *format_directives(logins),
        *(format_line("user", name, *rules) for name, rules in users.items()),
        *format_settings({k: v for k, v in settings if k in SECRET_SETTINGS}),
    )


def render_first_role(master: list[str]) -> str:
    return join_lines(
        "# It applies only until the server is in the group, or if it loses its data directory.",
        *([format_line("replicaof", *master)] if master else []),
    )


def render_drop_in(inventory: Inventory, program: str) -> str:
    """Adapts the package's unit to the instance and its data directory. Returns "" if that fits as it is."""
    name, directory = (
        inventory.add_instance(program),
        inventory.get_state_directory(program),
    )
    if not inventory.node.instance and str(directory) == f"/var/lib/{program}":
        return ""
    return join_lines(
        "[Unit]",
        f"RequiresMountsFor={directory}",
        "",
        "[Service]",
        "ExecStart=",
        f"ExecStart=/usr/bin/{program} {inventory.get_config_path(program)} --supervised systemd",
        f"User={inventory.system_user}",
        f"Group={inventory.system_user}",
        "StateDirectory=",
        "RuntimeDirectory=",
        f"RuntimeDirectory={name}",
        f"WorkingDirectory={directory}",
        "ReadWritePaths=",
        f"ReadWritePaths={directory}",
    )


def list_seed_endpoints(inventory: Inventory) -> list[str]:
    """A cluster's tools take the view of the first seed that replies."""
    own_endpoint = inventory.node.get_endpoint(SERVER)
    return list(dict.fromkeys([own_endpoint, *inventory.list_endpoints(SERVER)]))


def list_restore_flags(inventory: Inventory) -> list[str]:
    """A restore replays the archived commands, including those of modules."""
    flags = list_repository_flags(inventory)
    for line in format_module_lines(inventory):
        flags += ["--loadmodule", line]
    return flags


def format_backup_user_lines(inventory: Inventory) -> list[str]:
    """The units must be able to read and delete what `kvgroup backup` writes to their directory."""
    if not (inventory.runs_backups and inventory.backup_repository.startswith("/")):
        return []
    user = inventory.add_instance(BACKUP)
    # The capability lets it read root's password file.
    setpriv = f"setpriv --reuid {user} --regid {user} --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search"
    return [
        'case "$command $* " in',
        f'    backup*" --to"[\\ =]"$KVD_REPOSITORY "*) run_as="{setpriv}" ;;',
        '    backup*" --to"*) ;;',
        f'    backup*) run_as="{setpriv}" ;;',
        "esac",
    ]


def render_kvgroup(inventory: Inventory) -> str:
    node, directory = inventory.node, inventory.config_directory
    variables = {"group": inventory.group, "tls": " ".join(inventory.list_tls_flags())}
    cases = [f'cli) exec kvd cli $tls -h {node.address} -p {node.port} "$@" ;;']
    if inventory.cluster:
        variables["nodes"] = ",".join(list_seed_endpoints(inventory))
        cases += [
            f'master-cli) exec kvd cli $tls -c -h {node.address} -p {node.port} "$@" ;;',
            '*) KVD_CLUSTER_NODES=$nodes exec $run_as kvd cluster "$command" "$@" $tls ;;',
        ]
    else:
        variables["sentinels"] = ",".join(inventory.list_endpoints(SENTINEL))
        remote_sentinels = inventory.list_endpoints(SENTINEL, is_remote=True)
        cases += [
            f'sentinel-cli) exec kvd cli $tls -h {node.address} -p {node.sentinel_port} "$@" ;;',
            'master-cli) exec kvd cli $tls --sentinel "$sentinels" --group "$group" "$@" ;;',
            "config | user | restore | restore-keys)",
            '    exec kvsentinel "$command" "$@" --group "$group" $tls --sentinel "$sentinels" ;;',
        ]
        if remote_sentinels:
            variables["remote_sentinels"] = ",".join(remote_sentinels)
            cases.append(
                'promote-site) exec kvsentinel "$command" "$group" $tls --sentinel "$remote_sentinels" "$@" ;;'
            )
        cases.append(
            '*) exec $run_as kvsentinel "$command" "$group" $tls --sentinel "$sentinels" "$@" ;;'
        )
    command_flags = {
        "backup": list_repository_flags(inventory),
        "restore": list_restore_flags(inventory),
    }
    tool = "kvd cluster" if inventory.cluster else "kvsentinel"
    return "#!/bin/sh\n" + join_lines(
        "# It runs the tools with this group's addresses, password and certificates.",
        "set -euf",
        f"export KVD_USER=default KVD_PASSWORD_FILE={directory}/password",
        *(f"{name}={shlex.quote(value)}" for name, value in variables.items()),
        *[f"set -a; . {directory}/backup.env; set +a"] * inventory.runs_backups,
        "",
        "command=${1:---help}",
        "[ $# = 0 ] || shift",
        *(
            f'[ "$command" != {command} ] || set -- "$@" {shlex.join(flags)}'
            for command, flags in command_flags.items()
            if flags
        ),
        "run_as=",
        *format_backup_user_lines(inventory),
        "case $command in",
        "    -h | --help | help)",
        f'        echo "${{0##*/}} COMMAND [ARGUMENT...]: that command of {tool}, for $group"',
        '        echo "${0##*/} cli|sentinel-cli|master-cli [ARGUMENT...]: kvd cli, for this host or the master"',
        "        ;;",
        *(f"    {case}" for case in cases),
        "esac",
    )


def render_backup_environment(inventory: Inventory) -> str:
    """Both systemd and the shell read this syntax."""
    variables = inventory.backup_environment | {
        "KVD_REPOSITORY": inventory.backup_repository
    }
    lines = []
    for name, value in variables.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        lines.append(name + '="' + re.sub(r'(["\\$`])', r"\\\1", text) + '"')
    return join_lines(*lines)


def list_repository_flags(inventory: Inventory) -> list[str]:
    return ["--instance-credentials"] * inventory.backup_instance_credentials


def render_backup_service(inventory: Inventory, program: str) -> str:
    """`program` is BACKUP or ARCHIVER."""
    directory, repository = inventory.config_directory, inventory.backup_repository
    if inventory.cluster:
        seeds = ",".join(list_seed_endpoints(inventory))
        command = f"/usr/bin/kvd cluster backup --node {seeds}"
    else:
        sentinels = ",".join(inventory.list_endpoints(SENTINEL))
        command = f"/usr/bin/kvsentinel backup {inventory.group} --sentinel {sentinels}"
    credentials_directory = "${CREDENTIALS_DIRECTORY}"
    arguments = [
        *list_repository_flags(inventory),
        *inventory.list_tls_flags(credentials_directory),
        *("--user", BACKUP_USER),
        *("--password-file", f"{credentials_directory}/backup-password"),
    ]
    if program == ARCHIVER:
        arguments.append("--archive")
    else:
        arguments += ["--keep", str(inventory.backup_keep)] * (
            inventory.backup_keep > 0
        )
        arguments += ["--keep-for", inventory.backup_keep_for] * bool(
            inventory.backup_keep_for
        )
    credentials = ["backup-password", *["node.pem", "ca.crt"] * inventory.tls]
    is_directory = repository.startswith("/")
    return join_lines(
        "[Unit]",
        f"Description={'Continuous archive' if program == ARCHIVER else 'Backup'} of {inventory.group}",
        "Wants=network-online.target",
        f"After=network-online.target {inventory.add_instance(SERVER)}.service",
        *[f"RequiresMountsFor={repository}"] * is_directory,
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        *(
            ["Restart=always", "RestartSec=5"]
            if program == ARCHIVER
            else ["Type=oneshot"]
        ),
        " ".join([f"ExecStart={command}", *arguments]),
        f"EnvironmentFile={directory}/backup.env",
        *(f"LoadCredential={name}:{directory}/{name}" for name in credentials),
        f"User={inventory.add_instance(BACKUP)}",
        "UMask=0077",
        *[f"ReadWritePaths={repository}"] * is_directory,
        "CapabilityBoundingSet=",
        "NoNewPrivileges=yes",
        "PrivateDevices=yes",
        "PrivateTmp=yes",
        "ProtectHome=yes",
        "ProtectSystem=strict",
        "RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX",
        "SystemCallErrorNumber=EPERM",
        "SystemCallFilter=@system-service",
        *["", "[Install]", "WantedBy=multi-user.target"] * (program == ARCHIVER),
    )


def render_backup_timer(inventory: Inventory) -> str:
    return join_lines(
        "[Unit]",
        f"Description=Scheduled backup of {inventory.group}",
        "",
        "[Timer]",
        f"OnCalendar={inventory.backup_schedule}",
        "Persistent=yes",
        "",
        "[Install]",
        "WantedBy=timers.target",
    )
