"""Usage: write.py GROUP PASSWORD KEY SENTINEL_HOST:PORT...

Adds 0, 1, ... to the set KEY, and prints the monotonic time of each acknowledgement in milliseconds.
redis-py has its default settings, unless KVD_CLIENT_SETUP is code that defines `master`.
"""

import os
import sys
import time

import redis

group, password, key, *addresses = sys.argv[1:]
if setup_code := os.environ.get("KVD_CLIENT_SETUP"):
    variables = {"redis": redis, "password": password, "sentinel_password": password}
    exec(setup_code, variables)  # noqa: S102 - the code is an example from docs/clients.md
    master = variables["master"]
else:
    endpoints = [
        (host, int(port))
        for host, port in (address.split(":") for address in addresses)
    ]
    sentinels = redis.Sentinel(endpoints, sentinel_kwargs={"password": password})
    master = sentinels.master_for(group, password=password)

number = 0
while True:
    try:
        master.sadd(key, number)
        print(f"{time.monotonic() * 1000:.3f}", flush=True)
        number += 1
    except (redis.ConnectionError, redis.TimeoutError) as error:
        print(error, file=sys.stderr)
    time.sleep(0.005)
