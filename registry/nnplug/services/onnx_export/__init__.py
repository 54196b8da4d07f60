"""Writing subgraphs as ONNX, for the engines and compilers that read it."""

from nnplug_spec import IOnnxExporter, SubgraphView


class OnnxExporter(IOnnxExporter):
    """Writes opset 21, with the inputs `input_0`, ... and the outputs `output_0`, ....

    The `onnx` package is slow to import, so that waits until a backend asks for something.
    """

    def export(self, subgraph: SubgraphView) -> bytes:
        from nnplug.services.onnx_export.translation import translate

        return translate(subgraph).serialize()

    def refusal(self, subgraph: SubgraphView) -> str | None:
        from nnplug.services.onnx_export.translation import translate
        from nnplug.services.onnx_export.writer import ExportError

        try:
            translate(subgraph)
        except ExportError as error:
            return str(error)
        return None
