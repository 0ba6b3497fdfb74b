"""Each Python process under `p2pd run` starts with this, as its `sitecustomize`.

It arranges for p2pd to step in once the program has imported PyTorch, and then makes way for the real `sitecustomize`.
The package's entry point does the former too. This is for where that cannot: if PyTorch's autoloading is off, and if
this Python lacks the package, in which case a job must not go on with Gloo as if all were well.

Any Python may run this, so it keeps to the syntax of 2.7, and at its start imports nothing new.
"""

import os
import sys

MISSING = (
    "p2pd run cannot put this Gloo group on p2pd, because %s lacks the Python package p2pd-tensor (%s). "
    "Install that with its pip. The p2pd binary and the .deb do not include it"
)


def report_use():
    """Tell `p2pd run` that it need not warn of a job that has passed it by."""
    import socket

    for name in os.environ.get("P2PD_RUN", "").split(os.pathsep):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as keeper:
            keeper.setblocking(False)
            if keeper.connect_ex("\0" + name[1:]) == 0:
                try:  # noqa: SIM105
                    keeper.send(b"used")
                except OSError:  # Its queue is full, so it has been told.
                    pass


def refuse_gloo(c10d, cause):
    """Make a group that asks for Gloo fail. One of NCCL's goes on, since it may find the plugin without the package."""
    make_group = c10d._new_process_group_helper

    def make_unless_gloo(*args, **named):
        report_use()
        backend = args[3] if len(args) > 3 else named["backend"]
        config = getattr(c10d, "BackendConfig", str)(backend)
        if "gloo" in str(config):
            raise RuntimeError(MISSING % (sys.executable, cause))
        return make_group(*args, **named)

    c10d._new_process_group_helper = make_unless_gloo


def step_in():
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if not hasattr(c10d, "_new_process_group_helper"):  # This PyTorch was built without torch.distributed.
        return
    try:
        import _p2pd_run
    except ImportError as error:
        refuse_gloo(c10d, str(error))
    else:
        _p2pd_run.install()


class AfterTorch:
    """A finder that leaves PyTorch to the other finders, and has their loader call `step_in` when it is done."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self.follow(spec.loader)
                return spec
        return None

    def follow(self, loader):
        execute = getattr(loader, "exec_module", None)
        if execute is None:  # It is only a folder that is called torch.
            return

        def execute_and_step_in(module):
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                step_in()

        loader.exec_module = execute_and_step_in


def make_way():
    """Leave sys.path and sys.modules as they would have been, and import the `sitecustomize` that this one hides."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    sys.path_importer_cache.pop(folder, None)

    # Python 2 empties a module that nothing refers to, even while it runs.
    _this = sys.modules.pop("sitecustomize")
    # If there is none, `site` gets the very ImportError that it expects.
    __import__("sitecustomize")


if sys.version_info[0] > 2:
    sys.meta_path.insert(0, AfterTorch())
make_way()
