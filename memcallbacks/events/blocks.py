"""Follows each block of one device from its birth to its end, and says what it is for."""

from dataclasses import dataclass, field

from memcallbacks.events.calls import Call
from memcallbacks.events.model import Allocation, Category, Sighting
from memcallbacks.units import MIB

_COLLECTIVES = ("c10d::", "_c10d_functional::", "c10d_functional::")


@dataclass(slots=True, eq=False)
class Block:
    """A moment counts the device's events: the block is alive from `born` until just before `freed`."""

    size: int
    born: int = 0
    freed: int | None = None
    maker: Call | None = None
    freer: Call | None = None
    stream: int | None = None
    identity: Sighting | None = None
    looks: list[Sighting] = field(default_factory=list)
    readers: list[Call] = field(default_factory=list)
    category: Category = "other"

    @property
    def is_workspace(self) -> bool:
        return self.maker is not None and self.maker is self.freer and self.maker.is_op

    def likeness(self) -> Sighting | None:
        """The sighting that gives its shape: its named tensor, else one that fills it."""
        if self.identity:
            return self.identity
        for look in self.looks:
            # An accelerator rounds a block up by less than 512 B, or by up to 1 MiB if it is a large one.
            slack = 0 if look.device == "cpu" else MIB + 511 if look.size > MIB else 511
            if look.size <= self.size <= look.size + slack:
                return look
        return None


def follow_blocks(
    events: list[tuple[Allocation, Call]], sightings: list[Sighting], calls: list[Call], start_bytes: int
) -> list[Block]:
    """The blocks that the events and sightings, both in time order, tell of."""
    blocks: list[Block] = []
    live: dict[int, Block] = {}
    used: set[int] = set()
    call_at = {call.start: call for call in calls if call.is_op}
    waiting = sightings[::-1]

    def see(sighting: Sighting) -> None:
        block = live.get(sighting.address)
        if block is None:
            if sighting.address in used:
                return  # memory from outside the allocator, at a recycled address
            block = live[sighting.address] = Block(0)
        if sighting.category:
            block.identity = block.identity or sighting
        elif sighting.shape is None and sighting.stream is not None:  # the allocator's own record of it
            block.size = block.size or sighting.size
        else:
            block.looks.append(sighting)
            if reader := call_at.get(sighting.time):
                block.readers.append(reader)
        block.stream = sighting.stream if block.stream is None else block.stream

    for moment, (event, call) in enumerate(events, 1):
        while waiting and waiting[-1].time <= event.time:
            see(waiting.pop())
        used.add(event.address)
        block = live.pop(event.address, None)
        if event.size > 0:
            if block and block.maker:  # its free was on a thread that nobody recorded
                block.freed = moment
            block = live[event.address] = Block(event.size, moment, maker=call, stream=event.stream)
            blocks.append(block)
        else:
            if block is None or block.maker is None:
                block = block or Block(0, stream=event.stream)
                block.size = -event.size
                blocks.append(block)
            block.freed, block.freer = moment, call
    while waiting:
        see(waiting.pop())

    room = start_bytes - sum(block.size for block in blocks if block.maker is None)
    blocks += _that_fit([block for block in live.values() if block.maker is None], room)
    _categorize(blocks, calls)
    return blocks


def _that_fit(bystanders: list[Block], room: int) -> list[Block]:
    """Blocks that outlast the step are known from sightings alone, which may be of uncounted memory."""
    kept = []
    for block in sorted(bystanders, key=lambda block: (not block.size, block.identity is None)):
        seen = [block.identity] if block.identity else block.looks
        block.size = block.size or max((sighting.size for sighting in seen), default=0)
        if 0 < block.size <= room:
            room -= block.size
            kept.append(block)
    return kept


def _categorize(blocks: list[Block], calls: list[Call]) -> None:
    forward_end = None  # set only where no backward comes to show what the graph had saved
    if not any(call.phase == "backward" for call in calls):
        forward_end = max((call.index for call in calls if call.place.phase == "forward"), default=None)
    has_names = any(
        block.readers or (block.identity and block.identity.category == "parameter") for block in blocks
    )
    for block in blocks:
        block.category = _category(block, forward_end)
        if not has_names and block.category == "temporary":
            block.category = _category_by_lifetime(block)


def _category_by_lifetime(block: Block) -> Category:
    """An imported file has no addresses of tensors, so only a block's life around backward can tell."""
    maker, freer = block.maker, block.freer
    dies_in_backward = freer is not None and freer.phase in ("backward", "recompute")
    if maker and maker.phase == "backward" and not dies_in_backward and (maker.place.node or not maker.is_op):
        return "gradient"
    return "activation" if maker and maker.phase == "other" and dies_in_backward else "temporary"


def _category(block: Block, forward_end: int | None) -> Category:
    maker, freer = block.maker, block.freer
    if block.identity and block.identity.category:
        return block.identity.category
    read_in = {reader.phase for reader in block.readers}
    if maker and maker.place.category:
        # What FSDP reduces into and then hands to the optimizer is the gradient's shard.
        return "gradient" if maker.phase == "backward" and "optimizer" in read_in else maker.place.category
    if block.is_workspace:
        return "workspace"
    if maker and maker.phase in ("forward", "recompute"):
        if "backward" in read_in or (freer and freer.phase == "backward"):
            return "activation"
        if forward_end is not None and maker.records_graph and (not freer or freer.index > forward_end):
            return "activation"
    if any(reader.op.startswith(_COLLECTIVES) for reader in block.readers):
        return "communication"
    if _outlives_accumulation(block):
        return "gradient"
    if "forward" in read_in and (maker is None or maker.phase == "other"):
        return "input"
    if freer is None and (maker.phase == "optimizer" if maker else "optimizer" in read_in):
        return "optimizer"
    return "temporary" if maker else "other"


def _outlives_accumulation(block: Block) -> bool:
    """What `AccumulateGrad` touches and does not let go of has become a `.grad`."""
    for call in (block.maker, *block.readers):
        node = call.place.node if call else None
        if node and node.name.endswith("AccumulateGrad"):
            return block.freer is None or block.freer.place.node is not node
    return False
