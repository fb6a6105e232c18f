---
- name: Wait until the server is in sync
  kvd_operate:
    inventory: "{{ kvd_inventory_json }}"
    operation: wait_for_sync
