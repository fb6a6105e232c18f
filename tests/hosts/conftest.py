from collections.abc import Iterator

import lab
import pytest
from group import Group
from lab import Host


@pytest.fixture(scope="session")
def all_hosts() -> list[Host]:
    lab.prepare_environment()
    return [Host(number) for number in range(1, 7)]


@pytest.fixture(scope="module")
def unprovisioned_group(all_hosts: list[Host]) -> Iterator[Group]:
    """Three hosts with nothing installed, which the tests of one file share."""
    for host in all_hosts[:3]:
        host.power_on()
    yield Group(all_hosts[:3])
    for host in all_hosts:
        host.erase()


@pytest.fixture(scope="module")
def provisioned_group(unprovisioned_group: Group) -> Group:
    unprovisioned_group.run_playbook("site.yml", "--diff", "-vvv")
    assert unprovisioned_group.find_master() is unprovisioned_group.hosts[0]
    return unprovisioned_group


@pytest.fixture
def group(provisioned_group: Group) -> Group:
    """A healthy group whose master is its first host."""
    provisioned_group.switch_master_to(provisioned_group.hosts[0])
    return provisioned_group


@pytest.fixture(autouse=True)
def print_host_logs(all_hosts: list[Host]) -> Iterator[None]:
    """pytest shows the output if the test has failed."""
    yield
    command = "kvgroup status || true; journalctl -u 'kv*' -n 60 -o cat"
    for host in all_hosts:
        if host.process:
            print(f"--- {host.name}\n{host.try_run(command).stdout}")
