"""migrate.yml, from Debian's redis-server and redis-sentinel packages."""

from group import SECRET_MARKER, Group, create_sentinel_client, verify_writes
from lab import wait_until
from manual import read_playbook_arguments

PAGE = "docs/runbooks/migrating-from-redis.md"
# Redis 7.0 does not quote a password when it rewrites a sentinel's config file.
PASSWORD = f"redis-{SECRET_MARKER}"


def start_redis(group: Group) -> None:
    """As is common, the servers have a password and the sentinels have none."""
    password, master = PASSWORD, group.hosts[0]
    for host in group.hosts:
        host.run(f"""
cat >>/etc/redis/redis.conf <<'END'
bind {host.address} 127.0.0.1
requirepass {password}
masterauth {password}
maxmemory 64mb
user shop on >{SECRET_MARKER} ~* +@all -@dangerous
{"" if host is master else f"replicaof {master.address} 6379"}
END
sed -i '/mymaster/d; /^sentinel myid/d' /etc/redis/sentinel.conf
cat >>/etc/redis/sentinel.conf <<'END'
sentinel monitor main {master.address} 6379 2
sentinel auth-pass main {password}
END
systemctl enable --now redis-server redis-sentinel
""")
    for host in group.hosts:
        command = "redis-cli -p 26379 INFO sentinel"
        wait_until("Redis", lambda: "slaves=2,sentinels=3" in host.run(command))  # noqa: B023


def test_migration_from_redis(unprovisioned_group: Group) -> None:
    group = unprovisioned_group
    group.variables["kvd_password"] = PASSWORD
    start_redis(group)
    addresses = [(host.address, 26379) for host in group.hosts]
    login = {"username": "shop", "password": SECRET_MARKER}
    preflight = read_playbook_arguments(PAGE, "migrate.yml .*=preflight")
    with verify_writes(create_sentinel_client(addresses, "main", login, {})):
        assert "run migrate.yml" in group.try_run_playbook("site.yml").output

        result = group.try_run_playbook(*preflight)
        assert result.exit_code != 0
        for expected in ['maxmemory: "67108864"', "shop: ", "default: nopass"]:
            assert expected in result.output
        group.variables |= {
            "kvd_settings": {"sync-timeout": 3000, "maxmemory": "64mb"},
            "kvd_users": {"shop": f"on >{SECRET_MARKER} ~* +@all -@dangerous"},
            "kvd_sentinel_users": {"default": "nopass"},
        }
        assert "Verdict" in group.run_playbook(*preflight).output
        for host in group.hosts:
            assert host.try_run("pgrep -x 'kvd|kvsentinel'").stdout == ""

        group.run_playbook(*read_playbook_arguments(PAGE, "migrate.yml .*=switchover"))
        group.hosts[0].run("systemctl is-active redis-server")
        group.run_playbook(*read_playbook_arguments(PAGE, "migrate.yml"))
        group.assert_rerun_changes_nothing()
        group.switch_master_to(group.hosts[0])
    for host in group.hosts:
        states = host.try_run("systemctl is-enabled redis-server redis-sentinel")
        assert states.stdout.split() == ["disabled"] * 2
        assert "kvd-replica" in host.run("kvgroup cli CONFIG GET masteruser")
