"""OpenCL: the fast backend, for GPUs and CPUs.

- `support`, `merging`: the rules and fusions, and larger groups of layers.
- `layers`: from a layer to a list of `Kernel`s, which are plain data.
- `problems`: convolutions and matrix products, as they are put to a kernel family.
- `cpu`, `gpu`: the two families' kernels for those. Tile sizes come from the layer's shape and the
  device's properties. What a family leaves goes to a direct kernel that takes anything.
- `codegen`: loops, indices, formulas and the epilogue, which both families use.
- `handles`, `factories`, `memory`, `transfers`: tensors, buffers, the queue and copies.
- `devices`, `limits`, `pocl`: choosing a device, keeping within its limits, and setting up PoCL.
- `target`, `weights`: what generators may know of the device, and of constants.
- `compiler`, `programs`: building and caching programs.
- `launching`: workloads, and the ways to launch their kernels.

To check the kernels' memory accesses, install Oclgrind and run
`pytest tests/plugins/opencl -k oclgrind`.
"""

from nnplug_opencl.environment import default_variables
from nnplug_opencl.ids import FACTORY_ID, IMPORT_FACTORY_ID
from nnplug_opencl.support import FUSIONS, LAYER_SUPPORT
from nnplug_spec import (
    BackendDeclaration,
    BackendSetup,
    BackendUnavailableError,
    BackendVersion,
    IBackendInternal,
    Option,
    hookimpl,
)

__all__ = ["FACTORY_ID", "IMPORT_FACTORY_ID"]

_OPTIONS = (
    Option("device", "auto", "gpu, cpu, a device's number or part of its name; auto prefers a GPU"),
    Option(
        "kernels",
        "auto",
        "the kernel family; portable is the device's own, with no special instructions",
        choices=("auto", "cpu", "gpu", "portable"),
    ),
    Option(
        "tf32", False, "let a GPU's tensor cores round the operands of float32 products to TF32"
    ),
    Option("share_host_memory", True, "work on host arrays where they lie, if the device can"),
)


def _create(setup: BackendSetup) -> IBackendInternal:
    # Importing pyopencl loads the OpenCL library, which declaring the backend must not need.
    try:
        # pyopencl's own cache is a database in the user's home, and fails if that is read-only.
        with default_variables(PYOPENCL_NO_CACHE="1"):
            from nnplug_opencl.backend import ClBackend
    except ImportError as error:
        raise BackendUnavailableError(
            f"pyopencl cannot be imported: {error}. Reinstall it with: pip install -U pyopencl"
        ) from error
    return ClBackend(setup)


@hookimpl
def nnplug_backends() -> list[BackendDeclaration]:
    """Declare the backend."""
    return [
        BackendDeclaration(
            id="OpenCL",
            api_version=BackendVersion(1, 1),
            description="Generated OpenCL kernels, for GPUs and CPUs",
            layer_support=LAYER_SUPPORT,
            fusions=FUSIONS,
            tensor_handle_factories=[FACTORY_ID, IMPORT_FACTORY_ID],
            options=_OPTIONS,
            create=_create,
        )
    ]
