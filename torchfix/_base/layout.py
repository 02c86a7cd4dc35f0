"""What an adapter must say about a framework."""

from types import CodeType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from .naming import EventKeys, Locate, Source
from .protocols import Message, ProcessContext
from .settings import DEFAULT_GRACE

if TYPE_CHECKING:
    from .config import Config
    from .transfer import Transfer

SampleProbe = Callable[[], Tuple[bool, Sequence[MethodType], bool]]
Builder = Callable[["Construction", ProcessContext, "Config"], None]


class Construction(NamedTuple):
    """One call of the constructor that starts a framework's workers."""

    module: ModuleType
    instance: object
    init: Callable[..., None]  # It is bound to that instance.
    args: Sequence[Any]
    kwargs: Dict[str, Any]

    @property
    def loader(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("loader")


class Layout:
    """Names are relative to the framework's dataloader module. None means that it has none."""

    name = ""  # as in compat_matrix.yaml
    kind = ""  # what `status()` calls its loaders
    gate = ""  # the class whose constructor starts the workers
    is_pooled = False  # whether that is a loader with a `multiprocessing.Pool`, not an iterator

    context_global: Optional[str] = None  # without it, the loader has `multiprocessing_context`
    default_context = "multiprocessing"
    pin_loop: Optional[str] = None  # its first two arguments are its input and its output
    register_pids: Optional[str] = None  # gives the started workers to the SIGCHLD handler
    also_needs: Sequence[str] = ()  # further names that the table of patches has for it

    # The iterator's methods and attributes.
    shutdown = "_shutdown_workers"
    reset: Optional[str] = None
    data_queue = shutdown_flag = pin_thread = ""
    pids_flag: Optional[str] = None
    timeout: Optional[str] = None  # holds the loader's `timeout=`
    pin_flag: Optional[str] = None  # says whether a pin thread will run; without it, one does
    workers: Optional[str] = None  # lists the processes; without it, a death ends the iterator
    workers_status: Optional[str] = None  # lists whether each worker still gets tasks

    # The worker.
    worker_loop = ""
    worker_arguments: Sequence[str] = ()  # how the names of its first arguments begin
    task_argument = "index_queue"
    native_handlers: Optional[Tuple[str, str]] = None  # module and name of what installs them
    stop_message: Message = None

    def load(self) -> Builder:
        """Import and return the function that runs the constructor with workers of ours."""
        raise NotImplementedError

    @property
    def framework(self) -> str:
        return self.name.partition("-")[0]

    @property
    def iterator(self) -> Optional[str]:
        return None if self.is_pooled else self.gate

    def mismatch(self, module: ModuleType) -> Optional[str]:
        """Why the module does not have this layout, or None if it does."""
        methods = () if self.is_pooled else ("__next__", self.shutdown, "__del__")
        names = (self.gate, *(f"{self.gate}.{name}" for name in methods), self.context_global)
        names += (self.pin_loop, self.register_pids, self.worker_loop, *self.also_needs)
        for dotted in filter(None, names):
            try:
                getattr(*locate(module, dotted))
            except AttributeError:
                return f"{dotted} is missing"
        used = names_in(code_of(vars(getattr(module, self.gate)).get("__init__")))
        for name in self.constructor_names():
            if name not in used:
                return f"{self.gate}.__init__ does not use {name}"
        code = code_of(getattr(*locate(module, self.worker_loop)))
        found = code.co_varnames[: code.co_argcount] if code else ()
        expected = self.worker_arguments
        if len(found) < len(expected) or not all(map(str.startswith, found, expected)):
            return f"{self.worker_loop} does not take ({', '.join(expected)}, ...)"
        return None

    def constructor_names(self) -> Sequence[str]:
        names = ("Process", self.data_queue, self.shutdown_flag, self.pin_thread, self.pids_flag)
        return [*filter(None, names), self.context_global or "multiprocessing_context"]

    # The constructor.

    def worker_count(self, call: Construction) -> int:
        return getattr(call.loader, "num_workers", 0)

    def dataset(self, call: Construction) -> object:
        return getattr(call.loader, "dataset", None)

    def loader(self, call: Construction) -> object:
        """The object by which `release` and the totals know the loader."""
        return call.loader

    def is_stream(self, call: Construction) -> bool:
        """Whether the dataset is an iterable one."""
        return False

    def can_replace(self, call: Construction) -> bool:
        """Whether a new worker, given a dead one's tasks, would load the same batches."""
        return not self.is_stream(call)

    def stands_for(self, thing: Any) -> Sequence[object]:
        """The iterator, pool or `loader` that this argument of `release` means."""
        return (thing,)

    def starts_workers_at_once(self, loader: Any) -> bool:
        """Whether the constructor runs nothing that can block before it starts a worker."""
        return False

    def restart_arguments(self, loader: object) -> Sequence[object]:
        """The constructor's arguments, to give a persistent iterator new workers."""
        return (loader,)

    def skip_exit_hook(self, iterator: Any) -> None:
        """Called before the constructor, if the framework's exit hook would only repeat ours."""

    def pins(self, iterator: Any) -> bool:
        """Whether a pin thread will run. This and the next two are asked at the first worker."""
        return self.pin_flag is None or bool(getattr(iterator, self.pin_flag, False))

    def prefetch_factor(self, iterator: object) -> int:
        return getattr(iterator, "_prefetch_factor", 2)

    def is_in_order(self, iterator: object) -> bool:
        return bool(getattr(iterator, "_in_order", True))

    def after_init(self, iterator: Any) -> None:
        pass

    # The end of the workers.

    def stop_seconds(self, busy: int) -> float:
        """How long the framework's own shutdown can give a worker, when that many are busy."""
        return DEFAULT_GRACE

    def unregister_pids(self, key: int) -> None:
        """Undo `register_pids`, unless that is already done."""

    def prepare_exit(self) -> None:
        """Called once the framework is imported, and in each worker. It may be repeated."""

    def shares_by_file(self) -> bool:
        """Whether a batch that nobody unpickles leaves files in shared memory."""
        return False

    # Messages and errors.

    def is_task(self, message: Message) -> bool:
        """Whether this is a batch's number with its task or its result."""
        return type(message) is tuple and len(message) == 2 and type(message[0]) is int

    def is_resume(self, message: Message) -> bool:
        """Whether this asks a worker to begin an epoch, or acknowledges that."""
        return type(message).__name__ == "_ResumeIteration"

    def ends_stream(self, message: Message) -> bool:
        """Whether a worker says with this that its iterable has ended."""
        return False

    def indices(self, task: Any) -> Any:
        return task

    def with_indices(self, task: Any, indices: List[object]) -> object:
        return indices

    def failed_batch(self, batch: int, worker: int, error: BaseException) -> Message:
        """A worker's message that has `next()` raise this in that batch's turn, if there is one."""

    def error_in(self, message: Message) -> Optional[Tuple[type, str]]:
        """The type and text of the dataset's error, if that is what a worker's message holds."""
        return None

    def note_origin(self, message: Message, origin: str, keys: EventKeys) -> None:
        """Have that error say, in the main process, which worker and sample it has come from."""

    def locator(self, dataset: object, is_workers_own: bool) -> Locate:
        """A function that tells where the sample with an index is stored."""
        name = type(dataset).__name__
        return lambda index: Source(name, index)

    def transfer(self, config: "Config") -> "Transfer":
        from .transfer import Transfer

        return Transfer()

    def sharing_obstacle(self) -> Optional[str]:
        """Why the fix `shared_memory` cannot apply in full."""
        return f"{self.framework} shares memory in its own way"

    def is_timeout(self, error: BaseException) -> bool:
        return False

    # The worker.

    def sample_probe(self, args: Sequence[Any]) -> SampleProbe:
        """From the worker loop's arguments, a function to call after `worker_init_fn`.

        It says where the framework's own code loops over a batch's samples: whether the worker's
        loop does, and otherwise which bound methods of datasets that wrap datasets. Last comes
        whether those may end a batch early.
        """
        return lambda: (True, (), True)


def locate(owner: object, dotted: str) -> Tuple[object, str]:
    """The object that has the last part of a dotted name, and that part."""
    *path, name = dotted.split(".")
    for step in path:
        owner = getattr(owner, step)
    return owner, name


def code_of(function: object) -> Optional[CodeType]:
    while hasattr(function, "__wrapped__"):  # A profiler or a tracer may have patched it.
        function = function.__wrapped__
    return getattr(function, "__code__", None)


def names_in(code: Optional[CodeType]) -> List[str]:
    """The names that it uses, also in comprehensions, where torch 0.4 makes its processes."""
    if not isinstance(code, CodeType):
        return []
    return [*code.co_names, *(name for each in code.co_consts for name in names_in(each))]
