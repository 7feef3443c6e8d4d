"""What the virtual GPU claims of CUDA. It needs torch alone, and holds on a real GPU too:

python tests/scripts/cuda_behaviour.py
"""

import subprocess
import sys
import unittest

import torch

SYNCS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x[0] > 0),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def numbers(*values):
    return torch.tensor(values, device="cuda")


def is_refused(name):
    x = numbers(1.0, 2.0)
    SYNCS[name](x)
    try:
        captured(lambda: SYNCS[name](x))
    except RuntimeError:
        return True
    return False


class CudaBehaviour(unittest.TestCase):
    def test_replay_reads_and_writes_the_captured_buffers(self):
        x = numbers(1.0, 2.0)
        graph, y = captured(lambda: (x * 2 + 1)[1:])
        x.copy_(numbers(5.0, 7.0))
        graph.replay()
        self.assertEqual(y.tolist(), [15.0])

    def test_python_does_not_run_at_replay(self):
        state = {"x": numbers(1.0), "factor": 2}
        kept_alive = state["x"]
        graph, y = captured(lambda: state["x"] * state["factor"])
        state.update(x=numbers(100.0), factor=3)
        graph.replay()
        self.assertEqual(y.item(), 2 * kept_alive.item())

    def test_capture_runs_nothing(self):
        x = numbers(0.0)
        graph, _ = captured(lambda: x.add_(1))
        self.assertEqual(x.item(), 0)
        graph.replay()
        graph.replay()
        self.assertEqual(x.item(), 2)

    def test_conversions_are_replayed_in_inference_mode(self):
        with torch.inference_mode():
            x = torch.zeros(2, 2, device="cuda")
            graph, y = captured(lambda: x.t().contiguous().to(torch.bfloat16))
            x[0, 1] = 3
            graph.replay()
        self.assertEqual(y.tolist(), [[0, 0], [3, 0]])

    def test_a_custom_op_replays_its_kernels_and_not_its_python(self):
        calls = []
        library = torch.library.Library("behaviour", "DEF")
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: calls.append(1) or x * 2, "CompositeExplicitAutograd")
        x = numbers(1.0)
        graph, y = captured(lambda: torch.ops.behaviour.double(x))
        x.fill_(4)
        graph.replay()
        self.assertEqual((y.item(), calls), (8, [1]))

    def test_index_minus_one_is_the_last_row(self):
        cache, slots, row = numbers(1.0, 2.0, 3.0), numbers(-1), numbers(9.0)
        graph, _ = captured(lambda: cache.index_put_((slots,), row))
        graph.replay()
        self.assertEqual(cache.tolist(), [1, 2, 9])

    def test_capturing_is_reported(self):
        x = numbers(1.0)
        _, (during, _) = captured(lambda: (torch.cuda.is_current_stream_capturing(), x + 1))
        self.assertEqual((during, torch.cuda.is_current_stream_capturing()), (True, False))

    def test_capture_refuses_a_host_sync(self):
        for name in SYNCS:
            with self.subTest(name):
                if torch.empty(0, device="cuda").device.type == "cpu":
                    self.assertTrue(is_refused(name))
                else:  # A failed capture spoils a real context, so each gets a process.
                    self.assertEqual(
                        subprocess.call([sys.executable, __file__, "--refuse", name]), 0
                    )

    def test_a_transfer_is_a_copy(self):
        host = torch.zeros(1, pin_memory=True)
        device = host.to("cuda", non_blocking=True)
        back = device.cpu()
        torch.cuda.synchronize()
        host += 1
        device += 2
        self.assertEqual((host.item(), device.item(), back.item()), (1, 2, 0))

    def test_an_event_orders_two_streams(self):
        x, side, ready = numbers(1.0), torch.cuda.Stream(), torch.cuda.Event()
        x += 1
        ready.record()
        side.wait_event(ready)
        with torch.cuda.stream(side):
            y = x * 2
        side.synchronize()
        self.assertEqual((y.item(), ready.query()), (4, True))

    def test_a_default_device_applies_to_factories(self):
        with torch.device("cuda"):
            self.assertTrue(torch.ones(1).is_cuda)
        with torch.device("meta"):
            self.assertTrue(torch.ones(1).is_meta)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--refuse"]:
        sys.exit(not is_refused(sys.argv[2]))
    unittest.main()
