---
- name: Replace a daemon on {{ kvd_current_host }}
  kvd_migrate:
    inventory: "{{ kvd_inventory_json }}"
    units: "{{ kvd_redis_units }}"
    operation: "{{ kvd_operation }}"
  when: inventory_hostname == kvd_current_host and kvd_applies
  any_errors_fatal: true
