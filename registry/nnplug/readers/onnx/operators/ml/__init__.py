"""The numeric operators of `ai.onnx.ml`, which scikit-learn, XGBoost and LightGBM export."""

from nnplug.readers.onnx.operators.ml import features, linear, trees  # noqa: F401
