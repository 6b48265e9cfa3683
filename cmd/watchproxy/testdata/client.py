"""Uses etcd's JSON gateway at host:port through etcd3gw, OpenStack's client."""
import sys

from etcd3gw.client import Etcd3Client

host, port = sys.argv[1].split(":")
etcd = Etcd3Client(host=host, port=int(port), api_path="/v3/")

assert etcd.status()["version"].startswith("3.")
assert len(etcd.members()) == 1
assert etcd.create("/k", "one")
assert not etcd.create("/k", "again")
assert etcd.replace("/k", "one", "two")
assert etcd.get("/k") == [b"two"]

events, cancel = etcd.watch("/k", start_revision=1)
assert next(events)["kv"]["value"] == b"one"
assert next(events)["kv"]["value"] == b"two"
lease = etcd.lease(ttl=60)
etcd.put("/k", "three", lease=lease)
assert next(events)["kv"]["value"] == b"three"
assert lease.refresh() == 60
lease.revoke()
assert next(events)["type"] == "DELETE"
cancel()

with etcd.lock("lock", ttl=60) as lock:
    assert lock.is_acquired()

print("passed")
