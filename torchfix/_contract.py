"""What an adapter tells the rest of the package about its framework.

Runs anywhere. It is loaded during `import torch`, so it imports little.

No code outside `_adapters` knows a private name of torch's. It asks one of four objects instead:

    Layout         What are the iterator, its queues and its worker loop called in this release?
    Construction   What kind of loader is this call of the iterator's constructor for?
    Messages       What is this thing on a queue: a task, a batch, an error?
    Transfer       How are its tensors pickled for the other process?

The base classes give the answers for a framework that has nothing special. An adapter overrides
what differs. `Any` stands for an object of the framework's or of the program's.
"""

from functools import wraps
from types import MethodType, ModuleType
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from ._base import frames
from ._base.protocols import Message, ProcessContext
from ._base.settings import DEFAULT_GRACE

NO_BATCH = -1  # as the batch number of a message that is neither a task nor its result


class Source(NamedTuple):
    """Where a sample is stored. After `random_split`, the sampler's index leads to another file."""

    dataset: str  # the name of its class
    key: object  # the sample's index there
    parts: Tuple[int, ...] = ()  # its dataset's position in each ConcatDataset, outermost first
    is_wrapped: bool = False  # whether that is another dataset than the loader's own


Locate = Callable[[object], Optional[Source]]  # from a sampler's index; None if that is not known
EventKeys = Dict[str, object]  # what a line of the log file has besides its text
ReducerTable = Dict[type, Callable[[Any], object]]  # a pickler's `dispatch_table`
SampleProbe = Callable[[], Tuple[bool, Sequence[MethodType], bool]]  # see `Layout.sample_probe`
Builder = Callable[["Construction", ProcessContext, "Config"], None]  # see `Layout.load`


class Construction:
    """One call of the constructor that starts a framework's workers."""

    def __init__(
        self, site: "Site", instance: Any, args: Sequence[Any], kwargs: Dict[str, Any]
    ) -> None:
        self.patched_class: type = site.owner
        self.instance, self.args, self.kwargs = instance, args, kwargs
        self.init: Callable[..., None] = site.bind(instance)  # the framework's own constructor

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def loader(self) -> Any:
        """The object by which `release` and the totals know the loader."""
        return self.argument(0, "loader")

    def worker_count(self) -> int:
        return getattr(self.loader(), "num_workers", 0)

    def dataset(self) -> object:
        return getattr(self.loader(), "dataset", None)

    def is_stream(self) -> bool:
        """Whether the dataset is an iterable one."""
        return False

    def can_replace(self) -> bool:
        """Whether a new worker, given a dead one's tasks, would load the same batches."""
        return not self.is_stream()

    def starts_workers_at_once(self) -> bool:
        """Whether the constructor runs nothing that can block before it starts a worker."""
        return False

    def skip_exit_hook(self) -> None:
        """Called before the constructor, if the framework's exit hook would only repeat ours."""

    def after_init(self) -> None:
        """Called after the constructor, if it has started workers of ours."""


class Messages:
    """The shape of what a framework puts on its queues. Most are `(batch number, contents)`."""

    stop: Message = None  # tells a worker's loop to return

    def is_task(self, message: Message) -> bool:
        """Whether this is a batch's number with its task or its result."""
        return type(message) is tuple and len(message) == 2 and type(message[0]) is int

    def batch_of(self, message: Message) -> int:
        return message[0] if self.is_task(message) else NO_BATCH

    def is_resume(self, message: Message) -> bool:
        """Whether this asks a persistent worker to begin an epoch, or acknowledges that."""
        return False

    def ends_stream(self, message: Message) -> bool:
        """Whether a worker says with this that its iterable has ended."""
        return False

    def indices(self, task: Any) -> Any:
        """The sampler's indices in a task."""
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


class Reducers:
    """An adapter's additions to multiprocessing's pickler, for one message or one start."""

    extra: ReducerTable = {}  # for types that have no reducer of the program's
    dumps: Optional[Callable[[Message], memoryview]] = None  # in the place of the plain pickling

    def add_to(self, table: ReducerTable) -> None:
        """Called for each pickler, before it pickles."""
        for kind, reducer in self.extra.items():
            table.setdefault(kind, reducer)

    def close(self) -> None:
        """Called for a loader's start, once its workers have what was pickled."""


