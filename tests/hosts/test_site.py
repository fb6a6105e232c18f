"""The loss of a site, and the way back."""

from functools import partial

from group import Group, run_writer
from lab import Host, wait_until
from manual import read_playbook_arguments, run_host_command

PAGE = "docs/runbooks/losing-a-site.md"


def list_active_sentinels(group: Group) -> list[str]:
    command = "systemctl is-active kvsentinel"
    return [host.name for host in group.hosts if host.try_run(command).returncode == 0]


def test_losing_a_site(unprovisioned_group: Group, all_hosts: list[Host]) -> None:
    group, first_site, second_site = unprovisioned_group, all_hosts[:3], all_hosts[3:]
    first_names, second_names = ["h1", "h2", "h3"], ["h4", "h5", "h6"]
    run_step = partial(run_host_command, all_hosts, PAGE)
    for host in second_site:
        host.power_on()
    group.hosts = all_hosts
    group.variables |= {
        "kvd_servers": ["h1", "h2", "h3", "h4", "h5"],
        "kvd_remote_hosts": second_names,
    }
    group.run_playbook("site.yml")
    assert list_active_sentinels(group) == first_names

    with run_writer(group.create_client()) as writer:
        replicated_writes = set(writer.acknowledged)
        group.create_client().set("marker", "1")
        for host in second_site[:2]:
            wait_until("the second site", partial(has_marker, host))
        for host in first_site:
            host.power_off()

        for host in second_site:
            host.run("systemctl enable --now kvsentinel")
        assert "MAY BE MISSING" in run_step("kvgroup promote-site .* --dry-run")
        run_step(r"kvgroup promote-site --server \S+")
        writer.wait_for_writes()
        first_promoted_index = len(writer.acknowledged)

        # With the old inventory, a run would stop the second site's sentinels.
        arguments = read_playbook_arguments(PAGE, "site.yml --limit .*")
        assert "but is the master" in group.try_run_playbook(*arguments).output
        group.variables["kvd_remote_hosts"] = first_names
        group.run_playbook(*arguments)

        for host in first_site:
            host.power_on()
        group.variables["kvd_remote_hosts"] = []
        group.run_playbook(*read_playbook_arguments(PAGE, "site.yml"))
        run_step("kvgroup failover .*")
        group.variables["kvd_remote_hosts"] = second_names
        group.run_playbook(*read_playbook_arguments(PAGE, "site.yml"))
        group.assert_rerun_changes_nothing()

    # Only what the second site had not received may be lost.
    safe_writes = replicated_writes | set(writer.acknowledged[first_promoted_index:])
    assert not safe_writes & set(writer.list_lost_writes())
    assert group.find_master() is first_site[0]
    assert list_active_sentinels(group) == first_names
    assert "replica_asynchronous:1" in second_site[0].run(
        "kvgroup cli INFO replication"
    )


def has_marker(host: Host) -> bool:
    return host.try_run("kvgroup cli GET marker").stdout == "1\n"
