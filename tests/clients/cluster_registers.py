"""Usage: cluster_registers.py PASSWORD HOST:PORT WRITTEN_KEYS READ_KEYS

Writes 1, 2, ... to WRITTEN_KEYS in turn, and reads READ_KEYS in turn. Both are comma-separated lists.
redis-py has its default settings. Each event is a line, with microseconds of the monotonic clock:

    invoke KEY VALUE START
    write KEY VALUE START END
    read KEY VALUE START END
"""

import itertools
import sys
import time

import redis

password, address, written_keys, read_keys = sys.argv[1:]
host, port = address.split(":")
cluster = redis.RedisCluster(host, int(port), password=password)


def get_time():
    return time.monotonic_ns() // 1000


def write_register(key, value):
    start = get_time()
    print("invoke", key, value, start, flush=True)
    old_value = cluster.set(key, value, get=True)
    print("write", key, value, start, get_time(), flush=True)
    print("read", key, int(old_value or 0), start, get_time(), flush=True)


def read_register(key):
    start = get_time()
    value = cluster.get(key)
    print("read", key, int(value or 0), start, get_time(), flush=True)


key_cycles = (itertools.cycle(keys.split(",")) for keys in (written_keys, read_keys))
for number, written_key, read_key in zip(itertools.count(1), *key_cycles):
    try:
        write_register(written_key, number)
        read_register(read_key)
    except (redis.RedisError, redis.exceptions.RedisClusterException) as error:
        print(repr(error), file=sys.stderr)
    time.sleep(0.005)