class Transfer:
    """How one process of a loader sends tensors. Each worker has one, and so has the group."""

    has_segments = False  # whether batches go without the framework's own shared memory

    def for_message(self) -> Reducers:
        return Reducers()

    def for_start(self, arguments: object) -> Reducers:
        """For these arguments of a loader's workers, unless these are forked."""
        return Reducers()

    def for_worker(self) -> object:
        """Something that a new worker has to unpickle before the dataset."""

    def prepare_worker(self) -> None:
        """Called in a worker, before the framework's loop."""

    def give_back(self) -> bool:
        """An idle worker frees the memory that no batch is in. True if it has some left."""
        return False

    def shares_by_file(self) -> bool:
        """Whether a batch that nobody unpickles leaves files in shared memory."""
        return False


class Layout:
    """The internals of a run of releases that have the same private names.

    Names are relative to the framework's dataloader module. None means that it has no such thing.
    """

    name = ""  # as in compat_matrix.yaml
    kind = ""  # what `status()` calls its loaders
    construction, messages = Construction, Messages()

    patched_class = ""  # the class whose constructor starts the workers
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
    pids_flag: Optional[str] = None  # says whether `register_pids` has to be undone
    timeout: Optional[str] = None  # holds the loader's `timeout=`
    pin_flag: Optional[str] = None  # says whether a pin thread will run; without it, one does
    workers: Optional[str] = None  # lists the processes; without it, a death ends the iterator
    workers_status: Optional[str] = None  # lists whether each worker still gets tasks
    prefetch_factor, in_order = "_prefetch_factor", "_in_order"  # Older releases lack both.

    # The worker.
    worker_loop = ""
    worker_arguments: Sequence[str] = ()  # how the names of its first arguments begin
    task_argument = "index_queue"
    native_handlers: Optional[Tuple[str, str]] = None  # module and name of what installs them

    @property
    def framework(self) -> str:
        return self.name.partition("-")[0]

    @property
    def iterator(self) -> Optional[str]:
        return None if self.is_pooled else self.patched_class

    def mismatch(self, module: ModuleType) -> Optional[str]:
        """Why the module does not have this layout, or None if it does.

        A version number is not enough: vendors ship forks of torch, and other libraries patch it.
        """
        kind, methods = self.patched_class, ("__next__", self.shutdown, "__del__")
        names = (kind, *(f"{kind}.{name}" for name in methods if self.iterator))
        others = (self.context_global, self.pin_loop, self.register_pids, self.worker_loop)
        for dotted in filter(None, (*names, *others, *self.also_needs)):
            try:
                getattr(*frames.resolve(module, dotted))
            except AttributeError:
                return f"{dotted} is missing"
        used = frames.names_in(frames.code_of(vars(getattr(module, kind)).get("__init__")))
        for name in self.constructor_names():
            if name not in used:
                return f"{kind}.__init__ does not use {name}"
        found = frames.parameters(getattr(*frames.resolve(module, self.worker_loop)))
        expected = self.worker_arguments
        if len(found) < len(expected) or not all(map(str.startswith, found, expected)):
            return f"{self.worker_loop} does not take ({', '.join(expected)}, ...)"
        return None

    def constructor_names(self) -> Sequence[str]:
        """The names that the constructor's code has to use."""
        names = ("Process", self.data_queue, self.shutdown_flag, self.pin_thread, self.pids_flag)
        return [*filter(None, names), self.context_global or "multiprocessing_context"]

    def load(self) -> Builder:
        """Import and return the function that runs the constructor with workers of ours."""
        raise NotImplementedError

    def transfer(self, config: "Config") -> Transfer:
        return Transfer()

    def sharing_obstacle(self) -> Optional[str]:
        """Why the fix `shared_memory` cannot apply in full."""
        return f"{self.framework} shares memory in its own way"

    def stands_for(self, thing: Any) -> Sequence[object]:
        """The iterator, pool or `Construction.loader` that this argument of `release` means."""
        return (thing,)

    def restart_arguments(self, loader: object) -> Sequence[object]:
        """The constructor's arguments, to give a persistent iterator new workers."""
        return (loader,)

    def pins(self, iterator: Any) -> bool:
        """Whether a pin thread will run. The constructor has got as far as its first worker."""
        return self.pin_flag is None or bool(getattr(iterator, self.pin_flag, False))

    def is_timeout(self, error: BaseException) -> bool:
        """Whether this is the error of the loader's own `timeout=`."""
        return False

    def stop_seconds(self, busy: int) -> float:
        """How long the framework's own shutdown can give a worker, when that many are busy."""
        return DEFAULT_GRACE

    def unregister_pids(self, key: int) -> None:
        """Undo `register_pids`, unless that is already done."""

    def prepare_exit(self) -> None:
        """Called once the framework is imported, and in each worker. It may be repeated."""

    def locator(self, dataset: object, is_workers_own: bool) -> Locate:
        """A function that tells where the sample with an index is stored."""
        name = type(dataset).__name__
        return lambda index: Source(name, index)

    def sample_probe(self, args: Sequence[Any]) -> SampleProbe:
        """From the worker loop's arguments, a function to call after `worker_init_fn`.

        To stop at a sample's end, we have to know where the framework loops over a batch's samples.
        The function gives three things: whether the worker's loop does so itself, otherwise the
        bound methods that do in datasets that wrap datasets, and whether those may end early.
        """
        return lambda: (True, (), True)


