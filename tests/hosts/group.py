"""A group on test hosts, and a client that writes to it."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import redis
from lab import (
    ANSIBLE_DIRECTORY,
    TIMEOUT_SECONDS,
    Host,
    PlaybookResult,
    build_package,
    run_playbook,
    wait_until,
)
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError, RedisClusterException
from redis.retry import Retry

# Tests search logs for the marker. The other characters test quoting in YAML, the shell and the config syntax.
SECRET_MARKER = "s3cr3t-mark"
PASSWORD = f"{SECRET_MARKER} \"q\" 'r' \\n $x #é"
KEY_COUNT = 32


def create_sentinel_client(
    addresses: list[tuple[str, int]],
    name: str,
    options: dict[str, Any],
    sentinel_options: dict[str, Any] | None = None,
) -> Any:
    """The client does not retry, so that the tests see every error."""
    timeouts = {
        "socket_timeout": 5,
        "socket_connect_timeout": 1,
        "retry": Retry(NoBackoff(), 0),
    }
    sentinel_options = options if sentinel_options is None else sentinel_options
    sentinel: Any = redis.Sentinel
    return sentinel(
        addresses, sentinel_kwargs=timeouts | sentinel_options, **timeouts | options
    ).master_for(name)


class Group:
    def __init__(self, hosts: list[Host]) -> None:
        self.hosts = hosts
        self.variables: dict[str, object] = {
            "kvd_package": str(build_package("1.0")),
            "kvd_password": PASSWORD,
            # A busy test machine must not cause failovers or drop members.
            "kvd_settings": {"sync-timeout": 3000},
            "kvd_group_settings": {"down-after-milliseconds": 5000},
            "kvd_wait_seconds": 90,
        }
        # An entry whose name is not that of a host is a further host of the inventory.
        self.host_variables: dict[str, dict[str, object]] = {}
        self.ansible_directory = ANSIBLE_DIRECTORY
        self.client_options: dict[str, Any] = {"password": PASSWORD}

    def try_run_playbook(
        self, playbook: str | Path, *flags: str, **overrides: object
    ) -> PlaybookResult:
        hosts: dict[str, dict[str, object]] = {
            host.name: {"ansible_host": host.address} for host in self.hosts
        }
        for name, variables in self.host_variables.items():
            hosts[name] = hosts.get(name, {}) | variables
        result = run_playbook(
            hosts, self.variables | overrides, self.ansible_directory, playbook, *flags
        )
        assert SECRET_MARKER not in result.output
        return result

    def run_playbook(
        self, playbook: str | Path, *flags: str, **overrides: object
    ) -> PlaybookResult:
        result = self.try_run_playbook(playbook, *flags, **overrides)
        assert result.exit_code == 0
        return result

    def assert_rerun_changes_nothing(self, playbook: str | Path = "site.yml") -> None:
        invocation_ids = self.get_invocation_ids()
        assert set(self.run_playbook(playbook).changed_counts.values()) == {0}
        assert self.get_invocation_ids() == invocation_ids

    def list_running_hosts(self) -> list[Host]:
        return [host for host in self.hosts if host.process]

    def find_master(self) -> Host | None:
        master_address = self.list_running_hosts()[0].try_run("kvgroup master").stdout
        matching_hosts = (
            host for host in self.hosts if master_address.startswith(f"{host.address}:")
        )
        return next(matching_hosts, None)

    def wait_for_health(self) -> None:
        self.list_running_hosts()[0].run(
            f"kvgroup status --protected --wait {TIMEOUT_SECONDS}"
        )

    def wait_for_new_master(self, old_master: Host) -> Host:
        wait_until("a new master", lambda: self.find_master() not in (None, old_master))
        master = self.find_master()
        assert master
        return master

    def switch_master_to(self, host: Host) -> None:
        self.wait_for_health()
        if self.find_master() is not host:
            host.run(f"kvgroup failover --to {host.address}:6379")
            self.wait_for_health()

    def get_invocation_ids(self) -> list[str]:
        command = "systemctl show --property InvocationID 'kvd*' 'kvsentinel*' | sort"
        return [host.run(command) for host in self.list_running_hosts()]

    def create_client(self, **overrides: Any) -> Any:
        addresses = [(host.address, 26379) for host in self.hosts]
        return create_sentinel_client(
            addresses, "main", self.client_options | overrides
        )

    def read_app_login(self) -> dict[str, str]:
        password = self.list_running_hosts()[0].run("cat /etc/kvd/app-password")
        return {"username": "app", "password": password.rstrip("\n")}

    def verify_writes(self) -> AbstractContextManager["Writer"]:
        return verify_writes(self.create_client())


@dataclass
class Writer:
    """Adds increasing numbers to sets, which a cluster spreads over its shards."""

    client: Any
    prefix: str = field(default_factory=lambda: f"writes:{time.monotonic_ns()}")
    acknowledged: list[int] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)
    stop_event: threading.Event = field(default_factory=threading.Event)

    def write_until_stopped(self) -> None:
        for number in itertools.count():
            if self.stop_event.wait(0.02):
                return
            try:
                self.client.sadd(f"{self.prefix}:{number % KEY_COUNT}", number)
            except (redis.RedisError, RedisClusterException) as error:
                self.errors.append(error)
            else:
                self.acknowledged.append(number)

    def wait_for_writes(self) -> None:
        target_count = len(self.acknowledged) + 10
        wait_until("writes", lambda: len(self.acknowledged) >= target_count)

    def list_lost_writes(self) -> list[int]:
        sets = (self.client.smembers(f"{self.prefix}:{i}") for i in range(KEY_COUNT))
        stored = {int(number) for members in sets for number in members}
        return sorted(set(self.acknowledged) - stored)

    def list_login_errors(self) -> list[Exception]:
        kinds = (redis.AuthenticationError, NoPermissionError)
        return [
            error
            for error in self.errors
            if isinstance(error, kinds) or "AuthenticationError" in str(error)
        ]


@contextmanager
def run_writer(client: Any) -> Iterator[Writer]:
    """Writes before, during and after the block."""
    writer = Writer(client)
    thread = threading.Thread(target=writer.write_until_stopped)
    thread.start()
    try:
        writer.wait_for_writes()
        yield writer
        writer.wait_for_writes()
    finally:
        writer.stop_event.set()
        thread.join()


@contextmanager
def verify_writes(client: Any) -> Iterator[Writer]:
    """Requires every acknowledged write, and that no login was refused."""
    with run_writer(client) as writer:
        yield writer
    assert writer.list_lost_writes() == []
    assert writer.list_login_errors() == []
    print(f"all {len(writer.acknowledged)} acknowledged writes were kept")
