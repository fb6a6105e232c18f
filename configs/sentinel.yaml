# kvsentinel configs/sentinel.yaml
# Run three, on separate machines, each with its own copy of this file.

# To accept remote connections, add this host's address and set a password.
bind: [127.0.0.1, "-::1"]
port: 26379
# requirepass: "another long random password"

groups:
  mymaster:
    # Replicas and the other sentinels are discovered. A failover rewrites this line.
    master: 127.0.0.1 6379
    # How many sentinels must consider the master down.
    quorum: 2
    # The default is 1000 in a protected group, and otherwise 30000.
    # down-after-milliseconds: 2000
    failover-timeout: 10000
    # auth-pass: "a long random password"
