---
# Several hosts of the inventory may be one machine, with one package database.
- name: Install the binaries
  ansible.builtin.include_tasks: "{{ 'install_package.yml' if kvd_package else 'install_binaries.yml' }}"
  when: >-
    ansible_host not in ansible_play_batch[:ansible_play_batch.index(inventory_hostname)]
    | map('extract', hostvars) | selectattr('ansible_host', 'defined') | map(attribute='ansible_host')

- name: Copy the modules
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /usr/local/lib/kvd{{ kvd_suffix }}/
    owner: root
    group: root
    mode: "0755"
    directory_mode: "0755"
  loop: "{{ kvd_modules | selectattr('src', 'defined') | map(attribute='src') }}"
  register: kvd_module_copy_result
