---
- name: Run the drill on one host
  when: inventory_hostname == kvd_batch[0] and not ansible_check_mode
  block:
    - name: Find this host's address
      ansible.builtin.import_tasks: inspect.yml

    - name: Run kvsentinel drill
      ansible.builtin.command: >-
        {{ kvd_kvgroup_path }} drill {{ kvd_host_state.endpoint if kvd_cluster | bool else '' }}
        {{ '--switch-back' if kvd_switch_back | bool else '' }}
      register: kvd_drill_result
      changed_when: true

    - name: Print the drill's result
      ansible.builtin.debug:
        msg: "{{ kvd_drill_result.stdout }}"
