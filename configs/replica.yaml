# kvd configs/replica.yaml
# A replica of the master in kvd.yaml, on the same machine.

bind: [127.0.0.1, "-::1"]
port: 6380
dbfilename: replica.rdb
appenddirname: replica-log

# A failover rewrites this line.
replicaof: 127.0.0.1 6379
# masterauth: "a long random password"

# Sentinels promote the replica with the lowest value, and never one with 0.
replica-priority: 100
