"""Kernels from plain autograd, one input and one output at a time."""

import copy

import numpy as np
import torch

from nnft import models


def called(model, x):
    result = model(**x) if isinstance(x, dict) else model(*x) if type(x) is tuple else model(x)
    return result if isinstance(result, torch.Tensor) else result[0]


def rows(x):
    if isinstance(x, dict):
        return [dict(zip(x, row, strict=True)) for row in rows(tuple(x.values()))]
    if isinstance(x, tuple):
        return list(zip(*map(rows, x), strict=True))
    return x.clone().split(1)


def jacobian(model, x, call=called, coupled=False):
    """The outputs, (inputs, outputs), and their gradients, (inputs, outputs, parameters)."""
    values, gradients = [], []
    for batch in [x] if coupled else rows(x):
        fresh = copy.deepcopy(model) if model.training else model
        trained = [p for p in fresh.parameters() if p.requires_grad]
        output = call(fresh, batch)
        values.append(output.detach().double().reshape(len(output), -1))
        for entry in output.flatten():
            found = torch.autograd.grad(entry, trained, retain_graph=True, materialize_grads=True)
            gradients.append(torch.cat([g.to_dense().double().flatten() for g in found]))
    values = torch.cat(values)
    return values.numpy(), torch.stack(gradients).reshape(*values.shape, -1).numpy()


def expected(model, x1, x2=None, blocks=False, **how):
    f, J = jacobian(model, x1, **how)
    g, K = (f, J) if x2 is None else jacobian(model, x2, **how)
    nngp, ntk = np.einsum("io,jp->ijop", f, g), np.einsum("ion,jpn->ijop", J, K, optimize=True)
    return [k if blocks else np.einsum("ijoo->ij", k) / f.shape[1] for k in (nngp, ntk)]


def assert_close(found, wanted, tolerance=1e-10):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def assert_exact(model, x1, x2=None, **keywords):
    found = models.kernel(model, x1, x2, **keywords)
    how = {name: keywords[name] for name in ("blocks", "call") if name in keywords}
    assert_close(found, expected(model, x1, x2, **how))
