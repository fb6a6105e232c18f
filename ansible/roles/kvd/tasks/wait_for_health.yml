---
- name: Wait until the group is protected and healthy
  kvd_operate:
    inventory: "{{ kvd_inventory_json }}"
    operation: wait_for_health
