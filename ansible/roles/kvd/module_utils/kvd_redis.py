"""Finds what a running Redis or Valkey has and the inventory lacks, which a migration would drop."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from .kvd_directives import Directives
from .kvd_inventory import SERVER
from .kvd_users import select_hashes
from .kvd_validation import RESERVED_SETTINGS

# Clients cannot observe these settings, or the role sets them, or they are old names of others.
UNCOMPARED_SETTINGS = re.compile(
    r"bind|pidfile|daemonize|supervised|protected-mode|log.*|syslog.*|tls-.*|cluster-.*|replica-announce-.*"
    r"|io-threads.*|appendonly|aof-.*|active.*|repl-(backlog|diskless).*|.*lazy.*|oom-.*|.*proc-title.*"
    r"|unixsocket.+|always-show-logo|hash-seed|.*slave.*|.*(zip|list)(list|pack).*|lua-time-limit|commandlog-.*"
)
# CONFIG GET does not report these, and clients or operators depend on them.
FILE_ONLY_KEYS = [
    ("unixsocket",),
    ("loadmodule",),
    ("rename-command",),
    ("sentinel", "rename-command"),
    ("sentinel", "notification-script"),
    ("sentinel", "client-reconfig-script"),
]


def find_missing_settings(
    values: dict[str, str], defaults: dict[str, str], new: Directives
) -> Iterator[str]:
    """`values` are Redis's, and `defaults` are kvd's. A setting in the inventory may have any value."""
    for name, value in sorted(values.items()):
        is_compared = not (
            name in RESERVED_SETTINGS
            or name == "unixsocket"
            or UNCOMPARED_SETTINGS.fullmatch(name)
        )
        default = defaults.get(name, value).replace("replica ", "slave ")
        if (
            is_compared
            and (name,) not in new
            and value.replace("replica ", "slave ") != default
        ):
            yield f"Add to kvd_settings: {name}: {json.dumps(value)}"


def find_missing_directives(old: Directives, new: Directives) -> Iterator[str]:
    for key in FILE_ONLY_KEYS:
        if old.get(key, [[""]]) != [[""]] and key not in new:
            yield f"Add {' '.join(key)} to the inventory, or remove it from Redis's config file."


def find_missing_users(
    old: Directives, new: dict[str, list[str]], program: str
) -> Iterator[str]:
    """`old` is Redis's ACL LIST. A user in the inventory may have any rules, but needs every password."""
    variable = "kvd_users" if program == SERVER else "kvd_sentinel_users"
    for (_, name), (rules, *_) in old.items():
        new_rules = new.get(name, [])
        if "off" in rules or "nopass" in new_rules:
            continue
        if name == "default" and "nopass" in rules:
            yield f"Clients need no password now. Add to {variable}: default: nopass"
        elif "nopass" in rules or not set(select_hashes(rules)) <= set(new_rules):
            if name == "default":
                yield "The user default has another password. Add it to kvd_other_passwords."
            else:
                words = [">PASSWORD" if rule[0] == "#" else rule for rule in rules]
                yield f"Add to {variable}, with its passwords: {name}: {json.dumps(words)}"
