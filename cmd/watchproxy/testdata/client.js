// Drives a proxy with npm's etcd3. The argument is the proxy's address.
const assert = require('node:assert');
const { once } = require('node:events');
const { Etcd3 } = require('etcd3');

async function main() {
  const client = new Etcd3({ hosts: process.argv[2] });
  const key = (i) => `/node/${i}`;
  const n = 300;

  const all = await client.watch().prefix('/node/').withPreviousKV().create();
  const watchers = await Promise.all(Array.from({ length: n }, (_, i) => client.watch().key(key(i)).create()));
  const own = Promise.all(watchers.map((w) => once(w, 'put')));
  const seen = [];
  all.on('put', (kv) => seen.push(kv.key.toString()));
  const deleted = once(all, 'delete');
  const first = (await client.put('/first').value('')).header.revision;
  for (let i = 0; i < n; i++) {
    await client.put(key(i)).value(`v${i}`);
  }
  (await own).forEach(([kv], i) => assert.equal(kv.value.toString(), `v${i}`));
  await Promise.all(watchers.map((w) => w.cancel()));

  await client.delete().key(key(0));
  assert.equal((await deleted)[1].value.toString(), 'v0');
  assert.deepEqual(seen, Array.from({ length: n }, (_, i) => key(i)));

  const past = client.watch().key(key(7)).startRevision(first).watcher();
  assert.equal((await once(past, 'put'))[0].value.toString(), 'v7');

  const lease = client.lease(10);
  await lease.put('/node/leased').value('');
  await lease.keepaliveOnce();
  const expired = once(all, 'delete');
  await lease.revoke();
  assert.equal((await expired)[0].key.toString(), '/node/leased');
  assert.equal(await client.lock('/lock').do(() => client.get(key(1)).string()), 'v1');

  console.log('passed');
  process.exit(0); // etcd3 keeps a timer after it is closed
}

main().catch((err) => {
  console.error(err);
  process.exit(1);
});
