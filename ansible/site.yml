---
- name: Set up the group, or bring it up to date
  hosts: kvd
  become: true
  gather_facts: false
  roles: [kvd]
