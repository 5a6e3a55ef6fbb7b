"""What `version1.xtr` was exported from, with `arguments()` for both backends."""

import numpy as np

import xtensor as xt

TABLE = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def arguments():
    return {"ids": np.int32([3, 0, 1]), "x": np.float32([1e-45, 2.75, -1])}, 2.0


def model(batch, scale):
    x = batch["x"]
    _, rows = xt.scan(lambda _, n: (None, xt.asarray(TABLE)[n]), None, batch["ids"])
    exact = xt.jit(xt.matmul, reproducible=True)(rows, x)
    solved = xt.linalg.solve(rows + 4 * xt.eye(3), x)
    return {
        "kept": [x * scale, (x + 2**23) - 2**23],
        "sums": (exact, xt.cumsum(xt.sort(x)), None),
        "solved": solved,
        "erf": xt.erf(x.astype("float64")),
    }
