# kvd configs/kvd.yaml
# A master. docs/configuration.md lists every setting.

# To accept remote clients, add this host's address and set a password.
bind: [127.0.0.1, "-::1"]
port: 6379
# requirepass: "a long random password"
# After a failover this server may be a replica, which needs the password too.
# masterauth: "a long random password"

# Take a snapshot after an hour with 1 change, or five minutes with 100 changes.
dir: .
dbfilename: dump.rdb
save:
  - 3600 1
  - 300 100

# Every write goes to the AOF. With "always", the last second also survives a power failure.
appendfsync: everysec

# Reject writes at the memory limit. For a cache, use allkeys-lru.
maxmemory: 1gb
maxmemory-policy: noeviction

# A replica that is less than this far behind resumes without a full sync.
repl-backlog-size: 64mb
