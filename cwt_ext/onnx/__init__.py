"""Export to ONNX."""

from cwt_ext.onnx.export import export_onnx

__all__ = ["export_onnx"]
