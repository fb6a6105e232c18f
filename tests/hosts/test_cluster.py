"""A cluster with two nodes on each of three hosts."""

import json
from pathlib import Path
from typing import Any

import pytest
import redis
import services
from group import Group, verify_writes
from lab import Host, wait_until
from manual import read_playbook_arguments


def add_nodes(group: Group, hosts: list[Host], port: int) -> list[str]:
    names = [f"{host.name}-{port}" for host in hosts]
    for name, host in zip(names, hosts):
        group.host_variables[name] = {
            "ansible_host": host.address,
            "kvd_instance": str(port),
            "kvd_port": port,
        }
    return names


def query_shards(cluster: Group) -> list[Any]:
    status = json.loads(cluster.hosts[0].run("kvgroup status --wait 120 --json"))
    return list(status["shards"])


def create_client(cluster: Group) -> Any:
    options: dict[str, Any] = {"socket_timeout": 5, **cluster.read_app_login()}
    return redis.RedisCluster(cluster.hosts[0].address, 6379, **options)


@pytest.fixture(scope="module")
def cluster(unprovisioned_group: Group) -> Group:
    cluster = unprovisioned_group
    add_nodes(cluster, cluster.hosts, 6380)
    cluster.variables |= {
        "kvd_cluster": True,
        "kvd_backup_repository": "/srv/backups",
        "kvd_settings": {
            "sync-timeout": 3000,
            "cluster-node-timeout": 5000,
            "http-port": "{{ kvd_port + 3000 }}",
            "http-bind": "{{ ansible_host }}",
        },
    }
    cluster.run_playbook("site.yml")
    assert [len(shard["nodes"]) for shard in query_shards(cluster)] == [2, 2, 2]
    return cluster


def test_dashboard_queries_return_data(cluster: Group, tmp_path: Path) -> None:
    targets = [
        f"{host.address}:{port}" for host in cluster.hosts for port in (9379, 9380)
    ]
    queries = filter(services.is_cluster_query, services.list_dashboard_queries())
    with services.run_prometheus(tmp_path, targets):
        services.wait_for_data(list(queries))


def test_adding_a_shard(cluster: Group) -> None:
    names = add_nodes(cluster, cluster.hosts[1:], 6381)
    arguments = read_playbook_arguments(
        "docs/runbooks/adding-a-shard.md",
        "add-shard.yml .*",
        {"kvd_nodes": ",".join(names)},
    )
    with verify_writes(create_client(cluster)) as writer:
        cluster.run_playbook(*arguments)
        cluster.assert_rerun_changes_nothing()
    assert writer.errors == []
    assert [shard["slot_count"] for shard in query_shards(cluster)] == [4096] * 4


def test_backup_and_restore(cluster: Group) -> None:
    with verify_writes(create_client(cluster)) as writer:
        cluster.hosts[0].run("systemctl stop kvarchive")
    cluster.run_playbook("backup.yml")
    writer.client.delete(f"{writer.prefix}:0")
    cluster.run_playbook("restore.yml", kvd_restore_over="main")
    writer.client = create_client(cluster)
    assert writer.list_lost_writes() == []
    assert cluster.hosts[0].run("find /srv/backups ! -user kvbackup") == ""


def test_restart_and_rebuilt_node(cluster: Group) -> None:
    node_counts = sorted(len(shard["nodes"]) for shard in query_shards(cluster))
    with verify_writes(create_client(cluster)):
        # Drift does not block a rolling restart.
        cluster.hosts[0].run("kvgroup cli ACL SETUSER extra on nopass +get")
        wait_until(
            "drift",
            lambda: "user extra" in cluster.hosts[0].try_run("kvgroup status").stdout,
        )
        cluster.run_playbook(
            "restart.yml", "--limit", "h1,h2-6380", kvd_switch_back=True
        )
        cluster.hosts[2].run("systemctl stop kvd; rm -r /var/lib/kvd /etc/kvd")
        cluster.run_playbook("site.yml")
    assert sorted(len(shard["nodes"]) for shard in query_shards(cluster)) == node_counts


def test_adding_and_removing_a_replica(cluster: Group) -> None:
    (name,) = add_nodes(cluster, cluster.hosts[:1], 6382)
    with verify_writes(create_client(cluster)):
        cluster.run_playbook("add-node.yml", "-e", f"kvd_node={name}")
        assert "10.77.0.11:6382" in json.dumps(query_shards(cluster))
        cluster.run_playbook("remove-node.yml", "-e", f"kvd_old_node={name}")
    del cluster.host_variables[name]
    assert "10.77.0.11:6382" not in json.dumps(query_shards(cluster))
