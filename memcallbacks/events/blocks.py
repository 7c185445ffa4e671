"""Follows each block of one device from its birth to its end, and says what it is for."""

from dataclasses import dataclass, field

from memcallbacks.events.calls import Call
from memcallbacks.events.model import Allocation, Category, TensorInfo
from memcallbacks.units import MIB

_COLLECTIVES = ("c10d::", "_c10d_functional::", "c10d_functional::")


@dataclass(slots=True, eq=False)
class Block:
    """One allocation, alive from the moment `born` until just before `freed`. Moments count events."""

    size: int
    born: int = 0
    freed: int | None = None
    born_in: Call | None = None
    freed_in: Call | None = None
    stream: int | None = None
    requested: int | None = None
    identity: TensorInfo | None = None
    tensors: list[TensorInfo] = field(default_factory=list)
    readers: list[Call] = field(default_factory=list)
    category: Category = "other"
    is_workspace: bool = False  # one op both made and freed it

    def learn(self, source: Allocation | TensorInfo) -> None:
        """Take what only the allocator knows, from an event of this block or a record of it."""
        self.stream = source.stream if self.stream is None else self.stream
        self.requested = self.requested or source.requested

    def best_match(self) -> TensorInfo | None:
        """The tensor that gives it a shape: its named one, or else one that fills it."""
        if self.identity:
            return self.identity
        for info in self.tensors:
            # An accelerator rounds a block up by less than 512 B, or by up to 1 MiB if it is a large one.
            slack = 0 if info.device == "cpu" else MIB + 511 if info.size > MIB else 511
            if info.size <= self.size <= info.size + slack:
                return info
        return None


def follow_blocks(
    events: list[tuple[Allocation, Call]], tensors: list[TensorInfo], calls: list[Call], start_bytes: int
) -> list[Block]:
    """The blocks that the events and the tensors, both in time order, tell of."""
    blocks: list[Block] = []
    live: dict[int, Block] = {}
    used: set[int] = set()
    call_at = {call.start: call for call in calls if call.is_op}
    waiting = tensors[::-1]

    def add(info: TensorInfo) -> None:
        block = live.get(info.address)
        if block is None:
            if info.address in used:
                return  # memory from outside the allocator, at a recycled address
            block = live[info.address] = Block(0)
        if info.category:
            block.identity = block.identity or info
        elif info.shape is None and info.stream is not None:  # the allocator's own record of it
            block.size = block.size or info.size
        else:
            block.tensors.append(info)
            if reader := call_at.get(info.time):
                block.readers.append(reader)
        if info.stream is not None or info.requested:
            block.learn(info)

    for moment, (event, call) in enumerate(events, 1):
        time, _, _, address, size, _, stream, requested = event
        while waiting and waiting[-1].time <= time:
            add(waiting.pop())
        used.add(address)
        block = live.pop(address, None)
        if size > 0:
            if block and block.born_in:  # its free was on a thread that nobody recorded
                block.freed = moment
            block = live[address] = Block(size, moment, None, call)
            blocks.append(block)
        else:
            if block is None or block.born_in is None:
                block = block or Block(0)
                block.size = -size
                blocks.append(block)
            block.freed, block.freed_in = moment, call
            block.is_workspace = block.born_in is call and call.is_op
        if stream is not None or requested:
            block.learn(event)
    while waiting:
        add(waiting.pop())

    room = start_bytes - sum(block.size for block in blocks if block.born_in is None)
    blocks += _that_fit([block for block in live.values() if block.born_in is None], room)
    _categorize(blocks, calls)
    return blocks


def _that_fit(bystanders: list[Block], room: int) -> list[Block]:
    """Those of the blocks that outlast the step which fit in its level. Others are uncounted memory."""
    kept = []
    for block in sorted(bystanders, key=lambda block: (not block.size, block.identity is None)):
        seen = [block.identity] if block.identity else block.tensors
        block.size = block.size or max((info.size for info in seen), default=0)
        if 0 < block.size <= room:
            room -= block.size
            kept.append(block)
    return kept


def _categorize(blocks: list[Block], calls: list[Call]) -> None:
    forward_end = None  # set only where no backward comes to show what the graph had saved
    if not any(call.phase == "backward" for call in calls):
        forward_end = max((call.index for call in calls if call.place.phase == "forward"), default=None)
    weights = (b.identity for b in blocks if b.identity and b.identity.category == "parameter")
    has_names = any(block.readers for block in blocks) or any(each.shape is not None for each in weights)
    collectives = {call for call in calls if call.op.startswith(_COLLECTIVES)}
    for block in blocks:
        if _is_bucket(block):
            block.identity = None
        block.category = _category(block, forward_end, collectives)
        if not has_names and block.category == "temporary":
            block.category = _category_by_lifetime(block)


def _is_bucket(block: Block) -> bool:
    """Whether a block that passed for a gradient is a bucket, which DeepSpeed points `.grad` into."""
    is_gradient = block.identity is not None and block.identity.category == "gradient"
    is_marked = block.born_in is not None and block.born_in.place.category == "communication"
    return is_gradient and is_marked and block.freed_in is not None and block.freed_in.phase == "backward"


def _category_by_lifetime(block: Block) -> Category:
    """A block's category from its life around backward, as an imported file has no tensors' addresses."""
    born_in, freed_in = block.born_in, block.freed_in
    dies_in_backward = freed_in is not None and freed_in.phase in ("backward", "recompute")
    born_in_backward = born_in and born_in.phase == "backward" and (born_in.place.node or not born_in.is_op)
    if born_in_backward and not dies_in_backward:
        return "gradient"
    return "activation" if born_in and born_in.phase == "other" and dies_in_backward else "temporary"


def _category(block: Block, forward_end: int | None, collectives: set[Call]) -> Category:
    born_in, freed_in = block.born_in, block.freed_in
    if block.identity and block.identity.category:
        return block.identity.category
    read_in = [reader.phase for reader in block.readers]
    if born_in and born_in.place.category:
        # What FSDP reduces into and then hands to the optimizer is the gradient's shard.
        is_shard = born_in.phase == "backward" and "optimizer" in read_in
        return "gradient" if is_shard else born_in.place.category
    if block.is_workspace:
        return "workspace"
    if born_in and born_in.phase in ("forward", "recompute"):
        if "backward" in read_in or (freed_in and freed_in.phase == "backward"):
            return "activation"
        outlives_forward = forward_end is not None and (not freed_in or freed_in.index > forward_end)
        if born_in.records_graph and outlives_forward:
            return "activation"
    if collectives and not collectives.isdisjoint(block.readers):
        return "communication"
    if ("backward" in read_in or (born_in and born_in.place.node)) and _outlives_accumulation(block):
        return "gradient"
    if "forward" in read_in and (born_in is None or born_in.phase == "other"):
        return "input"
    if freed_in is None and (born_in.phase == "optimizer" if born_in else "optimizer" in read_in):
        return "optimizer"
    return "temporary" if born_in else "other"


def _outlives_accumulation(block: Block) -> bool:
    """Whether a block has become a `.grad`: `AccumulateGrad` touched it, and did not free it."""
    for call in (block.born_in, *block.readers):
        node = call.place.node if call else None
        if node and node.name.endswith("AccumulateGrad"):
            return block.freed_in is None or block.freed_in.place.node is not node
    return False
