"""Each call on a Redis store is one atomic step, and what goes wrong is reported."""

import contextlib
import json
import multiprocessing
import os
import pickle
import random
import re
import shutil
import signal
import subprocess
import time
import traceback
from pathlib import Path

import pytest
import redis
import redis.asyncio
import torch

from tensordict import (
    LazyStackedTensorDictStore,
    NonTensorData,
    TensorDict,
    TensorDictStore,
    lazy_stack,
)
from tensordict._backends.redis import space
from tensordict.backend import DamagedDataError
from tests.backends.servers import Server, free_ports, wait_for
from tests.containers import Inner, Sample, TypedSample, check, ids, lazy, sample
from tests.contract import INDICES

ROWS = ids(4, 3)
KEY = "tensordict:{test}:"
FORK = multiprocessing.get_context("fork")


@pytest.fixture(params=["dense", "lazy"])
def shaped(request):
    """Makes the data for either kind of store."""
    return lazy if request.param == "lazy" else lambda td: td


@contextlib.contextmanager
def running(function, *arguments):
    children = [FORK.Process(target=function, args=(argument,)) for argument in arguments]
    for child in children:
        child.start()
    try:
        yield lambda: any(child.is_alive() for child in children)
    finally:
        for child in children:
            child.join()
    assert [child.exitcode for child in children] == [0] * len(children)


def uniform(number):
    entries = {"a": torch.full((4, 8), number), "n": {"b": torch.full((4,), number)}}
    return TensorDict(entries, [4], tag=["#" * (number % 40) + str(number)] * 4)


def test_no_row_is_torn(store, shaped):
    shared = store.save(shaped(uniform(0)))

    def write(start):
        for number in range(start, 120, 2):
            if number % 3:
                shared[[1, 2]] = uniform(number)[:2]
            else:
                shared.update(uniform(number))

    with running(write, 0, 1) as is_busy:
        while is_busy():
            for row in (shared[[1]][0], shared.clone()[2]):
                assert (row == uniform(int(row["n", "b"]))[0]).all()


def test_no_addition_is_lost(store, shaped):
    shared = store.save(shaped(uniform(0).exclude("tag")))

    def add(kind):
        for _ in range(30):
            (shared if kind else shared[1:]).add_(1)

    with running(add, 0, 1, 1):
        shared[3].add_(1)
    assert shared["n", "b"].tolist() == shared["a"][:, 0].tolist() == [60, 90, 90, 91]


def test_first_writers_do_not_erase_each_other(address):
    def write(row):
        TensorDictStore(batch_size=[4], td_id="new", **address)[row] = sample(ids(4)[row])

    with running(write, *range(4)):
        pass
    check(TensorDictStore(td_id="new", **address), ids(4))


def test_a_call_that_is_sent_twice_takes_effect_once(server, address):
    class Repeating(redis.Redis):
        def execute_command(self, *args, **options):
            super().execute_command(*args, **options)
            return super().execute_command(*args, **options)

    shared = TensorDict(x=torch.zeros(2**15), batch_size=[]).to_store(client=Repeating(**address))
    shared.add_(1).rename_key_("x", "y").add_(1).close()
    assert TensorDictStore.from_store(td_id=shared.td_id, **address)["y"].eq(2).all()


def test_a_second_handle_sees_changes(store, shaped):
    first, second = store.save(shaped(sample(ROWS))), store.open()
    check(second, ROWS)
    first["x"], first["new"] = ROWS.half(), ROWS
    del first["inner"]
    assert second[[0]]["x"].dtype is torch.float16
    assert set(second.keys()) == {"id", "x", "label", "new"}
    first["x"] = ROWS.double()
    second[0] = {"x": 5}
    assert first["x"][0].tolist() == [5, 5, 5]


def test_a_store_that_was_saved_over_with_other_rows(store):
    reader = store.save(sample(ROWS))
    store.save(sample(ROWS[:3]))
    with pytest.raises(IndexError, match="Index it again"):
        reader[1:]
    check(reader[1:], ROWS[1:3])


