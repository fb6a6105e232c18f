---
# Each host runs a server and a sentinel. The first is the master of a new group.
kvd:
  hosts:
    kv1: {ansible_host: 192.0.2.11}
    kv2: {ansible_host: 192.0.2.12}
    kv3: {ansible_host: 192.0.2.13}
