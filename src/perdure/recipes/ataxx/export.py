"""A network as an ONNX file, which is kept only if onnxruntime gives what torch gives."""

import copy
import logging
import warnings
from pathlib import Path

import numpy as np
import torch

from perdure.recipes.ataxx.inputs import planes_of
from perdure.recipes.ataxx.matches import numbered_keys, openings
from perdure.recipes.ataxx.network import Network
from perdure.recipes.ataxx.notation import START
from perdure.recipes.ataxx.states import Ataxx
from perdure.recipes.extras import require
from perdure.recipes.files import write_whole

#: Relative to the size of an output, or to 1 if that is larger.
TOLERANCE = 1e-3


class Mismatch(RuntimeError):
    pass


def export(model: Network, path: Path) -> float:
    """Returns the largest difference, over openings, middle games and endings."""
    require("ataxx", "onnxruntime", "onnxscript")
    import onnxruntime

    model = copy.deepcopy(model).cpu().eval()
    keys = numbered_keys(0, 0, 16)
    states = np.concatenate([openings(Ataxx(), [START], plies, keys, jumps=True) for plies in (2, 40, 150)])
    planes = planes_of(states)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            model,
            (torch.from_numpy(planes[:2]),),
            input_names=["planes"],
            output_names=["logits", "value"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of whoever exports.
    content = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    outputs = zip(session.run(None, {"planes": planes}), model.judge(states), strict=True)
    difference = float(np.max([np.max(abs(theirs - ours) / np.maximum(abs(ours), 1)) for theirs, ours in outputs]))
    if not difference <= TOLERANCE:
        raise Mismatch(f"onnxruntime differs from torch by {difference:.3g}, so {path} was not written.")
    write_whole(path, content)
    return difference
