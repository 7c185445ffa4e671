"""Lightning starts this script again for rank 1."""

from lightning.pytorch import strategies
from lightning.pytorch.loggers import CSVLogger

from memcallbacks import MemoryTrackerCallback
from tests.distributed.lit import Lit, trainer
from tests.support import HAS_CPU_FSDP2

STRATEGIES = {"ddp": lambda: "ddp"}
if HAS_CPU_FSDP2:
    STRATEGIES["fsdp2"] = lambda: strategies.ModelParallelStrategy(2, tensor_parallel_size=1)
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
