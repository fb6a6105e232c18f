---
galaxy_info:
  author: The kvd contributors
  description: A protected group of kvd servers and kvsentinels, or a cluster
  license: MIT
  min_ansible_version: "2.19"
  platforms:
    - name: Debian
      versions: [bookworm, trixie]