def test_a_write_to_what_has_just_been_replaced_raises(store):
    first, second = store.save(sample(ROWS)), store.open()

    with pytest.raises(KeyError, match="replaced by another writer"):
        first._modify_("id", lambda _: second.set("id", "text"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda client: client.delete(KEY + "d:x"),
        lambda client: client.set(KEY + "d:x", b"short"),
        lambda client: client.flushall(),
    ],
)
def test_vanished_data_never_reads_as_zeros(server, store, shaped, damage):
    shared = store.save(shaped(sample(ROWS)))
    damage(server.client)
    keys = set(server.client.keys())
    for use in (
        lambda: shared["x"],
        lambda: shared[[1]],
        lambda: shared.update_at_(sample(ROWS[0]), 1),
    ):
        with pytest.raises(DamagedDataError, match="test"):
            use()
    assert set(server.client.keys()) == keys


def test_damaged_descriptions(server, store, shaped):
    rng, client = random.Random(0), server.client
    store.save(shaped(sample(ROWS)))
    dumps = {key: client.dump(key) for key in sorted(client.keys())}
    junk = ["", "[", "{}", "[-1]", "[99999999999]", "null", '"a"', "7", '{"groups": [1]}']
    for key, dump in dumps.items():
        fields = client.hkeys(key) if client.type(key) == b"hash" else []
        if key.endswith((b"__version__", b"__writers__", b"__layout__")):
            continue
        for attempt in range(5):
            if attempt == 0 or client.type(key) == b"set":
                client.delete(key)
            elif fields:
                client.hset(key, rng.choice(fields), rng.choice(junk))
            else:
                client.set(key, rng.choice(junk))
            with contextlib.suppress(DamagedDataError):
                opened = store.open().clone()
                assert torch.equal(opened["x"], sample(ROWS)["x"]) and len(opened.keys()) == 4
            client.restore(key, 0, dump, replace=True)
    for text in ("[", "[]", '{"version": 2}', '{"groups": [1], "trees": [1]}'):
        client.set(KEY + "__layout__", text)
        with pytest.raises(DamagedDataError, match="test"):
            store.open()


def test_the_layout_of_pypi_tensordict(server, store):
    client = server.client
    client.mset({KEY + "__batch_size__": "[2]", KEY + "__device__": "cpu"})
    client.set(KEY + "__tensorclass__", "os.system")

    def put(name, data, **fields):
        client.set(f"{KEY}d:{name}", data)
        client.hset(f"{KEY}m:{name}", mapping=fields)
        client.sadd(KEY + "__keys__", name)

    for name in ("a", "a.b", "n.x"):
        put(name, b"\1\2", shape="[2]", dtype="torch.uint8")
    put("each", json.dumps(["a", "b"]), is_non_tensor=1, encoding="json_array")
    put("set", pickle.dumps({1}), is_non_tensor=1, encoding="pickle")
    with pytest.warns(UserWarning, match="os.system"):
        opened = store.open(cache_metadata=False)
    assert set(opened.keys(True, True)) == {"a", "a.b", ("n", "x")}
    assert opened.get_at("each", 1) == "b" and opened.device == torch.device("cpu")
    with pytest.raises(RuntimeError, match="allow_pickle=True"):
        opened["set"]
    put("late", b"\1\2", shape="[2]", dtype="torch.int8")
    assert opened["late"].tolist() == [1, 2]


def test_a_column_of_strings_stays_a_json_list(server, store):
    shared = store.save(TensorDict(tag=["a", "b", "c"], batch_size=[3]))
    shared[[2, 0]] = {"tag": ["é", "z"]}
    assert json.loads(server.client.get(KEY + "d:tag")) == shared["tag"] == ["z", "b", "é"]


def test_a_dead_server_raises_in_time():
    with Server() as own:
        shared = sample(ROWS).to_store(timeout=0.2, **own.address)
        os.kill(own.process.pid, signal.SIGSTOP)
        with pytest.raises(redis.TimeoutError):
            shared["x"]
        os.kill(own.process.pid, signal.SIGCONT)
        check(shared, ROWS)
        own.process.kill(), own.process.wait()
        with pytest.raises(redis.ConnectionError):
            shared.zero_()
    with pytest.raises(ValueError, match="timeout must be"):
        TensorDictStore(timeout=0, **own.address)


def test_a_lease_holds_writers_off_until_it_runs_out(server, store):
    shared = store.save(sample(ROWS), timeout=0.3)
    server.client.set(KEY + "__lease__", "someone", px=30)
    shared[0] = sample(ROWS[1])
    server.client.set(KEY + "__lease__", "someone")
    with pytest.raises(TimeoutError, match="nothing was done"):
        shared.zero_()
    check(shared[0], ROWS[1])


