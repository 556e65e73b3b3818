"""One store over the three nodes of a real cluster."""

import itertools
import os
import pickle
import threading

import pytest
import redis
import torch
from torch.utils.data import DataLoader

from tensordict import NonTensorData, TensorDict, TensorDictStore
from tensordict._backends.redis import scripts
from tensordict._backends.redis.space import Space
from tensordict.backend import DamagedDataError
from tests.backends.conftest import Child, Store
from tests.backends.servers import move_slot
from tests.containers import Sample, check, ids, lazy, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

ROWS = ids(7, 3)


@pytest.fixture
def spread(cluster):
    for node in cluster:
        node.client.flushall()
    return Store(cluster[1].address, shards=3)


def numbered(number, rows=()):
    entries = {"a": torch.full((*rows, 8), number), "n": {"b": torch.full(rows, number)}}
    return TensorDict(entries, rows, tag="#" * (number % 40) + str(number))


def is_whole(rows):
    return all((row == numbered(int(row["n", "b"]))).all() for row in rows)


def test_each_node_holds_a_third(cluster, spread):
    schema = {"x": ([1000], torch.uint8)}
    made = TensorDict.from_schema(
        schema, batch_size=[300], storage="redis", shards=3, **spread.address
    )
    made[[299, 0, 150]] = 1
    for node in cluster:
        assert [node.client.strlen(key) for key in node.client.keys("*d:x")] == [100_000]
    opened = TensorDictStore.from_store(
        td_id="test", client=redis.RedisCluster(**cluster[2].address)
    )
    assert opened["x"][:, 0].nonzero().ravel().tolist() == [0, 150, 299]
    pickle.loads(pickle.dumps(opened)).clear_redis()
    assert not any(node.client.dbsize() for node in cluster)


def test_a_batch_is_one_trip_to_each_node_side_by_side(spread, monkeypatch):
    shared, events = spread.save(sample(ROWS)), []
    for name in ("send_packed_command", "read_response"):

        def noting(self, *args, name=name, call=getattr(redis.Connection, name), **options):  # noqa: B008
            events.append((name, self.port))
            return call(self, *args, **options)

        monkeypatch.setattr(redis.Connection, name, noting)
    batch = shared[[6, 0, 3, 0]]
    assert [name for name, _ in events] == ["send_packed_command"] * 3 + ["read_response"] * 3
    assert len({port for _, port in events}) == 3
    check(batch, ROWS[[6, 0, 3, 0]])


def test_classes_stacks_and_values(spread, capsys):
    data = sample(ROWS).set("pair", NonTensorData((1, 2))).set("none", torch.zeros(7, 3, 0))
    shared = spread.save(lazy(data), progress=True)
    assert "100%" in capsys.readouterr().err and type(shared) is TensorDictStore
    assert (shared[[6]] == data[[6]]).all()
    shared[5] = data[5] = {"pair": NonTensorData({3})}
    assert (spread.open() == data).all() and (shared[4:] == data[4:]).all()
    spread.save(Sample.from_tensordict(sample(ROWS)))
    assert type(spread.open()) is Sample
    batches = DataLoader(spread.open(), 4, num_workers=1, multiprocessing_context="fork")
    check(torch.cat(list(batches)), ROWS)


def test_an_empty_store_fills_itself_and_survives_clearing(spread):
    first, second = (TensorDictStore(batch_size=[7], shards=3, **spread.address) for _ in range(2))
    for _ in range(2):
        first[6], second[0] = numbered(6), numbered(1)
        assert TensorDictStore(**spread.address)["n", "b"].tolist() == [1, 0, 0, 0, 0, 0, 6]
        first.clear_redis()


def test_bad_arguments_change_nothing(cluster, spread):
    shared = spread.save(sample(ROWS))
    keys = [node.client.dbsize() for node in cluster]
    for shards in (0, 1.5, True, 10**6):
        with pytest.raises(ValueError, match="shards must be an int from 1 to 1024"):
            sample(ROWS).to_store(shards=shards, **spread.address)
    for data in (sample(ROWS[:2]), TensorDict(x=1)):
        with pytest.raises(ValueError, match="3 shards needs a row"):
            spread.save(data)
    with pytest.raises(TypeError, match="'bad'"):
        spread.save(sample(ROWS).set("bad", NonTensorData(lambda: 0)))
    with pytest.raises(ValueError, match="braces in prefix"):
        sample(ROWS).to_store(shards=3, prefix="{one}", **cluster[0].address)
    with pytest.raises(ValueError, match=r"Expected 2 shards.*exists with 3"):
        TensorDictStore(shards=2, **spread.address)
    with pytest.raises(ValueError, match=r"7 rows.*cannot become \[\]"):
        shared.batch_size = []
    check(shared, ROWS)
    assert [node.client.dbsize() for node in cluster] == keys


