"""The units for scheduled backups and the continuous archive."""

from __future__ import annotations

from pathlib import Path

from .kvd_host import Host, read_text_or_empty
from .kvd_inventory import ARCHIVER, BACKUP
from .kvd_provision import (
    ACCEPT,
    UNIT_DIRECTORY,
    create_system_user,
    start_unit,
    stop_unit,
)
from .kvd_render import (
    render_backup_environment,
    render_backup_service,
    render_backup_timer,
)
from .kvd_state import has_outdated_files
from .kvd_users import BACKUP_USER, list_passwords


def install_backup_units(host: Host, step: str) -> bool:
    """Installs or removes the units. Returns whether a later step has to switch their password."""
    inventory = host.inventory
    directory, user = inventory.config_directory, inventory.add_instance(BACKUP)
    timer, archiver = f"{user}.timer", f"{inventory.add_instance(ARCHIVER)}.service"
    is_enabled = inventory.runs_backups and not host.is_first_release
    has_archiver = is_enabled and inventory.backup_archive
    if not is_enabled and not (directory / "backup.env").exists():
        return False

    password = final_password = list_passwords(inventory, BACKUP_USER)[0] + "\n"
    if step == ACCEPT:
        password = read_text_or_empty(directory / "backup-password") or password
    if is_enabled:
        host.run("systemd-analyze", "calendar", "--", inventory.backup_schedule)
        create_system_user(host, user)
        if inventory.backup_repository.startswith("/"):
            repository = Path(inventory.backup_repository)
            # An existing directory may be shared, so it is left as it is.
            if not repository.exists():
                host.create_directory(repository, user, user, 0o700)
    for unit, is_needed in [(timer, is_enabled), (archiver, has_archiver)]:
        if not is_needed:
            stop_unit(host, unit)

    unit_texts = {
        f"{user}.service": render_backup_service(inventory, BACKUP) * is_enabled,
        timer: render_backup_timer(inventory) * is_enabled,
        archiver: render_backup_service(inventory, ARCHIVER) * has_archiver,
    }
    changes = [
        host.write_file(UNIT_DIRECTORY / name, text, 0o644)
        for name, text in unit_texts.items()
    ]
    if any(changes):
        host.apply("systemctl", "daemon-reload")
    secret_texts = {
        "backup-password": password,
        "backup.env": render_backup_environment(inventory),
    }
    for name, text in secret_texts.items():
        host.write_file(directory / name, text * is_enabled, 0o600, is_secret=True)

    if has_archiver:
        properties = host.show_unit(archiver)
        input_paths = [directory / n for n in [*secret_texts, "node.pem", "ca.crt"]]
        if properties["ActiveState"] == "active" and has_outdated_files(
            properties, Path("/usr/bin/kvsentinel"), *input_paths
        ):
            host.apply("systemctl", "restart", archiver)
        # It exits and is restarted while it has no access to the group or the repository.
        if properties.get("SubState") != "auto-restart":
            start_unit(host, archiver)
    if is_enabled:
        start_unit(host, timer)
    return is_enabled and password != final_password
