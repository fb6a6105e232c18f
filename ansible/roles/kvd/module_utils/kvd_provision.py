"""Brings a host's files and daemons up to date with the inventory."""

from __future__ import annotations

import grp
import os
import pwd
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from .kvd_directives import Directives, get_last_arguments, parse_directives
from .kvd_host import Host, read_text_or_empty
from .kvd_inventory import SENTINEL, SERVER, RoleError
from .kvd_live import apply_changes
from .kvd_render import (
    render_drop_in,
    render_kvgroup,
    render_secrets,
    render_sentinel_config,
    render_server_config,
)
from .kvd_state import get_restart_marker_path, is_stale
from .kvd_users import (
    APP_USER,
    build_logins,
    build_users,
    check_no_lockout,
    has_builtin_app_user,
    list_passwords,
    retain_passwords,
    select_hashes,
    select_logins,
)

# The steps of a change of the internal users' passwords. Every host completes one before any starts the next.
ACCEPT, SWITCH, RETIRE = "accept", "switch", "retire"
UNIT_DIRECTORY = Path("/etc/systemd/system")


@dataclass
class DaemonOrigin:
    """What a daemon's config depends on, apart from the inventory."""

    # The logins and users that the group has now. None for a new group.
    credentials: Directives | None = None
    master: list[str] = field(default_factory=list)
    sentinel_state: Directives = field(default_factory=dict)


@dataclass
class DaemonConfig:
    program: str
    main_text: str
    secrets_text: str
    # Whether a later step has passwords to switch to, or to remove.
    is_rotating: bool


def create_system_user(host: Host, name: str) -> None:
    if any(user.pw_name == name for user in pwd.getpwall()):
        return
    has_group = any(group.gr_name == name for group in grp.getgrall())
    host.apply(
        *("useradd", "--system", "--no-create-home", "--home-dir", "/nonexistent"),
        *("--shell", "/usr/sbin/nologin"),
        *(["--gid", name] if has_group else ["--user-group"]),
        name,
    )


def create_state_directory(host: Host, program: str) -> None:
    directory, user = (
        host.inventory.get_state_directory(program),
        host.inventory.system_user,
    )
    if directory.exists() and directory.owner() != user:
        names = set(os.listdir(directory)) - {"lost+found", "dump.rdb", "appendonlydir"}
        if names and directory != Path("/var/lib", program):
            raise RoleError(
                f"{directory} belongs to {directory.owner()} and contains {min(names)}. Use a directory of its"
                f" own, or make {user} its owner."
            )
        host.apply(
            "chown", "--recursive", "-H", "--no-dereference", f"{user}:", directory
        )
    host.create_directory(directory, user, user, 0o750)


def check_config(host: Host, program: str, text: str, description: str) -> None:
    """Runs as the daemon's user, so that it also checks the permissions of the files that `text` names."""
    user = host.inventory.system_user
    with tempfile.NamedTemporaryFile(
        "w", suffix=".conf", dir=host.inventory.config_directory, encoding="utf-8"
    ) as file:
        os.fchown(file.fileno(), 0, grp.getgrnam(user).gr_gid)
        os.fchmod(file.fileno(), 0o640)
        file.write(text)
        file.flush()
        result = host.try_run(
            *(program, "--check-config", file.name),
            user=user,
            group=user,
            extra_groups=os.getgrouplist(user, grp.getgrnam(user).gr_gid),
        )
    if result.returncode != 0:
        errors = re.sub(
            rf"{re.escape(file.name)}[:, ]*(line )?\d*:? ?", "", result.stderr
        )
        raise RoleError(f"{description} failed to validate:\n{errors.strip()}")


def install_certificates(host: Host) -> None:
    """The daemons reload changed files. One holds the key and the certificate, so both change atomically."""
    inventory = host.inventory
    directory, group = inventory.config_directory, inventory.system_user
    texts = {
        "node.pem": f"{inventory.tls_certificate}\n{inventory.tls_key}\n",
        "ca.crt": f"{inventory.tls_ca}\n",
    }
    is_outdated = any(read_text_or_empty(directory / n) != t for n, t in texts.items())
    if is_outdated and not host.is_check_mode:
        with tempfile.TemporaryDirectory(dir=directory) as staging_directory:
            host.set_attributes(Path(staging_directory), "root", group, 0o750)
            for name, text in texts.items():
                Path(staging_directory, name).write_text(text, encoding="utf-8")
            config = (
                "tls-port 1\ntls-cert-file {0}/node.pem\ntls-key-file {0}/node.pem\n"
                "tls-ca-cert-file {0}/ca.crt\n"
            )
            description = "kvd_tls_ca, kvd_tls_certificate and kvd_tls_key"
            check_config(host, SERVER, config.format(staging_directory), description)
    for name, text in texts.items():
        host.write_file(directory / name, text, 0o640, group, is_secret=True)


def prepare_host(host: Host) -> None:
    inventory = host.inventory
    create_system_user(host, inventory.system_user)
    # The daemons cannot write here, so they cannot rewrite the configs that Ansible manages.
    host.create_directory(
        inventory.config_directory, "root", inventory.system_user, 0o750
    )
    for program in inventory.node.list_programs():
        create_state_directory(host, program)
    if inventory.tls:
        install_certificates(host)


