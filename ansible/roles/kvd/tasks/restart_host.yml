---
- name: Restart {{ kvd_current_host }}
  kvd_operate:
    inventory: "{{ kvd_inventory_json }}"
    operation: restart
    programs: "{{ kvd_pending_programs }}"
  when: inventory_hostname == kvd_current_host
  any_errors_fatal: true
