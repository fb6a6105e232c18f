"""The ACL users, and the logins by which nodes and backups authenticate."""

from __future__ import annotations

import hashlib
import hmac
from functools import cache
from typing import Any

from .kvd_directives import Directives, Key, get_last_arguments
from .kvd_inventory import SENTINEL, SERVER, Inventory, RoleError

REPLICA_USER = "kvd-replica"
SENTINEL_USER = "kvd-sentinel"
PEER_USER = "kvd-peer"
BACKUP_USER = "kvd-backup"
INTERNAL_USERS = [REPLICA_USER, SENTINEL_USER, PEER_USER, BACKUP_USER]
APP_USER = "app"
MONITORING_USER = "monitoring"

SENTINEL_LOOKUP_RULES = (
    "+sentinel|get-master-addr-by-name +sentinel|master +sentinel|masters"
    " +sentinel|replicas +sentinel|slaves +sentinel|sentinels"
)
SENTINEL_STATUS_RULES = (
    f"+ping +info +client|setname {SENTINEL_LOOKUP_RULES}"
    " +sentinel|myid +sentinel|info-cache +sentinel|record +sentinel|history"
)
CLUSTER_STATUS_RULES = "+cluster|info +cluster|nodes +cluster|status"
# docs/security.md explains these. The rules of `app` on servers are kvd_app_rules.
RULES = {
    SERVER: {
        REPLICA_USER: "+psync +replconf +ping",
        SENTINEL_USER: "&__sentinel__:hello +multi +exec +slaveof +ping +info +role +subscribe +publish"
        " +config|rewrite +client|setname +client|kill +client|pause +client|unpause +script|kill +function|kill",
        BACKUP_USER: f"+info +dbsize +replconf +psync +dataset|follow +dataset|report {CLUSTER_STATUS_RULES}",
        MONITORING_USER: "+ping +info +role +client|setname +slowlog|get +slowlog|len +latency|latest"
        f" {CLUSTER_STATUS_RULES}",
    },
    SENTINEL: {
        PEER_USER: "&__sentinel__:hello +ping +publish +client|setname +sentinel|myid +sentinel|master"
        " +sentinel|record +sentinel|is-master-down-by-addr +sentinel|get-master-addr-by-name",
        APP_USER: "&* +@connection -@dangerous +subscribe +unsubscribe +psubscribe +punsubscribe +role"
        f" {SENTINEL_LOOKUP_RULES}",
        BACKUP_USER: SENTINEL_STATUS_RULES,
        MONITORING_USER: SENTINEL_STATUS_RULES,
    },
}
# The directives that name each login's user and password.
LOGINS: dict[str, list[tuple[str, Key, Key]]] = {
    SERVER: [(REPLICA_USER, ("masteruser",), ("masterauth",))],
    SENTINEL: [
        (SENTINEL_USER, ("sentinel", "auth-user"), ("sentinel", "auth-pass")),
        (PEER_USER, ("sentinel", "sentinel-user"), ("sentinel", "sentinel-pass")),
    ],
}


def hash_password(password: str) -> str:
    """Returns the ACL rule that adds `password`."""
    return "#" + hashlib.sha256(password.encode()).hexdigest()


def select_hashes(rules: list[str]) -> list[str]:
    return [rule for rule in rules if rule.startswith("#")]


@cache
def derive_key(password: str, group: str) -> bytes:
    # The iterations slow down a search for kvd_password by someone who has a derived password.
    return hashlib.pbkdf2_hmac(
        "sha256", password.encode(), f"kvd {group}".encode(), 100_000
    )


def list_passwords(inventory: Inventory, user: str) -> list[str]:
    """Returns the passwords of a built-in user, with the one to log in with first."""
    value = inventory.user_passwords.get(user)
    if value:
        return list(value) if isinstance(value, list) else [value]
    # Clients need an overlap to change their password. The role provides its own for internal users.
    sources = inventory.admin_passwords if user == APP_USER else [inventory.password]
    keys = (derive_key(source, inventory.group) for source in sources)
    return [hmac.digest(key, user.encode(), "sha256").hex() for key in keys]


