"""The runbooks for mistakes, passwords and backups, on a group with metrics and a repository in object storage."""

import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pytest
import redis
import services
from group import PASSWORD, SECRET_MARKER, Group, run_writer, verify_writes
from lab import Host, wait_until
from manual import read_playbook_arguments, run_host_command


@pytest.fixture(scope="module")
def provisioned_group(
    unprovisioned_group: Group, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Group]:
    group = unprovisioned_group
    http_bind = {"http-bind": "{{ ansible_host }}"}
    group.variables |= {
        "kvd_settings": {
            "sync-timeout": 3000,
            "maxmemory": "64mb",
            "http-port": 9379,
            **http_bind,
        },
        "kvd_sentinel_settings": {"http-port": 9380, **http_bind},
        "kvd_backup_repository": "s3://backups/kvd",
        "kvd_backup_environment": services.S3_ENVIRONMENT,
        "kvd_backup_keep_for": "30d",
    }
    with services.run_object_store(tmp_path_factory.mktemp("s3")):
        group.run_playbook("site.yml", "--diff", "-vvv")
        yield group


def rewrite_aof(host: Host) -> None:
    def get_field(name: str) -> str:
        return host.run(f"kvgroup cli INFO persistence | grep ^{name}:")

    old_count = get_field("aof_rewrites")
    host.run("kvgroup cli BGREWRITEAOF")
    wait_until("a rewrite", lambda: get_field("aof_rewrites") != old_count)
    wait_until("its end", lambda: ":0" in get_field("aof_rewrite_in_progress"))


def test_undoing_a_flush_from_before_two_rewrites_and_a_failover(group: Group) -> None:
    run_step = partial(
        run_host_command, group.hosts, "docs/runbooks/undoing-a-mistake.md"
    )
    client, first_host = group.create_client(), group.hosts[0]
    with run_writer(group.create_client()) as old_writer:
        client.mset({"cart:17": "before", "cart:18": "before"})
    client.flushall()
    assert old_writer.list_lost_writes() == old_writer.acknowledged

    with group.verify_writes():
        client.set("cart:18", "after")
        for host in group.hosts * 2:
            rewrite_aof(host)
        first_host.run("systemctl kill --signal STOP kvd")
        group.wait_for_new_master(first_host)
        first_host.run("systemctl kill --signal KILL kvd")
        group.wait_for_health()

        run_step("cp -al .*")
        (offset,) = re.findall(r"(\d+) +0 +FLUSHALL", run_step("kvd check .*"))
        run_step("kvd restore .*", {"48211": offset})
        run_step("kvgroup restore-keys .*")
        run_step("rm -r .*")
    assert group.create_client().mget("cart:17", "cart:18") == [b"before", b"after"]
    old_writer.client = group.create_client()
    assert old_writer.list_lost_writes() == []


def list_password_hashes(group: Group) -> set[str]:
    command = "kvgroup cli ACL LIST; kvgroup sentinel-cli ACL LIST"
    return set(
        re.findall(r"#\w{64}", "".join(host.run(command) for host in group.hosts))
    )


def test_rotating_every_password(group: Group) -> None:
    arguments = read_playbook_arguments(
        "docs/runbooks/rotating-passwords.md", "site.yml"
    )
    new_password = f"new {SECRET_MARKER}"
    old_hashes, old_app_login = list_password_hashes(group), group.read_app_login()
    invocation_ids = group.get_invocation_ids()

    with verify_writes(group.create_client(**old_app_login)) as old_writer:
        group.variables["kvd_password"] = new_password
        assert "WRONGPASS" in group.try_run_playbook(*arguments).output
        group.run_playbook(*arguments, kvd_other_passwords=[PASSWORD])
        assert group.create_client(**old_app_login).ping()
    group.client_options["password"] = new_password
    with verify_writes(group.create_client(**group.read_app_login())) as new_writer:
        group.run_playbook(*arguments)
        group.assert_rerun_changes_nothing()
    assert old_writer.errors + new_writer.errors == []
    assert group.get_invocation_ids() == invocation_ids

    new_hashes = list_password_hashes(group)
    assert len(new_hashes) == len(old_hashes) == 6 and not new_hashes & old_hashes
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(group.hosts[0].address, password=PASSWORD).ping()
    # Each of these makes nodes, or the backup, log in again.
    with group.verify_writes():
        group.switch_master_to(group.hosts[1])
        group.run_playbook("backup.yml")


