"""Runs exported models with ONNX Runtime."""

import onnx
import onnxruntime


def run_onnx_model(proto, input_feed):
    """Validate `proto` and the declared shapes of its outputs, and return the outputs for `input_feed` by name."""
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    outputs = {}
    for declaration, values in zip(session.get_outputs(), session.run(None, input_feed), strict=True):
        assert list(values.shape[1:]) == declaration.shape[1:]
        outputs[declaration.name] = values
    return outputs
