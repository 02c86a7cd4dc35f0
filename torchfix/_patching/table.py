"""Every name that torchfix replaces. `patches` applies these rows, and docs/patches.md lists them.

A name is relative to the framework's dataloader module, unless it begins with a module and a colon.
A word in braces is an attribute of the framework's `Layout`. A row does not apply where that word
is None, or where the framework lacks the name.
"""

# When a row is applied. `disable()` undoes those of the first three.
IMPORT, LOAD, EACH, INSTANCE, WORKER = "import", "load", "each", "instance", "worker"


class Row:
    def __init__(self, when: str, name: str, made_by: str, purpose: str, only: str = "") -> None:
        self.when, self.name, self.purpose = when, name, purpose
        # This function makes the replacement from a `Site`, or gives None to leave the name alone.
        # For the last two kinds of row, it puts the replacement in itself.
        self.made_by = made_by
        self.only = only  # an `os.name`, a `sys.platform`, or how the name of the layout begins


_TYPES = "Byte Char Short Int Long Half Float Double"
_OPEN_BY_NAME = " ".join(f"torch:{each}Storage._new_shared_filename" for each in _TYPES.split())

# fmt: off
ROWS = (
    Row(IMPORT, "{gate}.__init__", "_patching.gate:gate",
        "The gate. It runs the constructor of a loader with workers with a context of ours."),
    Row(IMPORT, "{gate}.__del__", "_patching.gate:finalizer",
        "Skips the finalizer if the constructor was interrupted before it got going."),

    Row(LOAD, "{iterator}.__next__", "_caller.methods:next_batch",
        "Defers signal handlers, and keeps a batch that an interrupt has held up."),
    Row(LOAD, "{iterator}.next", "_caller.methods:next_batch",
        "A second name for `__next__`, until torch 1.12."),
    Row(LOAD, "{iterator}.{reset}", "_caller.methods:reset",
        "Defers signal handlers, and gives a persistent loader new workers if its own have gone."),
    Row(LOAD, "{iterator}.{shutdown}", "_caller.methods:shutdown",
        "Ends all workers at once."),
    Row(LOAD, "{iterator}.__del__", "_caller.finalizers:Finalizer",
        "Ends the workers without swallowing a Ctrl-C."),
    Row(LOAD, "{iterator}._torchfix_del", "_caller.finalizers:default",
        "A new name, for the finalizer that was there."),
    Row(LOAD, "{iterator}._next_data", "_adapters.torchdata:next_data",
        "Remembers the checkpoint from before each batch, and counts lost ones.", only="torchdata"),
    Row(LOAD, "{iterator}.state_dict", "_adapters.torchdata:state_dict",
        "Leaves out a batch that an interrupt has held up, and refuses a wrong checkpoint.",
        only="torchdata"),
    Row(LOAD, "{context_global}", "_caller.proxies:multiprocessing",
        "Hands our context to releases whose loader takes none."),
    Row(LOAD, "{register_pids}", "_caller.proxies:register_pids",
        "Keeps our workers from the SIGCHLD handler, which is still installed."),
    Row(LOAD, "Queue.__init__", "_adapters.mxnet.queues:queue_init",
        "Makes the queue with our context.", only="mxnet-1.3"),
    Row(LOAD, "SimpleQueue.__init__", "_adapters.mxnet.queues:queue_init",
        "Makes the queue with our context.", only="mxnet-1.3"),
    Row(LOAD, "signal", "_adapters.mxnet.queues:signal_module",
        "Keeps the constructor from ignoring SIGINT.", only="mxnet-1.6"),
    Row(LOAD, "signal:set_wakeup_fd", "_base.received:wrap_set_wakeup_fd",
        "Keeps our descriptor in place while a loader has workers, and shows the program its own."),
    Row(LOAD, "multiprocessing.util:spawnv_passfds", "_caller.spawning:spawn",
        "Starts a worker with the job's signals blocked. Its pickle's write fails if it dies.",
        only="posix"),
    Row(LOAD, "_winapi:CreateProcess", "_caller.spawning:create",
        "Ties a worker's life to this process's. Its pickle's write ends if it dies.", only="nt"),
    Row(LOAD, "multiprocessing.spawn:get_preparation_data", "_caller.spawning:prepare",
        "Has that worker install our handlers, and unblock them, before it imports the program."),
    Row(LOAD, "multiprocessing.forkserver:connect_to_new_process", "_caller.spawning:connect",
        "Gives workers a fork server that survives the job's signals.", only="posix"),
    Row(LOAD, "multiprocessing.reduction:DupFd", "_channel.pickling:wrap_duplicate",
        "Collects the descriptors of a task or a batch. A spawned worker gets it too.",
        only="linux"),
    Row(LOAD, "multiprocessing.reduction:ForkingPickler.__init__", "_channel.pickling:wrap_pickler",
        "Adds our reducers while we pickle. A spawned worker gets it too."),
    *(Row(LOAD, _OPEN_BY_NAME, "_adapters.torch.shm_manager:guard_opening",
          "Holds signals back while it waits for torch_shm_manager.", only=layout)
      for layout in ("torch-0.4", "torch-1.0")),

    Row(EACH, "{pin_loop}", "_caller.pin:loop",
        "Gives the loop our queues. If the program has replaced it, that is wrapped in turn."),

    Row(INSTANCE, "put get qsize empty close join_thread", "_caller.queues:TaskQueue",
        "Each queue of tasks writes to its worker's channel."),
    Row(INSTANCE, "put get qsize empty _reader.poll", "_caller.results:ResultQueue",
        "The queue of results reads the channels."),
    Row(INSTANCE, "get", "_caller.replacement:Places",
        "The queue that the iterator reads has a dead worker replaced."),
    Row(INSTANCE, "set is_set wait", "_caller.queues:Done",
        "The done event needs no lock."),
    Row(INSTANCE, "start", "_caller.launch:Launcher",
        "Each process starts with signals blocked."),
    Row(INSTANCE, "_popen.poll _popen.terminate", "_base.stdlib:Popen",
        "The program and the supervisor can both wait for a process, and `terminate` ends it."),
    Row(INSTANCE, "current_process()._config", "_base.stdlib:allowing_children",
        "A daemonic process can start a worker, and still says that it is daemonic."),

    Row(WORKER, "multiprocessing.process:BaseProcess.start", "_worker.children:allow",
        "Lets the dataset start a process, which dies with the worker."),
    Row(WORKER, "_signal:signal", "_worker.handlers:install",
        "Notes that the dataset has a handler of its own for a signal."),
    Row(WORKER, "os:fork", "_base.signals:at_fork",
        "Gives a dataset's forked child stock's handlers. From Python 3.7 a fork hook does that."),
    Row(WORKER, "_winapi:WaitForMultipleObjects", "_base.system:restart_calls",
        "A dataset's wait on a pipe goes on after a Ctrl-C.", only="nt"),
    Row(WORKER, "sys:unraisablehook", "_worker.handlers:take_over",
        "Asks for another try if the worker was told to unwind inside a callback."),
    Row(WORKER, "_set_worker_signal_handlers", "_worker.handlers:take_over",
        "torch's native handlers go in once, before ours."),
    Row(WORKER, "Subset.__getitems__ StackDataset.__getitems__", "_worker.samples:watch_loops",
        "Stop at a sample's end, at any depth."),
    Row(WORKER, "torch.storage:_StorageBase._new_shared",
        "_adapters.torch.allocator:Allocator",
        "Gives a collate function a segment for a large batch, and private memory for any other."),
    Row(WORKER, "Storage._share_filename_ Storage._new_using_filename",
        "_adapters.torch.shm_manager:guard_making",
        "Hold signals back while they wait for torch_shm_manager, before torch 1.1."),
)
# fmt: on
