"""site.yml is idempotent after each kind of failure."""

from group import SECRET_MARKER, Group
from lab import TEST_DIRECTORY, Host
from manual import read_playbook_arguments

UNCHANGED = {"h1": 0, "h2": 0, "h3": 0}


def crash_master(group: Group) -> Host:
    """Kills the first host's server, keeps it down, and returns the new master."""
    group.hosts[0].run("systemctl kill --signal STOP kvd")
    master = group.wait_for_new_master(group.hosts[0])
    group.hosts[0].run(
        "systemctl stop --no-block kvd; systemctl kill --signal KILL kvd || true"
    )
    return master


def test_rerun_changes_nothing(group: Group) -> None:
    invocation_ids = group.get_invocation_ids()
    with group.verify_writes():
        assert group.run_playbook("site.yml").changed_counts == UNCHANGED
    assert group.find_master() is group.hosts[0]
    assert group.get_invocation_ids() == invocation_ids
    for host in group.hosts:
        assert SECRET_MARKER not in host.run("journalctl")


def test_rerun_after_failover_keeps_master(group: Group) -> None:
    with group.verify_writes():
        master = crash_master(group)
        group.hosts[0].run("systemctl start kvd")
        assert group.run_playbook("site.yml").changed_counts == UNCHANGED
    assert group.find_master() is master


def test_serial_rerun_after_failover_keeps_master(group: Group) -> None:
    with group.verify_writes():
        master = crash_master(group)
        group.hosts[0].run("systemctl start kvd")
        assert (
            group.run_playbook(TEST_DIRECTORY / "serial.yml").changed_counts
            == UNCHANGED
        )
    assert group.find_master() is master


def test_rerun_starts_stopped_old_master_as_replica(group: Group) -> None:
    with group.verify_writes():
        master = crash_master(group)
        assert group.run_playbook("site.yml").changed_counts == UNCHANGED | {"h1": 1}
    assert group.find_master() is master


def test_with_the_old_master_powered_off_and_then_rebuilt(group: Group) -> None:
    first_host = group.hosts[0]
    with group.verify_writes():
        first_host.power_off()
        master = group.wait_for_new_master(first_host)
        assert group.run_playbook("site.yml", "--limit", "h2,h3").changed_counts == {
            "h2": 0,
            "h3": 0,
        }
        assert group.find_master() is master

        first_host.erase()
        first_host.power_on()
        arguments = read_playbook_arguments("docs/runbooks/no-quorum.md", "site.yml")
        changed_counts = group.run_playbook(*arguments).changed_counts
        assert (changed_counts["h2"], changed_counts["h3"]) == (0, 0)
    assert group.find_master() is master
    assert "sync_member:1" in first_host.run("kvgroup cli INFO replication")
