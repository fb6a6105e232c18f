---
# Unlike site.yml, this installs on one host at a time, so a bad release reaches only one replica.
- name: Find the master
  hosts: kvd
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Inspect the hosts
      ansible.builtin.import_role:
        name: kvd
        tasks_from: inspect

    - name: Group the hosts by role
      ansible.builtin.group_by:
        key: "{{ 'kvd_upgrade_masters' if kvd_host_state.kvd.is_master else 'kvd_upgrade_others' }}"
      changed_when: false

- name: Upgrade one host at a time, and the master last
  hosts: kvd_upgrade_others:kvd_upgrade_masters
  become: true
  gather_facts: false
  serial: 1
  any_errors_fatal: true
  tasks:
    - name: Require a healthy group
      ansible.builtin.import_role:
        name: kvd
        tasks_from: wait_for_health

    - name: Install and restart
      ansible.builtin.import_role:
        name: kvd

- name: Complete the changes that need every host
  hosts: kvd
  become: true
  gather_facts: false
  roles: [kvd]
