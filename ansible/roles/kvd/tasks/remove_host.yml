---
- name: Check that the old host is in a group
  ansible.builtin.assert:
    that: kvd_old_node in groups['kvd']
    fail_msg: kvd_old_node is {{ kvd_old_node }}, which is not in the inventory group kvd.
    quiet: true

- name: Skip the hosts of other groups
  ansible.builtin.meta: end_host
  when: kvd_old_node not in kvd_hosts

- name: Check that enough hosts remain
  ansible.builtin.assert:
    that:
      - kvd_servers | reject('in', [kvd_old_node] + kvd_remote_hosts) | length >= (3 if kvd_cluster | bool else 2)
      - kvd_cluster | bool or kvd_sentinels | reject('in', [kvd_old_node] + kvd_remote_hosts) | length >= 3
    fail_msg: Without kvd_old_node, a group must have 2 servers and 3 sentinels, and a cluster 3 servers.
    quiet: true

- name: Wait until the remaining servers are in sync
  ansible.builtin.import_tasks: wait_for_sync.yml
  when: not kvd_cluster | bool

- name: Remove the old host, from one other host
  when: inventory_hostname == kvd_batch[0]
  block:
    - name: Remove the old host from the cluster
      kvd_cluster:
        inventory: "{{ kvd_inventory_json }}"
        operation: remove_nodes
        nodes: ["{{ kvd_old_node }}"]
      when: kvd_cluster | bool

    - name: Stop the old host's daemons, if it is reachable
      kvd_operate:
        inventory: "{{ kvd_inventory_json }}"
        operation: stop
      vars:
        kvd_target_host: "{{ kvd_old_node }}"
      delegate_to: "{{ kvd_old_node }}"
      ignore_unreachable: true
      any_errors_fatal: false

    - name: Remove the old host from the sentinels
      kvd_operate:
        inventory: "{{ kvd_inventory_json }}"
        operation: forget
        old_node: "{{ kvd_old_node }}"
      when: not kvd_cluster | bool

- name: Remove the old host from kvgroup, and wait for the group
  kvd_operate:
    inventory: "{{ kvd_inventory_json }}"
    operation: update_tools
    old_node: "{{ kvd_old_node }}"
