// Usage: cluster_registers.js ioredis|node-redis PASSWORD HOST:PORT WRITTEN_KEYS READ_KEYS
//
// The same program as cluster_registers.py. The library has its default settings.

import { setTimeout as sleep } from "node:timers/promises";

const [library, password, address, ...keyLists] = process.argv.slice(2);
const [writtenKeys, readKeys] = keyLists.map((keys) => keys.split(","));
const logError = (error) => console.error(String(error));
const getTime = () => String(process.hrtime.bigint() / 1000n);

async function connect() {
  if (library === "ioredis") {
    const { Cluster } = await import("ioredis");
    return new Cluster([address], { redisOptions: { password } }).on("error", logError);
  }
  const { createCluster } = await import("redis");
  const rootNodes = [{ url: `redis://${address}` }];
  return createCluster({ rootNodes, defaults: { password } }).on("error", logError).connect();
}

const cluster = await connect();

async function writeRegister(key, value) {
  const start = getTime();
  console.log("invoke", key, value, start);
  const oldValue = await cluster.set(key, value, library === "ioredis" ? "GET" : { GET: true });
  console.log("write", key, value, start, getTime());
  console.log("read", key, oldValue ?? "0", start, getTime());
}

async function readRegister(key) {
  const start = getTime();
  const value = await cluster.get(key);
  console.log("read", key, value ?? "0", start, getTime());
}

for (let index = 0; ; index++, await sleep(5)) {
  try {
    await writeRegister(writtenKeys[index % writtenKeys.length], String(index + 1));
    await readRegister(readKeys[index % readKeys.length]);
  } catch (error) {
    logError(error);
  }
}