def test_a_save_waits_for_the_lease_of_a_dead_writer(server, store):
    server.client.set("tensordict:{test}:__lease__", "someone", px=300)
    check(store.save(sample(ROWS), shards=2), ROWS)


def test_a_lost_shard_is_named(cluster, spread):
    shared = spread.save(sample(ROWS))
    next(node for node in cluster if not node.client.keys("*{test}*")).client.flushall()
    for use in (shared.clone, spread.open):
        with pytest.raises(DamagedDataError, match=r"shard \d of the store 'test'"):
            use()


def test_no_addition_is_lost_or_made_twice(spread):
    shared = spread.save(TensorDict(x=torch.zeros(7), batch_size=[7]))

    def add(rows):
        for _ in range(15):
            (shared if rows is None else shared[rows]).add_(1)

    with Child(add) as first, Child(add) as second:
        first.start(None), second.start(slice(1, 5))
        add(6)
        first.result(), second.result()
    assert shared["x"].tolist() == [15, 30, 30, 30, 30, 15, 30]


@pytest.mark.parametrize("made", range(3))
def test_a_writer_that_dies_among_the_shards_changes_all_or_none(spread, made):
    shared = spread.save(sample(ROWS))
    new = {"x": torch.ones(7, 3, 2**13), "added": ROWS}

    def die():
        def send(self, shards, step=""):
            for shard in shards[:made]:
                shard.space.link.run(shard.committing(step))
            os._exit(0)

        doomed = spread.open(timeout=0.4)
        type(doomed._session_.driver)._send = send
        doomed.update(new)

    with Child(die) as child:
        child.start()
        child.process.join()
    shared[6] = {"id": -1}
    expected = sample(ROWS).update(new if made else {})
    expected[6] = {"id": -1}
    assert (shared == expected).all() and (spread.open() == expected).all()


def test_a_killed_save_leaves_the_old_data_and_the_next_clears_up(cluster, spread):
    shared = spread.save(sample(ROWS))
    keys = sum(node.client.dbsize() for node in cluster)

    def die():
        Space.commit = lambda *_: os._exit(0)
        spread.save(sample(ROWS + 1))

    with Child(die) as child:
        child.start()
        child.process.join()
    check(shared, ROWS)
    assert sum(node.client.dbsize() for node in cluster) > keys
    spread.save(sample(ROWS + 2))
    check(shared, ROWS + 2)
    assert sum(node.client.dbsize() for node in cluster) == keys
    sample(ROWS).to_store(**spread.address)
    assert sum(bool(node.client.dbsize()) for node in cluster) == 1


def test_no_row_is_torn_or_lost_while_slots_move_and_a_node_restarts(cluster, spread):
    shared = spread.save(numbered(0, (7,)))
    shared[0] = numbered(1)  # From now on each row has a tag of its own.
    done, written, errors = threading.Event(), [], []

    def keep_writing():
        try:
            writer = spread.open()
            for number in itertools.count(2):
                writer[[0, 3, 6]] = numbered(number, (3,))
                written.append(number)
                assert is_whole(shared[[6, 3, 0]])
                if done.is_set():
                    return
        except BaseException as error:
            errors.append(error)

    def after_a_write():
        count = len(written)
        while len(written) == count and thread.is_alive():
            assert is_whole(shared[[0, 3, 6]])

    thread = threading.Thread(target=keep_writing)
    thread.start()
    try:
        slots = [
            node.client.execute_command("CLUSTER", "KEYSLOT", node.client.keys("*d:a")[0])
            for node in cluster
        ]
        for number, slot in enumerate(slots):
            after_a_write()
            move_slot(cluster, slot, cluster[number], cluster[number - 1])
        after_a_write()
        cluster[1].kill()  # The node whose address the handles were given.
        cluster[1].start()
        after_a_write()
    finally:
        done.set()
        thread.join()
    assert not errors
    assert spread.open()["n", "b"].tolist() == [written[-1], 0, 0] * 2 + [written[-1]]
    assert not any(node.client.keys(f"*{scripts.PREPARED}") for node in cluster)
