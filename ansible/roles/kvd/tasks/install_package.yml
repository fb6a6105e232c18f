---
- name: Copy the package
  ansible.builtin.copy:
    src: "{{ kvd_package }}"
    dest: /var/cache/kvd.{{ 'rpm' if kvd_package.endswith('.rpm') else 'deb' }}
    owner: root
    group: root
    mode: "0644"
  register: kvd_package_copy_result

- name: Install the package
  when: not (ansible_check_mode and kvd_package_copy_result is changed)
  block:
    - name: Install the Debian package
      ansible.builtin.apt:
        deb: /var/cache/kvd.deb
        allow_downgrade: "{{ kvd_allow_downgrade }}"
      when: not kvd_package.endswith('.rpm') and (kvd_package_copy_result is changed or not kvd_host_state.is_package_installed)

    - name: Install the RPM
      ansible.builtin.dnf:
        name: /var/cache/kvd.rpm
        allow_downgrade: "{{ kvd_allow_downgrade }}"
        # As for the Debian package, the controller's copy is trusted.
        disable_gpg_check: true
      when: kvd_package.endswith('.rpm')
