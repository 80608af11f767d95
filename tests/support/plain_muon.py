"""Muon in fp32 with Megatron's defaults, a matrix at a time, beside AdamW. It imports nothing from megamm."""

import torch

QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
SCALES = {
    "spectral": lambda outputs, inputs: max(outputs, inputs) ** 0.5,
    "unit_rms_norm": lambda outputs, inputs: (outputs / inputs) ** 0.5,
    "shape_scaling": lambda outputs, inputs: max(1, outputs / inputs) ** 0.5,
}


def newton_schulz(matrix, coefficients=QUINTIC):
    if matrix.shape[0] > matrix.shape[1]:
        return newton_schulz(matrix.T, coefficients).T
    x = matrix / matrix.norm().clamp_min(1e-7)
    for a, b, c in coefficients:
        square = x @ x.T
        x = a * x + (b * square + c * square @ square) @ x
    return x


def takes(model, name, routers=True):
    """Linear layers but the head, experts and routers."""
    path, _, leaf = name.rpartition(".")
    if path.endswith("mlp.gate"):
        return routers
    is_linear = isinstance(model.get_submodule(path), torch.nn.Linear) and leaf == "weight"
    return (is_linear and "lm_head" not in name) or (path.endswith(".experts") and "bias" not in leaf)


class PlainMuon(torch.optim.AdamW):
    """Takes the groups that have `muon`. One that has `experts` lists a tensor's matrices with it."""

    def __init__(self, groups, momentum=0.9, nesterov=False, scale="spectral", extra=1.0, coefficients=QUINTIC):
        super().__init__(groups, eps=1e-5)
        self.settings = momentum, nesterov, SCALES[scale], extra, coefficients

    @torch.no_grad()
    def step(self):
        momentum, nesterov, scale, extra, coefficients = self.settings
        for group in (group for group in self.param_groups if group["muon"]):
            (parameter,) = group["params"]
            if parameter.grad is None:
                continue
            gradient, parameter.grad = parameter.grad, None
            mean = group["mean"] = momentum * group.get("mean", 0) + (1 - momentum) * gradient
            direction = momentum * mean + (1 - momentum) * gradient if nesterov else mean
            parameter *= 1 - group["lr"] * group["weight_decay"]
            split = group.get("experts", lambda tensor: tensor if tensor.ndim == 3 else [tensor])
            for weight, matrix in zip(split(parameter), split(direction), strict=True):
                weight -= group["lr"] * extra * scale(*matrix.shape) * newton_schulz(matrix, coefficients)
        super().step()
