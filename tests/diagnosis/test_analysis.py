import copy
import random

import pytest

from relight.diagnosis import Collective, analyze
from tests.diagnosis.recorder import Cluster

backends = pytest.mark.parametrize("backend", ["nccl", "gloo"])
any_rank = pytest.mark.parametrize("rank", range(4))
GRID = {"1": [0, 1], "2": [2, 3], "3": [0, 2], "4": [1, 3]}


def outcome(dumps, **options):
    found = analyze(dumps, **options)
    return found.verdict, list(found.culprits)


@backends
def test_a_job_whose_collectives_finished_is_healthy(backend):
    assert outcome(Cluster(4, backend=backend, groups=GRID).dumps()) == ("healthy", [])


@backends
def test_a_broadcasts_sender_is_not_blamed_for_a_receiver_that_gave_no_dump(backend):
    job = Cluster(3, backend=backend)
    job.call([0], "broadcast")
    job.call([1], "broadcast", done=True)
    job.call([1])
    dumps = job.dumps()
    del dumps[2]
    assert outcome(dumps, world_size=3) == ("never-joined", [2])


@backends
@any_rank
def test_the_rank_that_never_joined_is_named_with_the_collective_and_line(backend, rank):
    job = Cluster(4, backend=backend)
    job.call(job.others(rank))
    found = analyze(job.dumps())
    assert (found.verdict, found.culprits, found.hopeless) == ("never-joined", (rank,), False)
    assert list(found.victims) == list(found.waiting) == job.others(rank)
    assert found.collective == Collective("all_reduce", 4, "0", "default_pg")
    assert found.line == "/app/train.py:41 in main"


@backends
@any_rank
@pytest.mark.parametrize(
    ("odd", "verdict"),
    [({"op": "broadcast"}, "op-mismatch"), ({"shape": [8]}, "size-mismatch"), ({"dtype": "Int"}, "dtype-mismatch")],
)
def test_the_majority_decides_a_mismatch(backend, rank, odd, verdict):
    job = Cluster(4, backend=backend)
    job.call(job.others(rank))
    job.call([rank], **odd)
    job.call(job.others(rank), shape=[7])
    job.call([rank], shape=[9])
    found = analyze(job.dumps())
    assert (found.verdict, found.culprits, found.collective.seq, found.hopeless) == (verdict, (rank,), 4, True)


@pytest.mark.parametrize("size", [2, 4])
def test_a_tie_blames_nobody(size):
    job = Cluster(size)
    job.call(job.ranks[::2])
    job.call(job.ranks[1::2], "broadcast")
    found = analyze(job.dumps())
    assert (found.verdict, found.culprits, found.suspects) == ("op-mismatch", (), tuple(job.ranks))
    assert "cannot tell" in found.reason
    assert found.hopeless


def test_differences_that_torch_allows_are_no_mismatch():
    job = Cluster(4)
    for rank in job.ranks:
        job.call([rank], "all_to_all", shape=[100 + rank], done=True)
        job.call([rank], shape=[2, 3] if rank else [6], done=True)
        job.call([rank], "scatter", done=True)
        job.entries[rank][-1]["input_sizes"] = [] if rank else [[4, 1024]]
    assert outcome(job.dumps()) == ("healthy", [])


def test_a_mismatch_that_everyone_got_past_does_not_explain_a_later_wait():
    job = Cluster(4, backend="gloo")
    job.call([1], dtype="Int", done=True)
    job.call(job.others(1), done=True)
    assert outcome(job.dumps()) == ("dtype-mismatch", [1])
    assert not analyze(job.dumps()).hopeless
    job.call(job.others(0), "barrier")
    assert outcome(job.dumps()) == ("never-joined", [0])


@backends
def test_when_all_entered_and_none_finished_nobody_is_blamed(backend):
    job = Cluster(4, backend=backend)
    job.call(job.ranks)
    found = analyze(job.dumps())
    assert (found.verdict, found.culprits, found.waiting) == ("unfinished", (), (0, 1, 2, 3))