def test_rerun_and_rebuilt_host_keep_a_rotation_with_kvgroup(group: Group) -> None:
    run_step = partial(
        run_host_command, group.hosts, "docs/runbooks/rotating-passwords.md"
    )
    first_host, rebuilt_host = group.hosts[0], group.hosts[2]
    old_login = group.read_app_login()
    new_login = {"username": "app", "password": f"{SECRET_MARKER}-new"}
    for name in ["new", "replica", "sentinel", "peer"]:
        first_host.run(f"umask 077; echo {SECRET_MARKER}-{name} >{name}-password")

    # Unlike in the runbook, `app` is also a user of the sentinels.
    on_all = {"rotate app": "rotate app --on all"}
    with verify_writes(group.create_client(**old_login)) as old_writer:
        run_step("kvgroup user rotate app .* new-password", on_all)
    with verify_writes(group.create_client(**new_login)) as new_writer:
        run_step("kvgroup user rotate app .* --retire", on_all)
        for name in ["replica", "sentinel", "peer"]:
            run_step(
                f"kvgroup user rotate {name} .*",
                {f"rotate {name}": f"rotate kvd-{name}"},
            )
        first_host.run("kvgroup config set maxmemory 96mb")
        group.assert_rerun_changes_nothing()
    assert old_writer.errors + new_writer.errors == []

    with verify_writes(group.create_client(**new_login)):
        rebuilt_host.erase()
        rebuilt_host.power_on()
        assert "override the inventory" in group.run_playbook("site.yml").output
        group.switch_master_to(rebuilt_host)
    first_host.run("kvgroup config diff")
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(
            rebuilt_host.address, username="app", password=old_login["password"]
        ).ping()

    # A change of the inventory wins, for good.
    settings = group.variables["kvd_settings"]
    assert isinstance(settings, dict)
    settings["maxmemory"] = "80mb"
    group.run_playbook("site.yml")
    assert "83886080" in first_host.run("kvgroup cli CONFIG GET maxmemory")
    assert "maxmemory" not in first_host.run("cat /var/lib/kvd/dump.overrides")


def test_dashboard_queries_return_data(group: Group, tmp_path: Path) -> None:
    targets = [
        f"{host.address}:{port}" for host in group.hosts for port in (9379, 9380)
    ]
    queries = services.list_dashboard_queries()
    with services.run_prometheus(tmp_path, targets), group.verify_writes():
        group.switch_master_to(group.hosts[1])
        group.hosts[0].run("systemctl start kvbackup")
        client = group.create_client()
        # A rate needs a sample from before the event.
        services.wait_for_data(["kvd_key_misses_total"])
        client.get("missing")
        with pytest.raises(redis.ResponseError):
            client.execute_command("UNKNOWN")
        services.wait_for_data([q for q in queries if not services.is_cluster_query(q)])


def test_restoring_onto_new_hosts(group: Group, all_hosts: list[Host]) -> None:
    page = "docs/runbooks/backup-and-restore.md"
    with group.verify_writes() as old_writer:
        group.hosts[0].run("systemctl start kvbackup")
        old_writer.wait_for_writes()
        group.switch_master_to(group.hosts[2])
    wait_until_archived(group)

    for host in group.hosts:
        host.erase()
    group.hosts = all_hosts[3:]
    for host in group.hosts:
        host.power_on()
    group.run_playbook("site.yml")
    group.run_playbook(
        *read_playbook_arguments(page, "restore.yml -e kvd_restore_over=main")
    )
    old_writer.client = group.create_client()
    assert old_writer.list_lost_writes() == []

    with group.verify_writes():
        group.assert_rerun_changes_nothing()
        group.run_playbook("backup.yml")
    wait_until_archived(group)
    group.hosts[0].run("kvgroup backup --verify; systemctl is-active kvbackup.timer")


def wait_until_archived(group: Group) -> None:
    """Waits until a restore would have every write so far."""
    group.create_client().set(f"marker:{time.monotonic_ns()}", 1)
    key_count = group.create_client().dbsize()
    command = "kvgroup restore s3://backups/kvd --dry-run"
    wait_until(
        "the archive",
        lambda: f"Source  {key_count} keys" in group.hosts[0].try_run(command).stdout,
    )
