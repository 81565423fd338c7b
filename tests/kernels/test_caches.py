from flowrt_kernels.caches import BoundedCache


def test_the_least_recently_used_go_first():
    cache = BoundedCache(10)
    for key in "abc":
        cache.put(key, key.upper(), 3)
    assert cache.get("a") == "A"
    cache.put("d", "D", 4)
    assert [cache.get(key) for key in "abcd"] == ["A", None, "C", "D"]
    assert cache.size == 10


def test_a_value_that_is_replaced_counts_once():
    cache = BoundedCache(10)
    cache.put("a", 1, 4)
    cache.put("b", 2, 4)
    cache.put("a", 3, 6)
    assert (cache.get("a"), cache.get("b"), cache.size) == (3, 2, 10)


def test_a_value_over_the_budget_stays_until_the_next():
    cache = BoundedCache(10)
    cache.put("small", 1)
    cache.put("huge", 2, 100)
    assert (cache.get("small"), cache.get("huge")) == (None, 2)
    cache.put("small", 1)
    assert (cache.get("huge"), cache.size) == (None, 1)