@backends
@any_rank
def test_a_rank_blocked_in_another_group_is_a_victim(backend, rank):
    job = Cluster(4, backend=backend, groups=GRID)
    partner = rank ^ 1
    job.call([partner], group="1" if rank < 2 else "2")
    for other in job.others(rank, partner):
        job.call([other], group="4" if other % 2 else "3")
    found = analyze(job.dumps())
    assert (found.culprits, list(found.victims)) == ((rank,), job.others(rank))


@pytest.mark.parametrize("active_only", [False, True])
@any_rank
def test_a_rank_whose_device_stopped_is_named_though_it_queued_everything(rank, active_only):
    job = Cluster(4, groups=GRID)
    group = "1" if rank < 2 else "2"
    job.call([rank ^ 1], group=group, done=True)
    job.call([rank], group=group)
    job.call(job.ranks)
    assert outcome(job.dumps(active_only=active_only)) == ("never-joined", [rank])


def test_two_faults_at_once_are_both_named():
    job = Cluster(4, groups=GRID)
    job.call([0], group="1")
    job.call([3], group="2")
    assert outcome(job.dumps()) == ("never-joined", [1, 2])


def test_a_rank_in_the_wrong_group_is_outvoted_but_that_is_no_proof():
    job = Cluster(4, groups=GRID)
    job.call([0, 1, 3])
    job.call([2], group="2")
    found = analyze(job.dumps())
    assert (found.verdict, found.culprits, found.hopeless) == ("circular-wait", (2,), False)


def test_a_pipeline_is_followed_to_the_stage_that_stopped():
    job = Cluster(8, groups={"1": [1, 3, 5, 7]})
    job.transfer(7, "recv", 5, group="1")
    job.transfer(5, "recv", 3, group="1")
    job.transfer(1, "send", 3, group="1")
    found = analyze(job.dumps())
    assert (found.verdict, found.culprits, found.victims) == ("never-joined", (3,), (1, 5, 7))


@pytest.mark.parametrize(
    ("op", "shape", "verdict"),
    [("send", [1024], "circular-wait"), ("recv", [512], "size-mismatch"), ("recv", [1024], "unfinished")],
)
def test_two_ends_of_a_transfer_cannot_outvote_each_other(op, shape, verdict):
    job = Cluster(2)
    job.transfer(0, "send", 1)
    job.transfer(1, op, 0, shape=shape)
    found = analyze(job.dumps())
    assert (found.verdict, found.culprits, found.suspects) == (verdict, (), (0, 1))


@pytest.mark.parametrize("active_only", [False, True])
@any_rank
def test_batched_transfers_finish_with_their_closing_entry(rank, active_only):
    job = Cluster(4)
    for _ in range(40):
        for each in job.ranks:
            job.batch(each, ("send", (each + 1) % 4), ("recv", (each - 1) % 4), done=True)
            job.batch(each, ("recv", each ^ 1) if each % 2 else ("send", each ^ 1), done=True)
    assert outcome(job.dumps(active_only=active_only)) == ("healthy", [])
    for each in job.others(rank):
        job.batch(each, ("send", (each + 1) % 4), ("recv", (each - 1) % 4))
    assert outcome(job.dumps(active_only=active_only)) == ("never-joined", [rank])


def test_coalesced_collectives_are_compared_as_a_whole():
    job = Cluster(4)
    job.coalesced(job.ranks, [1, 2, 3], done=True)
    assert outcome(job.dumps()) == ("healthy", [])
    assert outcome({**job.dumps(), 1: job.dumps(keep=3)[1]}) == ("healthy", [])
    job.coalesced([0, 1, 2], [1, 2, 3])
    job.coalesced([3], [1, 5, 3])
    assert outcome(job.dumps()) == ("size-mismatch", [3])


