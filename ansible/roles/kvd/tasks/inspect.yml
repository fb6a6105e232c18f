---
- name: Inspect the daemons
  kvd_inspect:
    inventory: "{{ kvd_inventory_json }}"
  register: kvd_host_state
