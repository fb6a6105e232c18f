// Usage: write.js ioredis|node-redis GROUP PASSWORD KEY SENTINEL_HOST:PORT...
//
// Adds 0, 1, ... to the set KEY, and prints the monotonic time of each acknowledgement in milliseconds.
// The library has its default settings, unless KVD_CLIENT_SETUP is code that defines `master`.

import { setTimeout as sleep } from "node:timers/promises";

const [library, name, password, key, ...addresses] = process.argv.slice(2);
const sentinels = addresses.map((address) => {
  const [host, port] = address.split(":");
  return { host, port: Number(port) };
});
const { Redis, createSentinel } = await import(library === "ioredis" ? "ioredis" : "redis");
const logError = (error) => console.error(String(error));

async function connect() {
  const setupCode = process.env.KVD_CLIENT_SETUP;
  if (setupCode) {
    const variables = { Redis, createSentinel, password, sentinelPassword: password };
    const runSetup = new connect.constructor(...Object.keys(variables), `${setupCode}\nreturn master;`);
    return runSetup(...Object.values(variables));
  }
  if (library === "ioredis") {
    return new Redis({ sentinels, name, password, sentinelPassword: password }).on("error", logError);
  }
  const options = { nodeClientOptions: { password }, sentinelClientOptions: { password } };
  return createSentinel({ name, sentinelRootNodes: sentinels, ...options }).on("error", logError).connect();
}

const master = await connect();
for (let number = 0; ; await sleep(5)) {
  try {
    await (library === "ioredis" ? master.sadd(key, number) : master.sAdd(key, String(number)));
    console.log(performance.now().toFixed(3));
    number++;
  } catch (error) {
    logError(error);
  }
}