class Fixes(NamedTuple):
    """Which of `settings.FIXES` are on."""

    interrupts: bool
    shutdown: bool
    pin_loop: bool
    worker: bool
    dead_worker: bool
    stall_report: bool
    shared_memory: bool
    inherited_garbage: bool
    file_positions: bool
    spawning: bool


class Config(NamedTuple):
    """The layout and the settings of one iterator, fixed for its life. Workers get a copy."""

    layout: Layout
    fixes: Fixes
    grace: Optional[float]  # TORCHFIX_GRACE_SECONDS, if that is set
    stall: float  # the seconds until a stall is reported, or 0 for never
    method: str  # the start method
    is_method_by_setting: bool  # whether TORCHFIX_START_METHOD has chosen it
    size: int = 0  # the number of workers
    timeout: float = 0  # TORCHFIX_TIMEOUT_SECONDS, if that applies to this loader
    dataset: str = ""  # the name of its class
    is_stream: bool = False  # whether that is an iterable dataset
    retries: int = 0  # TORCHFIX_RETRIES

    @property
    def survives_death(self) -> bool:
        """Whether the iterator can go on after a worker's death. With the fix `shutdown` off, the
        workers share torch's done event, whose lock the dead one may hold."""
        return bool(self.layout.workers) and self.fixes.dead_worker and self.fixes.shutdown


# Each row of `_patching/table.py` names a function that makes a replacement. This is what that
# function gets.

# As wrapt calls it: the original, the instance if that is a method, and the arguments.
Wrapper = Callable[[Any, Any, Sequence[Any], Dict[str, Any]], object]
_MARK = "_torchfix_wrapper"


class Site:
    """A name that is about to be replaced, in a framework's class or in a module."""

    def __init__(self, layout: Layout, owner: Any, name: str) -> None:
        self.layout, self.owner, self.name = layout, owner, name
        self.original = vars(owner).get(name)  # None if the class inherits it

    def bind(self, instance: object) -> Callable[..., Any]:
        """The method that ours replaces."""
        original = self.original
        if original is None:  # It is looked up each time, as a profiler may patch the base later.
            original = getattr(super(self.owner, instance), self.name)
        elif hasattr(original, "__get__"):
            original = original.__get__(instance)
        return original  # type: ignore[no-any-return]

    def method(self, ours: Callable[..., object]) -> Callable[..., object]:
        """Give our method the name and signature of the one that it replaces, and mark it."""
        wraps(getattr(self.owner, self.name))(ours)
        # If another library wraps ours in turn, `wraps` copies this mark to its function. So the
        # mark is our code object, which that function does not have.
        setattr(ours, _MARK, ours.__code__)
        return ours


def is_frameworks(method: Any, owner: type) -> bool:
    """Whether this is the class's own method, under no wrapper but ours."""
    while vars(method).get(_MARK, _MARK) is getattr(method, "__code__", None):
        method = method.__wrapped__
    return bool(getattr(method, "__globals__", {}).get("__name__") == owner.__module__)


def wrapper(function: Wrapper) -> Callable[[Site], object]:
    """Turn a wrapt wrapper into what makes a replacement. It never wraps itself."""

    def make(site: Site) -> object:
        if getattr(site.original, "_self_wrapper", None) is function:
            return None
        import wrapt  # This takes up to 110 ms, so it waits for the first loader with workers.

        return wrapt.FunctionWrapper(site.original, function)

    return wraps(function)(make)
