"""The ranks are children of this process, which reads their results."""

from memcallbacks import MemoryTrackerCallback
from tests.distributed.lit import Lit, trainer
from tests.distributed.models import tell


def as_the_parent_sees_it(name, memory):
    steps = memory.results.steps()[["global_rank", "fit", "step", "stage"]]
    tell(f"{name}-parent", 0, path=memory.results.path, steps=steps.to_numpy().tolist())


if __name__ == "__main__":
    # Forking comes first, while this process has no threads. The folder is not known to it beforehand.
    memory = MemoryTrackerCallback(verbose=False)
    forking = trainer("ddp_notebook", memory, default_root_dir="forked")
    forking.fit(model := Lit("none", "forked"))
    forking.test(model, verbose=False)
    as_the_parent_sees_it("forked", memory)

    for checkpointing in ("none", "wrapper"):
        trainer("ddp_fork").fit(Lit(checkpointing, f"ddp-{checkpointing}-unwatched"))
    for checkpointing in ("none", "wrapper"):
        memory = MemoryTrackerCallback(dirpath=f"ddp-{checkpointing}", verbose=False)
        spawning = trainer("ddp_spawn", memory)
        spawning.fit(model := Lit(checkpointing, f"ddp-{checkpointing}"))
    spawning.test(model, verbose=False)
    as_the_parent_sees_it("spawned", memory)
