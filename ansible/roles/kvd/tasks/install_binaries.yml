---
- name: Copy the binaries
  ansible.builtin.copy:
    src: "{{ kvd_binaries }}/{{ item }}"
    dest: /usr/bin/{{ item }}
    owner: root
    group: root
    mode: "0755"
    validate: sh -c 'chmod u+x "$0" && "$0" --version' %s
  loop: [kvd, kvsentinel]
  register: kvd_install_result

- name: Copy the systemd units
  ansible.builtin.copy:
    src: "{{ item }}.service"
    dest: /usr/lib/systemd/system/{{ item }}.service
    owner: root
    group: root
    mode: "0644"
  loop: [kvd, kvsentinel]
