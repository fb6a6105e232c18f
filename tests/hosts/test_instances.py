"""Two groups on the same hosts. The second has IPv6, its own data directory and a module."""

import os

import pytest
import redis
from group import SECRET_MARKER, Group, create_sentinel_client, verify_writes


def test_two_groups_share_hosts(unprovisioned_group: Group) -> None:
    group = unprovisioned_group
    main_hosts = [host.name for host in group.hosts]
    other_hosts = [f"{name}-orders" for name in main_hosts]
    password = f"orders {SECRET_MARKER}"
    group.variables |= {"kvd_servers": main_hosts, "kvd_sentinels": main_hosts}
    for name, host in zip(other_hosts, group.hosts):
        group.host_variables[name] = {
            "ansible_host": host.address,
            "kvd_address": host.ipv6_address,
            "kvd_servers": other_hosts,
            "kvd_sentinels": other_hosts,
            "kvd_group": "orders",
            "kvd_instance": "orders",
            "kvd_password": password,
            "kvd_port": 6380,
            "kvd_sentinel_port": 26380,
            "kvd_data_directory": "/srv/data/orders",
            "kvd_backup_repository": "/srv/backups",
            "kvd_modules": [{"src": os.environ["KVD_EXAMPLE_MODULE"]}],
        }
    group.run_playbook("site.yml")

    addresses = [(host.ipv6_address, 26380) for host in group.hosts]
    client = create_sentinel_client(addresses, "orders", {"password": password})
    assert len(client.module_list()) == 1
    assert group.create_client().module_list() == []
    with group.verify_writes() as main_writer, verify_writes(client):
        group.assert_rerun_changes_nothing()
        group.run_playbook("restart.yml", "--limit", ",".join(other_hosts))
    assert main_writer.errors == []

    first_host = group.hosts[0]
    assert first_host.run("kvgroup-orders master").startswith("[fd77::1")
    first_host.run("""
        test -d /srv/data/orders/appendonlydir
        kvgroup-orders backup
        systemctl start kvbackup-orders
        kvgroup-orders restore /srv/backups --dry-run
        test -z "$(find /srv/backups ! -user kvbackup-orders)"
    """)
    for user, path in [
        ("kvd", "/etc/kvd-orders"),
        ("kvd", "/srv/data/orders"),
        ("kvd-orders", "/etc/kvd"),
        ("kvd-orders", "/var/lib/kvd"),
    ]:
        assert "denied" in first_host.try_run(f"runuser -u {user} ls {path}").stderr

    for name in other_hosts:
        del group.host_variables[name]["kvd_modules"]
    result = group.try_run_playbook("site.yml", "--limit", ",".join(other_hosts))
    assert result.exit_code != 0 and "MODULE UNLOAD" in result.output
    assert "Configure and start" not in result.output

    app_client = group.create_client(**group.read_app_login())
    for command in ["FLUSHALL", "CONFIG GET masterauth", "REPLICAOF NO ONE", "SYNC"]:
        with pytest.raises(redis.exceptions.NoPermissionError):
            app_client.execute_command(*command.split())
