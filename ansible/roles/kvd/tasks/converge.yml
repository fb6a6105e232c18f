---
- name: Take the sentinels of the remote site out of the group
  when: inventory_hostname in kvd_remote_hosts and kvd_host_state.kvsentinel.is_in_group
  block:
    - name: Stop a sentinel of the remote site
      kvd_operate:
        inventory: "{{ kvd_inventory_json }}"
        operation: deactivate_sentinel
      throttle: 1

    - name: Point that sentinel at its own site
      kvd_configure:
        inventory: "{{ kvd_inventory_json }}"

- name: Wait until the group is protected and healthy
  kvd_operate:
    inventory: "{{ kvd_inventory_json }}"
    operation: converge

# Each task requires that the previous one has succeeded on every host.
- name: Change the passwords with which nodes log in
  when: kvd_configure_result.is_rotating and kvd_is_whole_group and not ansible_check_mode
  block:
    - name: Log in with the new passwords
      kvd_configure:
        inventory: "{{ kvd_inventory_json }}"
        step: switch

    - name: Remove the old passwords
      kvd_configure:
        inventory: "{{ kvd_inventory_json }}"
        step: retire

    - name: Require a healthy group with the new passwords
      kvd_operate:
        inventory: "{{ kvd_inventory_json }}"
        operation: converge
