import concurrent.futures
import socket

import numpy as np
import pytest
from support import assert_bits, run_python

import xtensor as xt


@pytest.mark.long
def test_leaves_go_where_those_of_like_live(tmp_path):
    script = """
        import sys, numpy as np, xtensor as xt
        path, grid = sys.argv[1], np.arange(32.0).reshape(4, 8)
        square, line = xt.Mesh({"data": 2, "model": 2}), xt.Mesh({"data": 4})
        xt.save(path, [xt.shard(grid, square, "data", "model"), xt.shard(xt.asarray(1.5), square)])
        for like in (
            [xt.shard(grid * 0, line, None, "data"), xt.shard(xt.asarray(0.0), line)],
            xt.device_put([grid * 0, 0.0], "cpu:1"),
        ):
            loaded = xt.load(path, like=like)
            assert [x.sharding for x in loaded] == [x.sharding for x in like]
            assert (np.asarray(loaded[0]) == grid).all() and float(loaded[1]) == 1.5 and loaded[1].weak_type
        assert {x.device for x in xt.load(path, like=like, device=line)} == {line}
        uncommitted, _ = xt.load(path, like=[xt.asarray(grid), 0.0])
        assert str((uncommitted + loaded[0]).device) == "cpu:1"

        before = [xt.memory_stats(device)["bytes_in_use"] for device in xt.devices()]
        (batch,) = xt.prefetch([grid], device=xt.Sharding(line, "data"))
        assert batch.sharding == xt.Sharding(line, "data")
        assert [xt.memory_stats(device)["bytes_in_use"] - n for device, n in zip(xt.devices(), before)] == [64] * 4
    """
    run_python(script, tmp_path / "state", XT_CPU_DEVICES="4", XT_DEVICE="cpu")


@pytest.mark.long
def test_two_processes_save_one_file_and_fail_together(tmp_path):
    script = """
        import os, sys, numpy as np, xtensor as xt
        address, index = sys.argv[2], int(sys.argv[3])
        os.chdir(sys.argv[1])
        xt.distributed.initialize(address, 2, index)
        state = {"rows": xt.distributed.shard_local(np.full(2, index), xt.Mesh({"data": 2}), "data")}
        xt.save("shared", state)
        assert xt.distributed.gather(xt.load("shared", like=state))["rows"].tolist() == [0, 0, 1, 1]
        xt.save(f"own{index}", {"index": index})
        try:
            xt.save("shared/impossible", state)
        except xt.CheckpointError:
            print("refused")
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda n: run_python(script, tmp_path, address, n, XT_DEVICE="cpu"), range(2)))
    assert all("refused" in result.stdout for result in results)
    assert_bits(xt.load(tmp_path / "shared")["rows"], np.array([0, 0, 1, 1]))
    assert xt.load(tmp_path / "own1") == {"index": 1}
