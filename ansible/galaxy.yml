---
namespace: kvd
name: kvd
version: 0.2.0
readme: README.md
description: Set up and operate kvd groups and clusters
authors: [The kvd contributors]
license: [MIT]
tags: [database, linux]
build_ignore: [.ansible, .ansible-lint, .gitignore, ansible.cfg, backups, inventory, tls, "*.tar.gz"]
