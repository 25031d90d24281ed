"""A stored prefix is computed only where that has been clearly faster than loading."""

from vllm_piton.kv_transfer.store.load_policy import LoadPolicy


def policy_after(*load_seconds):
    """Return a policy that has seen 1,000 tokens computed in 1 s, and loaded in these times."""
    policy = LoadPolicy()
    policy.record_prefill(1000, 0, 1)
    for seconds in load_seconds:
        policy.record_load(1000, 100 - seconds, 100)
    return policy


def test_a_store_is_tried_until_it_has_proved_slower():
    assert LoadPolicy().should_load(1000, 100)
    assert policy_after().should_load(1000, 100)
    assert policy_after(0.5).should_load(1000, 100)
    assert not policy_after(2).should_load(1000, 100)


def test_a_small_saving_or_one_slow_load_among_fast_ones_skips_nothing():
    assert policy_after(2).should_load(100, 100)
    assert policy_after(0.1, 5).should_load(1000, 100)
    assert not policy_after(0.1, 5, 5, 5, 5).should_load(1000, 100)


def test_a_slow_store_gets_another_chance_after_a_minute():
    assert [policy_after(2).should_load(1000, now) for now in (159, 160)] == [False, True]


def test_a_load_that_hangs_stops_loads_for_a_minute_and_a_quick_failure_does_not():
    policy = policy_after(0.1)
    policy.record_failure(100, 100.1)
    assert policy.should_load(1000, 101)
    policy.record_failure(100, 110)
    assert not policy.should_load(1000, 169)
    assert policy.should_load(1000, 171)