def has_builtin_app_user(inventory: Inventory) -> bool:
    return APP_USER not in inventory.users


def normalize_rules(rules: Any) -> list[str]:
    """Splits the rules of an inventory user, and keeps only the hashes of its passwords."""
    words = rules.split() if isinstance(rules, str) else rules
    # YAML reads an unquoted `on` or `off` as a boolean.
    words = [("on" if w else "off") if isinstance(w, bool) else str(w) for w in words]
    return [hash_password(w[1:]) if w.startswith(">") else w for w in words]


def build_users(
    inventory: Inventory, program: str, supports_backups: bool = True
) -> dict[str, list[str]]:
    builtin_rules = dict(RULES[program])
    if program == SERVER:
        builtin_rules[APP_USER] = inventory.app_rules
    is_needed = {
        SENTINEL_USER: not inventory.cluster,
        APP_USER: has_builtin_app_user(inventory),
        BACKUP_USER: bool(inventory.backup_repository) and supports_backups,
        MONITORING_USER: bool(inventory.user_passwords.get(MONITORING_USER)),
    }
    admin_hashes = map(hash_password, inventory.admin_passwords)
    users = {"default": ["on", *admin_hashes, "~*", "&*", "+@all"]}
    for name, rules in builtin_rules.items():
        if is_needed.get(name, True):
            hashes = map(hash_password, list_passwords(inventory, name))
            users[name] = ["on", *hashes, *rules.split()]
    own_users = inventory.users if program == SERVER else inventory.sentinel_users
    for name, rules in own_users.items():
        base_rules = users["default"] if name == "default" else []
        users[name] = base_rules + normalize_rules(rules)
    return users


def build_logins(inventory: Inventory, program: str) -> Directives:
    logins: Directives = {}
    for user, user_key, password_key in LOGINS[program]:
        prefix = [inventory.group] if user == SENTINEL_USER else []
        logins[user_key] = [[*prefix, user]]
        logins[password_key] = [[*prefix, list_passwords(inventory, user)[0]]]
    return logins


def select_logins(directives: Directives, program: str) -> Directives:
    keys = [key for _, *keys in LOGINS[program] for key in keys]
    return {key: directives[key] for key in keys if key in directives}


def retain_passwords(
    users: dict[str, list[str]],
    previous: Directives,
    live_hashes: dict[str, list[str]],
) -> dict[str, list[str]]:
    """Adds the passwords with which other nodes may still log in as an internal user."""
    users = dict(users)
    for name in set(INTERNAL_USERS) & set(users):
        desired_hashes = select_hashes(users[name])
        hashes = select_hashes(get_last_arguments(previous, "user", name))
        if not set(desired_hashes) <= set(hashes):
            hashes += live_hashes.get(name, [])
        users[name] = users[name] + sorted(set(hashes) - set(desired_hashes))
    return users


def check_no_lockout(
    users: dict[str, list[str]],
    previous: Directives,
    live_hashes: dict[str, list[str]],
    program: str,
) -> None:
    """Raises an error if replacing the `previous` users would remove a password that is in use."""
    for name, rules in users.items():
        previous_rules = get_last_arguments(previous, "user", name)
        hashes = set(select_hashes(rules))
        if (
            rules != previous_rules
            and hashes == set(select_hashes(previous_rules))
            and set(live_hashes.get(name, [])) - hashes
        ):
            raise RoleError(
                f"The user {name} has a password that is not in the inventory, and changing its rules would"
                " remove that. Put its current password in the inventory."
            )
    removed_hashes = set(get_last_arguments(previous, "user", "default")) - set(
        users["default"]
    )
    for _, user_key, password_key in LOGINS[program]:
        password = get_last_arguments(previous, *password_key)[-1:]
        if user_key not in previous and removed_hashes & {
            *map(hash_password, password)
        }:
            raise RoleError(
                "The group still authenticates with its old password, so keep that in kvd_other_passwords"
                " for this run."
            )
