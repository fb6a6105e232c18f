---
- name: Measure a switchover with a writing client
  hosts: kvd
  become: true
  gather_facts: false
  tasks:
    - name: Run the drill
      ansible.builtin.import_role:
        name: kvd
        tasks_from: drill
