---
kvd_group: main
kvd_package: "{{ playbook_dir }}/../target/debian/kvd_0.2.0_amd64.deb"
# Or keep it in a vault.
kvd_password: "{{ lookup('ansible.builtin.env', 'KVD_PASSWORD') }}"
kvd_settings:
  maxmemory: 1gb