def test_entries_longer_than_the_server_takes(shaped):
    model = TensorDict(x=ids(9, 50_001), text=NonTensorData("é" * 200_000), batch_size=[9])
    with Server("--proto-max-bulk-len", "1mb") as own:
        shared = shaped(model).to_store(**own.address)
        for td in (shared, model):
            td[1:7] = {"x": -ids(6, 50_001)}
            td[[8, 0]] = {"x": 3}
        again = TensorDictStore.from_store(td_id=shared.td_id, **own.address)
        assert (again == model).all() and (again[[7, 1, 5]] == model[[7, 1, 5]]).all()
        shared.clear()
        assert not own.client.keys("*:d:*")
        zeros = TensorDictStore.from_schema({"x": ([2**21], torch.uint8)}, **own.address)
        assert not zeros["x"].any()


def test_a_full_server_keeps_the_old_data():
    with Server("--maxmemory", "8mb") as own:
        shared = sample(ROWS).to_store(td_id="test", **own.address)
        with pytest.raises(redis.ResponseError):
            TensorDict({key: torch.ones(2**20) for key in "abcd"}).to_store(
                td_id="test", **own.address
            )
        check(shared, ROWS)
        assert not own.client.keys("*upload*")


def test_a_killed_save_leaves_the_old_data_and_the_next_clears_up(server, store, tmp_path):
    store.save(sample(ROWS))
    source = TensorDict(a=torch.ones(2**16), b=torch.ones(2**16)).to_zarr(tmp_path / "z")
    read = source._read_

    def save(_):
        source._read_ = lambda key, index: read(key, index) if key == "a" else os._exit(0)
        store.save(source)

    with running(save, None):
        pass
    assert server.client.keys("*upload*")
    check(store.open(), ROWS)
    store.save(lazy(sample(ROWS + 1)))
    check(store.open(), ROWS + 1)
    assert not server.client.keys("*upload*")

    source._read_ = lambda key, index: (
        server.client.delete("", *server.client.keys("*upload*")),
        read(key, index),
    )[1]
    with pytest.raises(RuntimeError, match="sent ahead is gone"):
        store.save(source)


