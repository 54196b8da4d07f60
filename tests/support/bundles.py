"""A 1.0 plugin whose results come from what it compiled, and ways to take a bundle apart."""

import hashlib
import json
import os
import uuid
import zipfile
from pathlib import Path

import numpy as np
import onnx
from attrs import frozen

from nnplug.bundles.archive import write_archive
from support.ort import make_model

PLUGIN = """
import contextvars
import os
import threading
import time
from pathlib import Path

import nnplug_spec as spec

HERE = Path(__file__).parent


class Workload(spec.IWorkload):
    def __init__(self, program, info):
        self.program, self.info = program, info

    def execute(self):
        time.sleep(float(os.environ.get("ACME_SECONDS", 0)))
        assert self.program == b"negate %d" % self.info.node.output.info.size
        self.info.outputs[0].map()[...] = -self.info.inputs[0].map()


class Workloads(spec.IWorkloadFactory):
    def create_workload(self, layer, info):
        return Workload(layer.payload, info)


class Backend(spec.IBackendInternal):
    def __init__(self, setup):
        super().__init__(setup)
        if setup.options["library"]:
            (HERE / "opened").write_text(setup.options["library"])
        if os.environ.get("ACME_DEVICE") == "none":
            raise spec.BackendUnavailableError("no card is plugged in")

    @property
    def device_identity(self):
        return os.environ.get("ACME_DEVICE", "card A")

    def program(self, part):
        def build():
            with (HERE / "compiled").open("a") as log:
                log.write("x")
            return b"negate %d" % part.outputs[0].info.size

        if not os.environ.get("ACME_THREADS"):
            return self.setup.cache.get_or_build(part, build)
        found = []
        is_carried = os.environ["ACME_THREADS"] == "with context"
        context = contextvars.copy_context() if is_carried else contextvars.Context()

        def look_up():
            try:
                found.append(self.setup.cache.get_or_build(part, build))
            except spec.Error as error:
                found.append(error)

        thread = threading.Thread(target=context.run, args=[look_up])
        thread.start()
        thread.join()
        if isinstance(found[0], spec.Error):
            raise found[0]
        return found[0]

    def optimize_subgraph_view(self, subgraph):
        views = spec.OptimizationViews()
        for part in (subgraph.part([node]) for node in subgraph.nodes):
            try:
                views.add_precompiled(part, self.program(part))
            except spec.Error as error:
                views.add_failed(part, str(error))
        return views

    def create_workload_factory(self, registry):
        return Workloads()


@spec.hookimpl
def nnplug_backends(backend_id):
    negate = spec.Supports(
        spec.ElementwiseUnary, dtypes=[spec.DataType.FLOAT32], operation=spec.UnaryOperation.NEG
    )
    options = [spec.Option("level", 1, "How hard to try"), spec.Option("library", "", "To load")]
    return [
        spec.BackendDeclaration(
            id=backend_id,
            api_version=spec.BackendVersion(1, 0),
            layer_support=[negate],
            tensor_handle_factories=[spec.HOST_FACTORY_ID],
            options=options,
            create=Backend,
        )
    ]
"""


@frozen
class Acme:
    """One installation of the plugin. Each has a module of its own, so many can be imported."""

    folder: Path

    @classmethod
    def install(cls, parent, version="1.0", id="Acme", edit=lambda text: text):
        folder = parent / (module := f"acme_{uuid.uuid4().hex}")
        folder.mkdir()
        (folder / "pyproject.toml").write_text(
            f'[project]\nname = "{id.lower()}"\nversion = "{version}"\n'
            f'[project.entry-points."nnplug.api.1.0"]\n{id} = "{module}"\n'
        )
        (folder / f"{module}.py").write_text(edit(PLUGIN))
        return cls(folder)

    def __fspath__(self):
        return os.fspath(self.folder)

    def __str__(self):
        return str(self.folder)

    def compiled(self):
        """Return how many parts it has compiled since this was last asked."""
        log = self.folder / "compiled"
        count = len(log.read_text()) if log.exists() else 0
        log.unlink(missing_ok=True)
        return count


WEIGHTS = np.arange(1, 9, dtype=np.float32)


def small_model():
    """`y = -(x * WEIGHTS) + 1` for any number of rows. Acme takes the negation."""
    text = "(float[rows, 8] x) => (float[rows, 8] y) { a = Mul(x, w) b = Neg(a) y = Add(b, one) }"
    return make_model(text, w=WEIGHTS, one=np.float32(1))


def assert_right(network, rows=1):
    x = np.arange(8 * rows, dtype=np.float32).reshape(rows, 8)
    np.testing.assert_array_equal(network.run({"x": x})["y"], 1 - x * WEIGHTS)


def tables(folder, count, rows):
    """A model that adds up one row of each of some tables. They are sparse on the disk."""
    names = [f"t{index}" for index in range(count)]
    nodes = " ".join(f"g{name} = Gather({name}, i)" for name in names)
    total = f"y = Sum({', '.join(f'g{name}' for name in names)})"
    model = make_model(f"(int64[1] i) => (float[1, 1024] y) {{ {nodes} {total} }}")
    with (folder / "tables.bin").open("wb") as file:
        for index, name in enumerate(names):
            table = model.graph.initializer.add(name=name, dims=[rows, 1024], data_type=1)
            table.data_location = onnx.TensorProto.EXTERNAL
            table.external_data.add(key="location", value="tables.bin")
            table.external_data.add(key="offset", value=str(index * rows * 4096))
            file.seek(((index + 1) * rows - 1) * 4096)
            file.write(np.full(1024, index + 1, np.float32).tobytes())
    (folder / "tables.onnx").write_bytes(model.SerializeToString())
    return folder / "tables.onnx"


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def manifest_of(path):
    return json.loads(members_of(path)["manifest.json"])


def repack(path, members, seal=False):
    """Write the members as a sound archive. With `seal`, their checksums are made to agree."""
    if seal:
        names = [n for n in members if n != "SHA256SUMS" and not n.startswith("model/")]
        lines = (f"{hashlib.sha256(members[name]).hexdigest()}  {name}\n" for name in names)
        members = members | {"SHA256SUMS": "".join(lines).encode()}
    write_archive(path, {name: memoryview(data) for name, data in members.items()})


def edit_manifest(path, edit, seal=True):
    members, manifest = members_of(path), manifest_of(path)
    edit(manifest)
    repack(path, members | {"manifest.json": json.dumps(manifest).encode()}, seal)
