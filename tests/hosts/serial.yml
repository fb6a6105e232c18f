---
- name: Apply the role to one host after another
  hosts: kvd
  become: true
  gather_facts: false
  serial: 1
  roles: [kvd]