def test_passwords_pass_through_and_stay_hidden():
    secret = "hunter" + "2"
    with Server("--requirepass", secret, password=secret) as own:
        shared = sample(ROWS).to_store(password=secret, **own.address)
        check(pickle.loads(pickle.dumps(shared)), ROWS)
        shown = repr(shared) + repr(vars(shared)) + repr(shared._address_)
        for options in (
            {"password": secret},
            {"password": secret * 2},
            {"password": secret, "typo": 1},
        ):
            with pytest.raises((KeyError, TypeError, redis.AuthenticationError)) as caught:
                TensorDictStore.from_store(td_id="missing", **options, **own.address)
            shown += "".join(traceback.format_exception(caught.value))
    assert secret not in shown


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs openssl to make a certificate")
def test_tls(tmp_path):
    key, cert, [port] = tmp_path / "key", tmp_path / "cert", free_ports(1)
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    )
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*request.split(), *more], check=True, capture_output=True)
    options = ["--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key]
    access = {"host": "127.0.0.1", "port": port, "ssl": True, "ssl_ca_certs": str(cert)}
    with Server(*options, "--tls-auth-clients", "no"):
        check(sample(ROWS).to_store(**access), ROWS)
        shared = sample(ROWS).to_store(client=redis.Redis(**access))
        check(pickle.loads(pickle.dumps(shared)), ROWS)


@pytest.mark.parametrize(
    "make",
    [
        redis.Redis,
        redis.asyncio.Redis,
        lambda **address: redis.Redis(decode_responses=True, **address),
    ],
)
def test_clients(address, make):
    shared = sample(ROWS).to_store(client=make(**address))
    check(shared, ROWS)
    check(pickle.loads(pickle.dumps(shared)), ROWS)
    check(TensorDictStore.from_store(td_id=shared.td_id, client=make(**address), timeout=9), ROWS)
    with pytest.raises(TypeError, match="client must be"):
        TensorDictStore(client="text")


def test_a_cluster(cluster, shaped):
    for node in cluster:
        node.client.flushall()
    client = redis.RedisCluster(**cluster[1].address)
    for n in range(6):
        options = {"client": client} if n % 2 else cluster[0].address
        shared = shaped(sample(ROWS + n)).to_store(td_id=f"part{n}", **options)
        shared[[0]] = shared[[0]]
        shared["big"] = torch.ones(4, 3, 2**12)
        assert shared["big"].all()
    assert all(node.client.dbsize() for node in cluster)
    parts = [TensorDictStore.from_store(td_id=f"part{n}", **cluster[2].address) for n in range(6)]
    check(lazy_stack(parts)[4, [2, 0]], ROWS[[2, 0]] + 4)
    for part in parts:
        pickle.loads(pickle.dumps(part)).clear_redis()
    assert not any(node.client.dbsize() for node in cluster)


def test_a_store_follows_its_slot(cluster):
    shared = sample(ROWS).to_store(td_id="moving", **cluster[0].address)
    [old] = [node for node in cluster if node.client.keys("*moving*")]
    new = next(node for node in cluster if node is not old)
    slot = old.client.execute_command("CLUSTER", "KEYSLOT", "moving")

    def name(node):
        return node.client.execute_command("CLUSTER", "MYID")

    def move(_):
        time.sleep(0.1)
        old.client.migrate("127.0.0.1", new.address["port"], old.client.keys("*moving*"), 0, 5000)
        for node in (new, *cluster):
            node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", name(new))

    new.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", name(old))
    old.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", name(new))
    with running(move, None):
        shared[0] = sample(ROWS[1])
    wait_for(lambda: new.client.keys("*moving*"))
    check(shared[0], ROWS[1])
    shared.clear_redis()


def test_constructors(server, address):
    made = TensorDictStore.from_dict({"x": ROWS}, batch_dims=1, names=["t"], prefix="p[", **address)
    assert repr(made) == (
        "TensorDictStore(\n    keys=['x'],\n    batch_size=torch.Size([4]),\n    device=None,\n"
        f"    backend='redis',\n    td_id='{made._td_id}')"
    )
    same = {"td_id": made.td_id, "prefix": "p[", **address}
    assert TensorDictStore(**same).names == ["t"]
    with pytest.raises(ValueError, match=r"exists with \[4\]"):
        TensorDictStore(batch_size=[5], **same)
    with pytest.raises(KeyError, match="not a lazy stack"):
        LazyStackedTensorDictStore.from_store(**same)
    with pytest.raises(TypeError, match="typed container"):
        TensorDictStore.from_store(tensorclass_cls="os.system", **same)
    made.rename_key_("x", "y")
    assert (
        type(TensorDictStore.from_store(tensorclass_cls="tests.containers.Inner", **same)) is Inner
    )
    made.clear_redis()
    assert not server.client.keys()
    with pytest.raises(KeyError, match="no data"):
        TensorDictStore.from_store(**same)
    with pytest.raises(TypeError, match="Expected a container"):
        TensorDictStore.from_tensordict({"x": ROWS}, **address)
    with pytest.raises(ValueError, match="td_id must be"):
        TensorDictStore(td_id="", **address)
    made.close()
    assert "<closed>" in repr(made)


def test_clearing(server, store, shaped):
    shared = store.save(shaped(sample(ROWS)))
    shared["inner"].clear_redis()
    assert set(store.open().keys(True)) == {"id", "x", "label", "inner"}
    shared.clear_redis()
    assert not server.client.keys() and shared.is_empty()
    assert pickle.loads(pickle.dumps(shared)).batch_size == ROWS.shape
    shared.update(sample(ROWS))
    check(store.open(), ROWS)


def test_a_typed_buffer_fills_itself(address):
    state = TypedSample.from_tensordict(TensorDictStore(batch_size=[4], **address), check=False)
    state[2] = TypedSample.from_tensordict(sample(ids(4)[3]))
    assert state.id.tolist() == [0, 0, 3, 0] and state["label"] == [None, None, "r3", None]


def ragged():
    members = [TensorDict(x=ids(2, n + 1), text="é" * n, batch_size=[2]) for n in range(3)]
    members[1]["only"] = {"here": torch.ones(2)}
    members[2]["x"] = members[2]["x"].float()
    return lazy_stack(members, 1, stack_dim_name="member")


def alike(stored, model):
    assert (stored.batch_size, stored.names) == (model.batch_size, model.names)
    for found, expected in zip(stored.unbind(1), model.unbind(1), strict=True):
        assert set(found.keys(True)) == set(expected.keys(True)) and (found == expected).all()
        assert found["x"].dtype is expected["x"].dtype


def test_members_may_differ(store):
    shared, model = store.save(ragged()), ragged()
    alike(store.open(), model)
    with pytest.raises(RuntimeError, match="as_padded_tensor"):
        shared["x"]
    assert shared[:, :2].get("x", as_padded_tensor=True).shape == (2, 2, 2)
    for td in (shared, model):
        td[:, 0]["x"] = ids(2, 7)
        td[:, 2]["text"] = "much longer than its slot"
        td[:, 1]["text"] = "fits"
        td[:, 0]["only"] = "not a container"
        td[1, 2].add_(1)
        del td[:, 1]["only"]
        td.names = [None, "renamed"]
    alike(store.open(), model)
    alike(shared[:, [2, 0]], model[:, [2, 0]])
    alike(pickle.loads(pickle.dumps(shared[:, 1:])), model[:, 1:])
    alike(pickle.loads(pickle.dumps(shared)), model)


@pytest.mark.parametrize("dim", [0, 1])
def test_alike_members_read_as_those_that_differ_do(store, dim):
    model = sample(ROWS).exclude("label").set("none", torch.zeros(4, 3, 0)).rename("a", "b")
    shared = store.save(lazy(model, dim).rename_("a", "b"))
    for index in INDICES:
        found, expected = shared[index], model[index]
        assert (found.batch_size, found.names) == (expected.batch_size, expected.names)
        assert (found == expected).all()
    assert type(shared[[2, 0]]) is TensorDict and torch.equal(shared["inner", "y"], ROWS + 0.5)


def test_an_empty_stack(address):
    options = {"count": 3, "inner_batch_size": [], "td_id": "stack", **address}
    shared = LazyStackedTensorDictStore(**options)
    for n in range(3):
        shared[n] = TensorDict(y=ids(n + 1))
    assert LazyStackedTensorDictStore(**options)[2]["y"].tolist() == [0, 1, 2]
    assert "count=3" in repr(shared)
    with pytest.raises(RuntimeError, match="locked"):
        shared.lock_()[0]["new"] = 1
    with pytest.raises(RuntimeError, match="fixed number of members"):
        shared.unlock_().append(TensorDict())
    with pytest.raises(ValueError, match=r"exists with \[3\]"):
        LazyStackedTensorDictStore(**{**options, "count": 4})
    with pytest.raises(ValueError, match="1 to 1000000 members"):
        LazyStackedTensorDictStore(**{**options, "count": 0})
    with pytest.raises(TypeError, match="Expected a lazy stack"):
        LazyStackedTensorDictStore.from_lazy_stack(TensorDict(), **address)


def test_a_stack_of_tensorclasses(store):
    rows = [Sample.from_tensordict(row) for row in sample(ROWS).unbind(0)]
    for row in rows:
        row.inner = Inner(y=row.inner["y"], batch_size=[3])
    LazyStackedTensorDictStore.from_lazy_stack(lazy_stack(rows), **store.address)
    opened = store.open()
    assert (type(opened), type(opened.inner), type(opened[1].inner)) == (Sample, Inner, Inner)
    check(opened, ROWS)


def test_to_local_warns(store, shaped):
    with pytest.warns(DeprecationWarning, match="to_tensordict"):
        local = store.save(shaped(sample(ROWS))).to_local()
    assert type(local) is TensorDict
    check(local, ROWS)


def test_only_a_tensorclass_is_named_where_pypi_tensordict_looks(store, server, shaped):
    for cls in (Sample, TypedSample):
        store.save(cls.from_tensordict(shaped(sample(ROWS))))
        assert server.client.exists(KEY + "__tensorclass__") == (cls is Sample)
        assert type(store.open()) is cls


def test_saving_leaves_the_source_resizable(store):
    store.save(TensorDict(x=(x := torch.ones(2))))
    assert x.resize_(64).shape == (64,)


def test_the_examples_of_the_docs_run(cluster):
    page = (Path(__file__).parents[2] / "docs" / "redis.md").read_text(encoding="utf-8")
    address, *examples = re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    assert address.startswith("server = ")
    names = {"server": cluster[0].address}
    exec("\n".join(examples), names)
    assert names["store"].get("tokens", as_list=True)[0].tolist() == [0, 1, 2, 3]
    names["store"].clear_redis()


def test_offsets_that_lua_would_write_with_an_exponent(address):
    """Redis 7.2 gives 100000000 to a command as 1e+8."""
    schema = {"first": ([], torch.uint8), "x": ([10**4], torch.uint8)}
    shared = TensorDictStore.from_schema(schema, batch_size=[10**4 + 1], **address)
    shared[-1] = 1
    assert (shared[-1] == 1).all() and (shared[-2] == 0).all()


@pytest.mark.parametrize("shards", [None, 2])
def test_a_full_server_can_be_read_and_deleted_from(shards):
    data = TensorDict(x=torch.ones(4, 2**18), y=torch.ones(4), batch_size=[4])
    with Server() as own:
        data.to_store(td_id="full", shards=shards, **own.address)
        own.client.config_set("maxmemory", 2**21)
        shared = TensorDictStore.from_store(td_id="full", **own.address)
        assert (shared == data).all() and shared[[3, 0]]["x"].all()
        with pytest.raises(redis.OutOfMemoryError):
            shared[0] = 2
        del shared["y"]
        assert list(shared.keys()) == ["x"] and shared["x"].eq(1).all()
        shared.clear_redis()
        assert not own.client.keys()


def test_a_sentinel_client_pickles():
    port, watching = free_ports(2)
    watch = f"sentinel monitor main 127.0.0.1 {port} 1\n"
    with Server(port=port), Server("--sentinel", port=watching, configuration=watch):
        client = redis.Sentinel([("127.0.0.1", watching)]).master_for("main", db=1)
        shared = sample(ROWS).to_store(client=client)
        again = pickle.loads(pickle.dumps(shared))
        again[0] = sample(ROWS[1])
        check(shared[0], ROWS[1])
        with pytest.raises(KeyError, match="Sentinel service 'main'"):
            TensorDictStore.from_store(td_id="missing", client=client, timeout=9)


def test_a_long_read_goes_in_rounds_and_is_still_one_step(store, shaped, monkeypatch):
    monkeypatch.setattr(space, "_ONE_STEP_BYTES", 200)
    monkeypatch.setattr(space, "_ROUND_BYTES", 100)
    reader, writer, sizes = store.save(shaped(uniform(1))), store.open(), []
    link = reader._address_.link
    send = link.send_together

    def disturbed(commands):
        replies = send(commands)
        if len(replies[0]) == 3 and replies[0][0] == b"ok":
            sizes.append(sum(map(len, replies[0][2])))
            if disturbs and len(sizes) == 1:
                writer.update_(uniform(2))
        return replies

    monkeypatch.setattr(link, "send_together", disturbed)
    disturbs = False
    assert (reader.clone() == uniform(1)).all() and len(sizes) > 2 and max(sizes) < 200
    disturbs, sizes = True, []
    assert (reader.clone() == uniform(2)).all()


@pytest.mark.parametrize("shape", [(4, 3), (2, 1, 3), (3, 2, 2)], ids=str)
def test_text_of_several_dimensions_is_written_by_row(server, store, shape):
    model = sample(ids(*shape))
    shared = store.save(model)
    layout = server.client.hget(KEY + "__version__", "layout")
    for index in [0, -1, (1, -1), (slice(None), 0), ([1, 0], [0, -1]), (..., slice(1, None))]:
        shared[index] = model[index] = {"label": f"at {index}"[:12]}
        assert json.loads(server.client.get(KEY + "d:label")) == model["label"]
        assert shared[index]["label"] == model[index]["label"]
    assert server.client.hget(KEY + "__version__", "layout") == layout


def test_a_store_that_is_open_for_reading_refuses_writes(store, shaped):
    store.save(shaped(sample(ROWS)))
    reader = pickle.loads(pickle.dumps(store.open(mode="r")))
    for write in (reader.zero_, reader.clear_redis, lambda: reader.set("new", ROWS)):
        with pytest.raises(PermissionError, match="reading only"):
            write()
    check(reader, ROWS)
    with pytest.raises(ValueError, match="mode must be"):
        store.open(mode="w")
