"""Loading, finishing and storing four neighbouring elements at a time."""

from typing import TypeAlias

from nnplug_opencl.codegen.epilogue import Epilogue
from nnplug_opencl.codegen.kernel import read_source
from nnplug_opencl.target import Target

Defines: TypeAlias = dict[str, int | str]


def ptx_level(target: Target) -> int:
    """Return the compute capability as one number, or 0 where there is no inline PTX."""
    major, minor = target.compute_capability or (0, 0)
    return major * 10 + minor


def has_tensor_cores(target: Target) -> bool:
    """Whether warps can multiply small matrices of halves, or of TF32, in one instruction."""
    return ptx_level(target) >= 80


def uses_tf32(target: Target) -> bool:
    """Whether the user allows TF32, and the device has tensor cores for it."""
    return target.tf32 and has_tensor_cores(target)


def instructions(target: Target) -> str:
    """Return `instructions.cl` and `warps.cl`, set up for the target."""
    sources = (read_source(__package__, name) for name in ("instructions.cl", "warps.cl"))
    return "\n".join([f"#define PTX_LEVEL {ptx_level(target)}", *sources])


def load_quad(element: str, target: Target) -> Defines:
    """Define `LOAD_QUAD(pointer)`, for a multiple of four elements into a tensor."""
    # NVIDIA's compiler makes four loads of a vload4.
    load = f"(*(global const {element}4 *)(pointer))" if target.aligned else "vload4(0, pointer)"
    return {"LOAD_QUAD(pointer)": load}


def finish_quads(
    epilogue: Epilogue, target: Target, columns: int, width: int, start: str = "0"
) -> Defines:
    """Define `FINISH_QUAD(sum, row, column)`, a `Y_QUAD`, and `STORE_QUAD(result, row, column)`.

    They reach `columns` of the output's `width`, counted from `start`. Both take a multiple of four
    as the column, and allow columns past the last.
    """
    element = epilogue.defines["Y_TYPE"]
    defines = {**epilogue.defines, "Y_QUAD": f"{element}4"}
    address = f"(y + ((row) * {width} + {start} + (column)))"
    if columns % 4:
        places = [f"min((uint)(column) + {n}, {columns - 1}u)" for n in range(4)]
        store = " ".join(
            f"if ((column) + {n} < {columns}) {address}[{n}] = (result).s{n};" for n in range(4)
        )
    else:
        places = [f"min((uint)(column) / 4, {columns // 4 - 1}u) * 4 + {n}" for n in range(4)]
        whole = f"*(global Y_QUAD *){address} = result" if target.aligned else None
        store = f"if ((column) < {columns}) {whole or f'vstore4(result, 0, {address})'};"
        if target.aligned and element in ("float", "ushort"):
            defines["ALONG_ROW(start, column)"] = f"{element}_from_quad(start, column)"
    parts = [f"FINISH((sum).s{n}, row, ({start} + {place}))" for n, place in enumerate(places)]
    return defines | {
        "FINISH_QUAD(sum, row, column)": f"(Y_QUAD)({', '.join(parts)})",
        "STORE_QUAD(result, row, column)": f"{{ {store} }}",
    }
