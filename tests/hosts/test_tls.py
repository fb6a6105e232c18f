"""TLS, installation from binaries, a host without a server, and `serial: 1`."""

from pathlib import Path

import lab
from group import Group

CERTIFICATE_SCRIPT = """
    key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30'
    openssl req -x509 $key -keyout ca.key -out ca.crt -subj /CN=ca
    for n in 1 2 3; do
        openssl req -x509 $key -keyout h$n.key -out h$n.crt -subj /CN=h$n -CA ca.crt -CAkey ca.key \\
            -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:10.77.0.1$n
    done
"""


def test_tls_from_binaries(unprovisioned_group: Group, tmp_path: Path) -> None:
    group = unprovisioned_group
    lab.run_shell(CERTIFICATE_SCRIPT, tmp_path)
    group.variables |= {
        "kvd_package": "",
        "kvd_binaries": str(lab.BINARY_DIRECTORY),
        "kvd_servers": ["h1", "h2"],
        "kvd_tls": True,
        "kvd_tls_ca": f"{tmp_path}/ca.crt",
        "kvd_tls_certificate": f"{tmp_path}/{{{{ inventory_hostname }}}}.crt",
        "kvd_tls_key": f"{tmp_path}/{{{{ inventory_hostname }}}}.key",
        "kvd_backup_repository": "/srv/backups",
        "kvd_sentinel_settings": {"http-port": 9380},
    }
    group.client_options |= {
        "ssl": True,
        "ssl_ca_certs": f"{tmp_path}/ca.crt",
        "ssl_certfile": f"{tmp_path}/h1.crt",
        "ssl_keyfile": f"{tmp_path}/h1.key",
    }
    group.run_playbook("site.yml", "--check", "--diff")
    group.hosts[0].run("test ! -e /etc/kvd")
    assert (
        "PRIVATE KEY"
        not in group.run_playbook(
            lab.TEST_DIRECTORY / "serial.yml", "--diff", "-vvv"
        ).output
    )
    group.run_playbook("site.yml")
    assert group.hosts[0].try_run("kvd cli PING").returncode == 3
    assert group.hosts[2].try_run("systemctl is-active kvd").stdout == "inactive\n"

    with group.verify_writes():
        wrong_key = group.try_run_playbook("site.yml", kvd_tls_key=f"{tmp_path}/ca.key")
        assert "failed to validate" in wrong_key.output
        group.run_playbook("backup.yml")
        group.run_playbook("restart.yml")
        assert group.find_master() is group.hosts[1]
        for flags in [(), ("--check",)]:
            assert group.run_playbook("site.yml", *flags).changed_counts == {
                "h1": 0,
                "h2": 0,
                "h3": 0,
            }
