"""Events that torch reports without an address or levels, where no history tells them."""

from memcallbacks.events.model import NO_ADDRESS, Allocation, Levels, TensorInfo, Trace
from memcallbacks.events.orphans import count_levels, infer_addresses

GPU = "cuda:0"


def addresses(events, seen=()):
    """`events` are an address and a size for each of the times 0, 1, ...; `seen` a time and an address."""
    trace = Trace(
        allocations=[Allocation(time, 1, GPU, *event, Levels()) for time, event in enumerate(events)],
        tensors=[TensorInfo(time, GPU, address, 512) for time, address in seen],
    )
    infer_addresses(trace)
    return [event.address for event in trace.allocations]


def test_levels_are_counted_on_from_the_start_and_from_each_event_that_has_them():
    events = [(NO_ADDRESS, -512, Levels()), (7, 512, Levels(9000, None, 20000)), (NO_ADDRESS, 1000, Levels())]
    allocations = [Allocation(time, 1, GPU, *event) for time, event in enumerate(events)]
    trace = Trace({GPU: Levels(2048, 2048, 4096)}, allocations[::-1])
    count_levels(trace)
    assert [event.levels for event in trace.allocations] == [
        (1536, None, 4096),
        (9000, None, 20000),
        (10000, None, None),
    ]


def test_a_free_goes_to_the_block_whose_address_is_used_again():
    assert addresses([(1, 512), (2, 512), (NO_ADDRESS, -512), (1, 512)]) == [1, 2, 1, 1]


def test_a_free_goes_to_no_block_that_is_freed_or_seen_later_or_has_another_size():
    events = [(1, 512), (2, 512), (3, 512), (4, 1024), (NO_ADDRESS, -512), (2, -512)]
    assert addresses(events, seen=[(9, 3)])[4] == 1


def test_frees_of_older_blocks_stay_apart():
    made, first, second = addresses([(1, 1024), (NO_ADDRESS, -512), (NO_ADDRESS, -512)])
    assert len({made, first, second, NO_ADDRESS}) == 4


def test_an_allocation_gets_the_address_of_a_free_that_has_no_other_block():
    assert addresses([(NO_ADDRESS, 512), (1, 512), (1, -512), (2, -512)]) == [2, 1, 1, 2]
    made, freed = addresses([(NO_ADDRESS, 512), (NO_ADDRESS, -512)])
    assert made == freed != NO_ADDRESS
