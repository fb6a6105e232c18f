# A template for follow-masters, which replaces each @GROUP@ with the address of that group's master.
shards:
  listen: 127.0.0.1:22121
  redis: true
  # Clients authenticate with this password, and twemproxy uses it for the servers.
  redis_auth: change-me
  hash: fnv1a_64
  hash_tag: "{}"
  distribution: ketama
  # Ejecting a shard would send its keys to another.
  auto_eject_hosts: false
  timeout: 2000
  # Keys are hashed to the name at the end of each line, so they do not move when an address changes.
  servers:
    - @shard1@:1 shard1
    - @shard2@:1 shard2
