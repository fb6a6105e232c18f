"""Hosts that the last release's role has provisioned, and the ways to install the playbooks."""

import os
import sys
from pathlib import Path

import lab
from group import SECRET_MARKER, Group, create_sentinel_client, verify_writes

RELEASED_COMMIT = "10b4b85"


def list_client_users(group: Group) -> set[str]:
    command = "kvgroup cli CLIENT LIST; kvgroup sentinel-cli CLIENT LIST"
    words = "".join(host.run(command) for host in group.hosts).split()
    return {word.removeprefix("user=") for word in words if word.startswith("user=")}


def test_upgrade_from_the_released_role_and_back(
    unprovisioned_group: Group, tmp_path: Path
) -> None:
    group = unprovisioned_group
    lab.run_shell(
        f"git archive {RELEASED_COMMIT} ansible packaging | tar -x -C {tmp_path}",
        lab.PROJECT_ROOT,
    )
    old_package = str(lab.build_package("0.1", Path(os.environ["KVD_RELEASED_BIN"])))
    group.variables["kvd_users"] = {"app": f"on >{SECRET_MARKER} ~* +@all"}
    group.ansible_directory = tmp_path / "ansible"
    group.run_playbook("site.yml", kvd_package=old_package)
    group.ansible_directory = lab.ANSIBLE_DIRECTORY

    addresses = [(host.address, 26379) for host in group.hosts]
    app_login = {"username": "app", "password": SECRET_MARKER}
    app_client = create_sentinel_client(
        addresses, "main", app_login, group.client_options
    )
    with group.verify_writes(), verify_writes(app_client):
        group.run_playbook("upgrade.yml")
        group.assert_rerun_changes_nothing()
        # The replicas reconnect, and so log in again.
        group.switch_master_to(group.hosts[0])
        group.switch_master_to(group.hosts[1])
        internal_users = {"kvd-replica", "kvd-sentinel", "kvd-peer"}
        assert internal_users <= list_client_users(group)
        for host in group.hosts:
            assert SECRET_MARKER not in host.run("cat /etc/kvd/*.conf")

        group.run_playbook(
            "upgrade.yml", kvd_package=old_package, kvd_allow_downgrade=True
        )
        assert "0.1.0" in group.hosts[0].run("kvd --version")
        group.run_playbook("upgrade.yml")


def test_collection_and_copied_role(unprovisioned_group: Group, tmp_path: Path) -> None:
    group = unprovisioned_group
    group.run_playbook("site.yml")
    galaxy = f"ANSIBLE_HOME={lab.WORK_DIRECTORY}/ansible LC_ALL=C.UTF-8 {sys.executable} -m ansible galaxy"
    lab.run_shell(
        f"""
        exec </dev/null &>galaxy.log
        cp -a {lab.ANSIBLE_DIRECTORY} copy
        {galaxy} collection build copy
        {galaxy} collection install --offline kvd-kvd-*.tar.gz
        mkdir -p empty project/roles
        mv copy/site.yml project
        mv copy/roles/kvd project/roles
        rm -r copy
        """,
        tmp_path,
    )
    group.ansible_directory = tmp_path / "project"
    group.assert_rerun_changes_nothing()
    group.ansible_directory = tmp_path / "empty"
    group.assert_rerun_changes_nothing("kvd.kvd.site")
    with group.verify_writes():
        group.run_playbook("kvd.kvd.backup")
    assert len(list((lab.WORK_DIRECTORY / "backups").glob("main-*.rdb"))) == 1
