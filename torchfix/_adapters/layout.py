"""What an adapter must say. Dotted names are relative to the framework's dataloader module."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Optional, Sequence, Tuple


def locate(module: "Any", dotted: str) -> "Tuple[Any, str]":
    *path, name = dotted.split(".")
    for step in path:
        module = getattr(module, step)
    return module, name


def release_of(version: str) -> "Tuple[int, ...]":
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def code_of(function: "Any") -> "Any":
    while hasattr(function, "__wrapped__"):  # a profiler's or a tracer's patch
        function = function.__wrapped__
    return getattr(function, "__code__", None)


def _names_in(code: "Any") -> "Sequence[str]":
    """With those of its comprehensions, in which torch 0.4 makes its processes."""
    inner = (name for each in getattr(code, "co_consts", ()) for name in _names_in(each))
    return [*getattr(code, "co_names", ()), *inner]


class Layout:
    name = ""  # as in compat_matrix.yaml
    gate = ""  # the class whose constructor starts the workers
    pooled = False  # whether that is a loader with a `multiprocessing.Pool`, not an iterator

    # The seams, in the main process.
    context_global: "Optional[str]" = None  # or else the loader has `multiprocessing_context`
    default_context = "multiprocessing"
    queue_classes: "Sequence[str]" = ()  # that the module makes without a context
    signal_global: "Optional[str]" = None  # `signal`, where the constructor must not use it
    pin_loop: "Optional[str]" = None  # its first two arguments are its input and its output
    register_pids: "Optional[str]" = None  # with the SIGCHLD handler, once all workers have started
    shared_index_queue = False

    # The iterator's methods and attributes.
    shutdown = "_shutdown_workers"
    reset: "Optional[str]" = None
    data_queue = shutdown_flag = pin_thread = ""
    pids_flag: "Optional[str]" = None
    pin_flag: "Optional[str]" = None  # says whether a pin thread will run, if not always

    # The worker.
    worker_loop = ""
    worker_arguments: "Sequence[str]" = ()  # how the names of its first arguments begin
    native_handlers: "Optional[Tuple[str, str]]" = None  # module and name of what installs them
    stop_message: "Any" = None

    @classmethod
    def mismatch(cls, module: "Any") -> "Optional[str]":
        """Why the module does not have this layout, or None if it does."""
        methods = () if cls.pooled else ("__next__", cls.shutdown, "__del__")
        seams = (cls.context_global, cls.signal_global, cls.pin_loop, cls.register_pids)
        names = (cls.gate, *(f"{cls.gate}.{name}" for name in methods), *seams)
        for dotted in filter(None, (*names, cls.worker_loop, *cls.queue_classes)):
            try:
                getattr(*locate(module, dotted))
            except AttributeError:
                return f"{dotted} is missing"
        used = _names_in(code_of(vars(getattr(module, cls.gate)).get("__init__")))
        for name in cls.constructor_names():
            if name not in used:
                return f"{cls.gate}.__init__ does not use {name}"
        code = code_of(getattr(*locate(module, cls.worker_loop)))
        found = code.co_varnames[: code.co_argcount] if code else ()
        expected = cls.worker_arguments
        if len(found) < len(expected) or not all(map(str.startswith, found, expected)):
            return f"{cls.worker_loop} does not take ({', '.join(expected)}, ...)"
        return None

    @classmethod
    def constructor_names(cls) -> "Sequence[str]":
        names = ("Process", cls.data_queue, cls.shutdown_flag, cls.pin_thread, cls.pids_flag)
        return [*filter(None, names), cls.context_global or "multiprocessing_context"]

    @classmethod
    def uses_workers(cls, args: "Sequence[Any]", kwargs: "Dict[str, Any]") -> bool:
        return cls.worker_count(args, kwargs) > 0

    @classmethod
    def loader(cls, args: "Sequence[Any]", kwargs: "Dict[str, Any]") -> "Any":
        return args[0] if args else kwargs.get("loader")

    @classmethod
    def worker_count(cls, args: "Sequence[Any]", kwargs: "Dict[str, Any]") -> int:
        return getattr(cls.loader(args, kwargs), "num_workers", 0)

    @classmethod
    def pins(cls, iterator: "Any") -> bool:
        """Whether a pin thread will run. The constructor has got as far as its first worker."""
        return cls.pin_flag is None or bool(getattr(iterator, cls.pin_flag, False))

    @classmethod
    def roles(cls) -> "Dict[str, int]":
        """Where in a worker's arguments its tasks, its results and the done event are."""
        names = {"index_queue": "tasks", "key_queue": "tasks", "data_queue": "results"}
        names["done_event"] = "done"
        return {names[name]: at for at, name in enumerate(cls.worker_arguments) if name in names}

    @classmethod
    def grace_after_epoch(cls, grace: float, workers: int) -> float:
        """How long workers have to exit once they have delivered everything."""
        return grace

    @classmethod
    def restart_arguments(cls, loader: "Any") -> "Tuple[Any, ...]":
        """The constructor's arguments, to give a persistent iterator new workers."""
        return (loader,)

    @classmethod
    def overrides(cls, keeps_batch: "Callable[[Any], bool]") -> "Dict[str, Any]":
        """Further methods for the iterator. Each is made from what binds the original."""
        return {}

    @classmethod
    def read_from(cls, iterator: "Any", pinned: "Any") -> None:
        """Have the iterator wait on our queue for what the pin thread puts out."""
        setattr(iterator, cls.data_queue, pinned)

    @classmethod
    def skip_exit_hook(cls, iterator: "Any") -> None:
        """Before the constructor, if the framework's exit hook would only repeat ours."""

    @classmethod
    def after_init(cls, iterator: "Any") -> None:
        pass

    @classmethod
    def prepare_exit(cls) -> None:
        """Called in each process that sends or receives batches, perhaps many times."""

    @classmethod
    def unregister(cls, key: int) -> None:
        """Undo `register_pids`, unless that is already done."""

    @classmethod
    def is_timeout(cls, error: BaseException) -> bool:
        return False

    @classmethod
    def rank(cls) -> "Optional[int]":
        return None

    @classmethod
    def shares_by_file(cls) -> bool:
        """Whether a batch that nobody unpickles leaves files in shared memory."""
        return False

    @classmethod
    def starts_workers_at_once(cls, loader: "Any") -> bool:
        """Whether the constructor runs nothing that can block before it starts a worker."""
        return False

    @classmethod
    def prefetch_factor(cls, iterator: "Any") -> int:
        """How many tasks each worker has at a time. The constructor is at its first worker."""
        return getattr(iterator, "_prefetch_factor", 2)

    @classmethod
    def in_order(cls, iterator: "Any") -> bool:
        return bool(getattr(iterator, "_in_order", True))

    @classmethod
    def is_quick_tensor(cls, thing: "Any") -> bool:
        """Whether this is a plain tensor that pickles with little or no copying."""
        return False

    @classmethod
    def failed_batch(cls, batch: int, worker: int, error: Exception) -> "Any":
        """A worker's message that has `next()` raise this in that batch's turn, if there is one."""

    @classmethod
    def error_in(cls, message: "Any") -> "Optional[Tuple[type, str]]":
        """The type and text of the dataset's error, if that is what a worker's message holds."""
        return None

    @classmethod
    def call_task(cls, function: "Any", arguments: "Sequence[Any]") -> "Tuple[Any, bool]":
        """Run a pool's task. Gives its result, and whether the loader expects that as a pickle."""
        return function(*arguments), False

    @classmethod
    def is_task(cls, message: "Any") -> bool:
        """False for the framework's other messages, and for any that a subclass has made up."""
        return type(message) is tuple and len(message) == 2 and type(message[0]) is int

    @classmethod
    def is_resume(cls, message: "Any") -> bool:
        """Whether this asks a persistent worker for a new epoch, or acknowledges that."""
        return type(message).__name__ == "_ResumeIteration"

    @classmethod
    def is_dataset(cls, thing: "Any") -> bool:
        return any(base.__name__ == "Dataset" for base in type(thing).__mro__)

    @classmethod
    def indices(cls, task: "Any") -> "Any":
        return task

    @classmethod
    def with_indices(cls, task: "Any", indices: "Any") -> "Any":
        return indices

    @classmethod
    def sample_probe(cls, args: "Sequence[Any]") -> "Callable[[], Tuple[bool, Sequence[Any]]]":
        """From the worker loop's arguments, a function to call after `worker_init_fn`.

        It says where the framework's own code loops over a batch's samples: whether the worker's
        loop does, and otherwise which bound methods of datasets that wrap datasets.
        """
        return lambda: (True, ())
