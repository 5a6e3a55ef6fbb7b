"""The function of version3.xtr."""

import numpy as np

import xtensor as xt

TABLE = np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 4)
KERNEL = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 4, 2)
OPTIONS = {"varying": {"ids": ("batch", "length")}, "buckets": {"batch": (1, 4), "length": (8, 16)}}


def features(ids, place):
    x = xt.asarray(TABLE)[ids]
    windows = xt.nn.conv(x, KERNEL, stride=2, padding="valid")
    return {"windows": windows, "mean": x.mean(axis=1), "picked": xt.log(x[:, place, 0] + 0.5)}
