"""Drills, backups, and adding, removing and replacing hosts."""

import json
from pathlib import Path

from group import Group
from lab import Host, run_shell
from manual import read_playbook_arguments


def list_known_addresses(group: Group) -> set[str]:
    status = json.loads(group.hosts[0].run("kvgroup status --protected --json"))
    nodes = status["groups"][0]["servers"] + status["groups"][0]["sentinels"]
    assert len(nodes) == 2 * len(group.hosts)
    return {node["address"].split(":")[0] for node in nodes}


def test_drill_passes_and_switches_back(group: Group) -> None:
    with group.verify_writes():
        assert (
            "PASS"
            in group.run_playbook("drill.yml", kvd_switch_back=True).output.upper()
        )
    assert group.find_master() is group.hosts[0]


def test_backup_and_restore(group: Group, tmp_path: Path) -> None:
    page = "docs/runbooks/backup-and-restore.md"
    group.switch_master_to(group.hosts[1])
    group.create_client().set("state", "backed up")
    with group.verify_writes():
        group.run_playbook(
            *read_playbook_arguments(page, "backup.yml"),
            kvd_backup_folder=str(tmp_path / "backups"),
        )
    (backup,) = (tmp_path / "backups").iterdir()
    group.create_client().set("state", "corrupted")

    damaged_backup = tmp_path / "damaged.rdb"
    damaged_backup.write_bytes(backup.read_bytes()[:-20])
    invocation_ids = group.get_invocation_ids()
    assert (
        group.try_run_playbook("restore.yml", kvd_restore_file=str(backup)).exit_code
        != 0
    )
    group.variables["kvd_restore_over"] = "main"
    assert (
        group.try_run_playbook(
            "restore.yml", kvd_restore_file=str(damaged_backup)
        ).exit_code
        != 0
    )
    group.run_playbook("restore.yml", "--check", kvd_restore_file=str(backup))
    assert group.get_invocation_ids() == invocation_ids

    replacements = {"kvd_restore_file": str(backup)}
    group.run_playbook(
        *read_playbook_arguments(
            page, "restore.yml -e kvd_restore_file=.*", replacements
        )
    )
    for host in group.hosts:
        assert host.run("kvgroup cli GET state") == "backed up\n"
        host.run("grep -rq corrupted /var/lib/kvd/before-restore-*")
    with group.verify_writes():
        assert group.run_playbook("site.yml").changed_counts == {
            "h1": 0,
            "h2": 0,
            "h3": 0,
        }


def test_isolated_rebuilt_host_does_not_bootstrap_a_group(group: Group) -> None:
    first_host, *other_hosts = group.hosts
    with group.verify_writes():
        first_host.erase()
        master = group.wait_for_new_master(first_host)
        first_host.power_on()
        for host in other_hosts:
            run_shell(f"ip -n h1 route add unreachable {host.address}")
        result = group.try_run_playbook("site.yml", "--limit", "h1")
        assert result.exit_code != 0 and "No sentinel reports a master" in result.output
        assert first_host.try_run("systemctl is-active kvd kvsentinel").returncode != 0
        run_shell("ip -n h1 route flush type unreachable")
        group.run_playbook("site.yml")
    assert group.find_master() is master


def test_replacing_a_live_master_and_then_a_dead_one(
    group: Group, all_hosts: list[Host]
) -> None:
    first_host, extra_host = all_hosts[0], all_hosts[3]
    with group.verify_writes():
        for old_host, new_host, is_dead in [
            (first_host, extra_host, False),
            (extra_host, first_host, True),
        ]:
            group.switch_master_to(old_host)
            if is_dead:
                old_host.power_off()
            new_host.erase()
            new_host.power_on()
            group.hosts.append(new_host)
            page = "docs/runbooks/replacing-a-host.md"
            nodes = {"kvd_node": new_host.name, "kvd_old_node": old_host.name}
            group.run_playbook(
                *read_playbook_arguments(page, "replace-node.yml .*", nodes)
            )
            group.hosts.remove(old_host)
            assert list_known_addresses(group) == {host.address for host in group.hosts}
            assert set(group.run_playbook("site.yml").changed_counts.values()) == {0}


def test_add_node_rejects_host_with_existing_data(
    group: Group, all_hosts: list[Host]
) -> None:
    extra_host = all_hosts[3]
    extra_host.erase()
    extra_host.power_on()
    extra_host.run("mkdir /var/lib/kvd; echo existing-data >/var/lib/kvd/dump.rdb")
    group.hosts.append(extra_host)
    with group.verify_writes():
        assert (
            "would be replaced"
            in group.try_run_playbook("add-node.yml", "-e", "kvd_node=h4").output
        )
        extra_host.run("rm -r /var/lib/kvd; install -d -o kvd -g kvd /var/lib/kvd")
        group.run_playbook("add-node.yml", "-e", "kvd_node=h4")
        group.wait_for_health()
        assert extra_host.address in list_known_addresses(group)
        group.run_playbook("remove-node.yml", "-e", "kvd_old_node=h4")
    group.hosts.remove(extra_host)
    assert extra_host.address not in list_known_addresses(group)