@backends
@pytest.mark.parametrize("keep", [1, 5, 150])
def test_wrapped_buffers_are_aligned_by_number(backend, keep):
    job = Cluster(4, backend=backend, groups=GRID)
    for _ in range(200):
        job.call([0, 1], group="1", done=True)
    job.call(job.others(1))
    assert outcome(job.dumps(keep=keep)) == ("never-joined", [1])


@any_rank
def test_a_missing_dump_is_blamed_only_when_nothing_else_explains_the_wait(rank):
    job = Cluster(4, backend="gloo")
    assert outcome(job.dumps(without=[rank])) == ("healthy", [])
    job.call(job.others(rank))
    assert outcome(job.dumps(without=[rank])) == ("never-joined", [rank])
    found = analyze(job.dumps(without=[rank ^ 1]))
    assert (found.culprits, found.suspects, found.missing) == ((rank,), (rank ^ 1,), (rank ^ 1,))


def test_too_few_dumps_decide_nothing():
    job = Cluster(4)
    job.call([0])
    assert outcome(job.dumps(without=[1, 2, 3])) == ("undecided", [])
    assert outcome({}) == outcome({}, world_size=2) == ("undecided", [])


def test_the_world_size_reveals_a_last_rank_that_gloo_does_not_list():
    job = Cluster(4, backend="gloo", groups=GRID)
    job.call([0, 1, 2])
    assert outcome(job.dumps(without=[3]), world_size=4) == ("never-joined", [3])


def test_the_first_collective_of_a_gloo_subgroup_does_not_show_its_members():
    job = Cluster(4, backend="gloo", groups={"1": [0, 1, 2]}, warm=0)
    job.call([0, 1], group="1")
    found = analyze(job.dumps())
    assert (found.verdict, found.suspects) == ("undecided", (2, 3))


@any_rank
def test_dumps_written_after_a_timeout_still_name_the_rank(rank):
    gloo, nccl = Cluster(4, backend="gloo"), Cluster(4)
    gloo.call(gloo.others(rank), done=True)
    nccl.call(nccl.others(rank))
    for other in nccl.others(rank):
        nccl.entries[other][-1]["retired"] = True
    assert outcome(gloo.dumps()) == outcome(nccl.dumps()) == ("never-joined", [rank])


def test_dumps_of_a_running_job_taken_at_different_times_blame_nobody():
    job = Cluster(3, backend="gloo")
    for ranks in ([1, 2], [1, 2], [2]):
        job.call(ranks, done=True)
    assert outcome(job.dumps()) == ("undecided", [])


@backends
def test_a_group_from_before_a_recovery_is_forgotten(backend):
    job = Cluster(4, backend=backend, groups=GRID)
    job.call([0], group="1")
    job.initialise_again()
    job.call(job.others(2), "broadcast")
    assert outcome(job.dumps()) == ("never-joined", [2])


def test_no_malformed_dump_raises():
    job = Cluster(4, groups=GRID)
    job.batch(0, ("send", 1), ("recv", 1))
    job.coalesced([1, 2], [1, 2])
    junk = [None, -1, 0, 10**30, 1.5, float("inf"), "", "\x1b[2J", "[1e9]", "[99999]", [], [[]], [["a", 10**9]], {}]
    rng = random.Random(0)
    for _ in range(400):
        dumps = job.dumps(keep=5)
        rank = rng.randrange(4)
        dumps[rank] = copy.deepcopy(dumps[rank])
        parent, key = dumps, rank
        while isinstance(child := parent[key], dict | list) and child and rng.random() < 0.93:
            parent, key = child, rng.choice(list(child) if isinstance(child, dict) else range(len(child)))
        parent[key] = rng.choice(junk)
        found = analyze(dumps, world_size=4)
        assert found.reason.isprintable()
        assert {*found.culprits, *found.suspects, *found.victims} <= {0, 1, 2, 3}
