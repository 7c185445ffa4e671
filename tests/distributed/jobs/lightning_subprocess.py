"""Lightning starts this script again for rank 1."""

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy

from memcallbacks import MemoryTrackerCallback
from tests.distributed.lit import Lit, trainer

STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
}
for kind, strategy in STRATEGIES.items():
    for checkpointing in ("none", "wrapper"):
        name = f"{kind}-{checkpointing}"
        trainer(strategy()).fit(Lit(checkpointing, f"{name}-unwatched"))
        memory = MemoryTrackerCallback(dirpath=name, verbose=False)
        trainer(strategy(), memory).fit(Lit(checkpointing, name))

logger = CSVLogger("logged")
first = trainer("ddp", MemoryTrackerCallback(), logger=logger, log_every_n_steps=1)
first.fit(Lit("none", "logged"))
first.save_checkpoint("first.ckpt")
again = trainer("ddp", MemoryTrackerCallback(verbose=False), logger=CSVLogger("logged"), max_epochs=2)
again.fit(Lit("none", "resumed"), ckpt_path="first.ckpt")