def install_tools(host: Host, step: str) -> bool:
    """Writes kvgroup and the password files. Returns whether a later step has to switch the password."""
    inventory = host.inventory
    password = (
        host.list_candidate_passwords()[0] if step == ACCEPT else inventory.password
    )
    app_passwords = list_passwords(inventory, APP_USER)
    texts = {
        "password": f"{password}\n",
        "app-password": f"{app_passwords[0]}\n" * has_builtin_app_user(inventory),
    }
    for name, text in texts.items():
        host.write_file(inventory.config_directory / name, text, 0o600, is_secret=True)
    path = Path("/usr/local/sbin", inventory.add_instance("kvgroup"))
    host.write_file(path, render_kvgroup(inventory), 0o755)
    return password != inventory.password


def read_live_hashes(host: Host, program: str) -> dict[str, list[str]]:
    if not host.is_running(program):
        return {}
    users = parse_directives("\n".join(host.query(program, "ACL", "LIST")))
    return {key[1]: select_hashes(lines[0]) for key, lines in users.items()}


def build_config(
    host: Host, program: str, origin: DaemonOrigin, step: str
) -> DaemonConfig:
    inventory = host.inventory
    is_current_release = not host.is_first_release
    users = final_users = build_users(inventory, program, is_current_release)
    logins = final_logins = build_logins(inventory, program)
    previous = origin.credentials
    if previous is not None:
        has_changed_users = any(
            get_last_arguments(previous, "user", name) != rules
            for name, rules in users.items()
        )
        live_hashes = read_live_hashes(host, program) if has_changed_users else {}
        if step != RETIRE:
            users = retain_passwords(users, previous, live_hashes)
        if step == ACCEPT:
            logins = select_logins(previous, program)
        if live_hashes:
            check_no_lockout(users, previous, live_hashes, program)
    return DaemonConfig(
        program,
        render_server_config(inventory, is_current_release)
        if program == SERVER
        else render_sentinel_config(inventory, origin.master, origin.sentinel_state),
        render_secrets(inventory, program, logins, users),
        is_rotating=(users, logins) != (final_users, final_logins),
    )


def validate_config(host: Host, config: DaemonConfig) -> None:
    if host.is_check_mode:
        return
    own_includes = (
        rf"^include {host.inventory.config_directory}/(\w+-secrets|first-role)\.conf$"
    )
    text = re.sub(own_includes, "", config.main_text, flags=re.MULTILINE)
    description = f"The config of {config.program}"
    check_config(host, config.program, config.secrets_text + text, description)


def install_unit(host: Host, program: str) -> None:
    inventory = host.inventory
    unit = f"{inventory.add_instance(program)}.service"
    is_changed = host.write_file(
        UNIT_DIRECTORY / f"{unit}.d/ansible.conf",
        render_drop_in(inventory, program),
        0o644,
    )
    if inventory.node.instance:
        text = read_text_or_empty(Path(f"/usr/lib/systemd/system/{program}.service"))
        is_changed |= host.write_file(UNIT_DIRECTORY / unit, text, 0o644)
    if is_changed or host.show_unit(unit)["NeedDaemonReload"] == "yes":
        host.apply("systemctl", "daemon-reload")


def install_config(host: Host, config: DaemonConfig) -> list[str]:
    """Writes a daemon's config, and applies its changes live. Returns the reasons for a restart."""
    inventory, program = host.inventory, config.program
    group = inventory.system_user
    old = host.read_config(program)
    new = parse_directives(config.main_text + config.secrets_text)
    marker_path = get_restart_marker_path(host, program)
    invocation_id = ""
    if old != new and host.is_running(program):
        invocation_id = host.show_unit(inventory.add_instance(program))["InvocationID"]
    is_marked = read_text_or_empty(marker_path) == invocation_id
    # If this run is interrupted before the daemon has the changes, the next one restarts it.
    if invocation_id and not host.is_check_mode:
        marker_path.write_text(invocation_id, encoding="utf-8")
    secrets_path = inventory.get_config_path(program, "-secrets")
    host.write_file(secrets_path, config.secrets_text, 0o640, group, is_secret=True)
    host.write_file(inventory.get_config_path(program), config.main_text, 0o640, group)
    if not invocation_id:
        return []
    reasons = apply_changes(host, program, old, new)
    if not (reasons or is_marked or host.is_check_mode):
        marker_path.unlink()
    return reasons


def start_unit(host: Host, unit: str) -> None:
    properties = host.show_unit(unit)
    if (properties["ActiveState"], properties.get("UnitFileState")) != (
        "active",
        "enabled",
    ):
        host.apply("systemctl", "enable", "--now", unit)


def stop_unit(host: Host, unit: str) -> None:
    properties = host.show_unit(unit)
    if properties["ActiveState"] not in ("inactive", "failed") or (
        properties.get("UnitFileState") == "enabled"
    ):
        host.apply("systemctl", "disable", "--now", unit)


def read_origin(host: Host, program: str) -> DaemonOrigin:
    """Returns what the daemon's own files say."""
    if not host.inventory.get_config_path(program, "-secrets").exists():
        return DaemonOrigin()
    config = host.read_config(program)
    monitor = get_last_arguments(config, "sentinel", "monitor")
    return DaemonOrigin(config, monitor[1:3] if program == SENTINEL else [])


def needs_validation(host: Host, config: DaemonConfig) -> bool:
    new = parse_directives(config.main_text + config.secrets_text)
    return host.read_config(config.program) != new or is_stale(host, config.program)
