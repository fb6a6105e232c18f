"""Changes that restart the daemons, or the hosts."""

import lab
from group import SECRET_MARKER, Group, verify_writes
from manual import read_playbook_arguments

VERSION_COMMAND = "dpkg-query --show --showformat '${Version}' kvd"


def get_restart_order(group: Group) -> list[str]:
    start_time_command = (
        "systemctl show --value --property ExecMainStartTimestampMonotonic kvd"
    )
    hosts = sorted(group.hosts, key=lambda host: int(host.run(start_time_command)))
    return [host.name for host in hosts]


def test_live_changes_cause_no_restart_and_no_client_error(group: Group) -> None:
    query = """
        kvgroup cli CONFIG GET maxmemory save client-output-buffer-limit | sort
        kvgroup cli ACL LIST | sort; kvgroup sentinel-cli ACL LIST | sort
        kvgroup sentinel-cli SENTINEL MASTER main | grep -A1 -x -e failover-timeout -e quorum
    """
    invocation_ids = group.get_invocation_ids()
    initial_values = [host.run(query) for host in group.hosts]
    changes: dict[str, object] = {
        "kvd_settings": {
            "sync-timeout": 3000,
            "maxmemory": "64mb",
            "save": ["900 1", "60 5000"],
            "client-output-buffer-limit": "pubsub 64mb 16mb 60",
        },
        "kvd_group_settings": {
            "down-after-milliseconds": 5000,
            "failover-timeout": 60000,
        },
        "kvd_quorum": 1,
        "kvd_users": {"reader": [True, f">{SECRET_MARKER}", "~*", "+@read"]},
        "kvd_user_passwords": {"monitoring": f"monitoring {SECRET_MARKER}"},
    }
    with verify_writes(group.create_client(**group.read_app_login())) as writer:
        result = group.run_playbook("site.yml", "--check", "--diff", **changes)
        assert "+maxmemory 64mb" in result.output and "Restart h" not in result.output
        assert [host.run(query) for host in group.hosts] == initial_values

        group.run_playbook("site.yml", "--diff", "-vvv", **changes)
        for host in group.hosts:
            values = host.run(query)
            for expected in ["67108864", "900 1 60 5000", "60000", "quorum\n1"]:
                assert f"{expected}\n" in values
            assert "user reader on" in values
            assert values.count("user monitoring on") == 2

        # What the inventory no longer has returns to its default.
        group.run_playbook("site.yml")
        assert [host.run(query) for host in group.hosts] == initial_values
    assert writer.errors == []
    assert group.get_invocation_ids() == invocation_ids


def test_changed_setting_restarts_master_last(group: Group) -> None:
    group.switch_master_to(group.hosts[1])
    group.variables["kvd_settings"] = {"sync-timeout": 3000, "tcp-backlog": 64}
    initial_state = group.get_invocation_ids()
    result = group.run_playbook("site.yml", "--check", "--diff")
    assert "+tcp-backlog 64" in result.output
    assert result.changed_counts == {"h1": 2, "h2": 2, "h3": 2}
    assert group.get_invocation_ids() == initial_state

    with group.verify_writes():
        group.run_playbook("site.yml", kvd_switch_back=True)
    assert get_restart_order(group) == ["h1", "h3", "h2"]
    assert group.find_master() is group.hosts[1]
    for host in group.hosts:
        assert host.run("kvgroup cli CONFIG GET tcp-backlog") == "tcp-backlog\n64\n"


def test_restart_is_deferred_while_group_is_degraded(group: Group) -> None:
    group.variables["kvd_settings"] = {"sync-timeout": 3000, "tcp-backlog": 128}
    group.hosts[2].run("systemctl stop kvd")
    initial_state = group.get_invocation_ids()
    assert (
        group.try_run_playbook(
            "site.yml", "--limit", "h1,h2", kvd_wait_seconds=2
        ).exit_code
        != 0
    )
    assert group.get_invocation_ids() == initial_state

    with group.verify_writes():
        group.run_playbook("site.yml")
    for host in group.hosts:
        assert host.run("kvgroup cli CONFIG GET tcp-backlog") == "tcp-backlog\n128\n"


def test_invalid_variables_change_nothing(group: Group) -> None:
    state_command = (
        "cat /etc/kvd/*; systemctl show --property InvocationID kvd kvsentinel"
    )
    initial_state = group.hosts[0].run(state_command)
    cases: list[tuple[dict[str, object], str]] = [
        ({"kvd_settings": {"maxmemory": "invalid"}}, "failed to validate"),
        ({"kvd_settings": {"replicaof": "10.77.0.12 6379"}}, "manages replicaof"),
        ({"kvd_password": f"another {SECRET_MARKER}"}, "WRONGPASS"),
        ({"kvd_password": f"{SECRET_MARKER}\n"}, "one line"),
        ({"kvd_settings": {"maxmemory": "1gb\nport 1"}}, "one line"),
        ({"kvd_data_directory": "/srv/other"}, "the data is in /var/lib/kvd"),
        ({"kvd_port": 6380}, "Cannot connect to a running daemon"),
        ({"kvd_group": "other"}, "cannot be renamed"),
        ({"kvd_quorum": 3}, "To survive a host failure"),
    ]
    for overrides, expected_error in cases:
        result = group.try_run_playbook(
            "site.yml", "--limit", "h1", "--diff", "-vvv", **overrides
        )
        assert result.exit_code != 0 and expected_error in result.output
        assert group.hosts[0].run(state_command) == initial_state


def test_rolling_restart(group: Group) -> None:
    initial_state = group.get_invocation_ids()
    with group.verify_writes():
        group.run_playbook("restart.yml")
    assert get_restart_order(group) == ["h2", "h3", "h1"]
    assert not set("".join(initial_state).split()) & set(
        "".join(group.get_invocation_ids()).split()
    )


def test_upgrade_and_the_way_back(group: Group) -> None:
    group.switch_master_to(group.hosts[1])
    page = "docs/runbooks/upgrade.md"
    with group.verify_writes():
        group.run_playbook(
            *read_playbook_arguments(page, "upgrade.yml"),
            kvd_package=str(lab.build_package("1.1")),
        )
        assert get_restart_order(group) == ["h1", "h3", "h2"]
        assert [host.run(VERSION_COMMAND) for host in group.hosts] == ["1.1"] * 3
        assert group.try_run_playbook("upgrade.yml").exit_code != 0
        group.run_playbook(*read_playbook_arguments(page, "site.yml --limit .*"))
        assert [host.run(VERSION_COMMAND) for host in group.hosts] == [
            "1.1",
            "1.0",
            "1.1",
        ]
        group.run_playbook(*read_playbook_arguments(page, "upgrade.yml -e .*"))
    assert [host.run(VERSION_COMMAND) for host in group.hosts] == ["1.0"] * 3


def test_each_host_reboots_as_master(group: Group) -> None:
    with group.verify_writes():
        for host in group.hosts:
            group.switch_master_to(host)
            host.reboot()
        assert group.run_playbook("site.yml").changed_counts == {
            "h1": 0,
            "h2": 0,
            "h3": 0,
        }
