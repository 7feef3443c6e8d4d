"""The CUDA behaviour that the virtual GPU emulates.

These tests need only torch, and are written to pass on a real GPU too:

python tests/virtual_gpu/test_cuda_behaviour.py
"""

import copy
import subprocess
import sys
import unittest

import torch

SYNCS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x[0] > 0),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "to": lambda x: x.to("cpu"),
    "copy": lambda x: torch.empty(2).copy_(x),
    "upload": lambda x: torch.ones(2).cuda(),
    "list index": lambda x: x[[0, 1]],
    "repeat": lambda x: x.repeat_interleave(x.long()),
    "where": lambda x: torch.where(x > 0),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


IS_VIRTUAL = "virtual" in torch.cuda.get_device_name()


def captured(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = work()
    return graph, result


def cuda_tensor(*values):
    return torch.tensor(values, device="cuda")


def is_refused(name):
    """Return True if capturing the named synchronizing operation in a CUDA graph raises."""
    x = cuda_tensor(1.0, 2.0)
    SYNCS[name](x)
    try:
        captured(lambda: SYNCS[name](x))
    except RuntimeError:
        return True
    return False


class CudaBehaviour(unittest.TestCase):
    def test_replay_reads_and_writes_the_captured_buffers(self):
        x = cuda_tensor(1.0, 2.0)
        graph, y = captured(lambda: (x * 2 + 1)[1:])
        x.copy_(cuda_tensor(5.0, 7.0))
        graph.replay()
        self.assertEqual(y.tolist(), [15.0])

    def test_python_does_not_run_at_replay(self):
        state = {"x": cuda_tensor(1.0), "factor": 2}
        kept_alive = state["x"]
        graph, y = captured(lambda: state["x"] * state["factor"])
        state.update(x=cuda_tensor(100.0), factor=3)
        graph.replay()
        self.assertEqual(y.item(), 2 * kept_alive.item())

    def test_capture_runs_nothing(self):
        x = cuda_tensor(0.0)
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
        x = cuda_tensor(1.0)
        graph, y = captured(lambda: torch.ops.behaviour.double(x))
        x.fill_(4)
        graph.replay()
        self.assertEqual((y.item(), calls), (8, [1]))

    def test_index_minus_one_is_the_last_row(self):
        cache, slots, row = cuda_tensor(1.0, 2.0, 3.0), cuda_tensor(-1), cuda_tensor(9.0)
        graph, _ = captured(lambda: cache.index_put_((slots,), row))
        graph.replay()
        self.assertEqual(cache.tolist(), [1, 2, 9])

    def test_capturing_is_reported(self):
        x = cuda_tensor(1.0)
        _, (during, _) = captured(lambda: (torch.cuda.is_current_stream_capturing(), x + 1))
        self.assertEqual((during, torch.cuda.is_current_stream_capturing()), (True, False))

    def test_capture_refuses_a_host_sync(self):
        for name in SYNCS:
            with self.subTest(name):
                if IS_VIRTUAL:
                    self.assertTrue(is_refused(name))
                else:  # A failed capture corrupts a real CUDA context, so use a subprocess.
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

    def test_every_way_to_move_a_tensor_copies(self):
        moves = (
            lambda x, side: x.to(side),
            lambda x, side: x.to(torch.device(side), non_blocking=True),
            lambda x, side: x.to(torch.zeros(1, device=side)),
            lambda x, side: x.cuda() if side == "cuda" else x.cpu(),
            lambda x, side: torch.as_tensor(x, device=side),
            lambda x, side: torch.empty(1, device=side).copy_(x),
        )
        for move in moves:
            for here, there in (("cpu", "cuda"), ("cuda", "cpu")):
                source = torch.zeros(1, device=here)
                moved = move(source, there)
                torch.cuda.synchronize()
                source += 1
                self.assertEqual((moved.device.type, moved.item()), (there, 0))

    def test_moving_a_tensor_to_its_own_device_returns_it(self):
        x, host, pinned = cuda_tensor(1.0), torch.ones(1), torch.ones(1, pin_memory=True)
        for same in (x.cuda(), x.to("cuda"), x.to(x.device, non_blocking=True), x.to(0)):
            self.assertIs(same, x)
        self.assertIs(host.cpu(), host)
        self.assertIs(pinned.pin_memory(), pinned)

    def test_derived_tensors_keep_their_device(self):
        x = cuda_tensor(1.0, 2.0)
        for made in (x + 1, x[1:], x.clone(), x.new_ones(1), torch.zeros_like(x), copy.deepcopy(x)):
            self.assertEqual((made.is_cuda, str(made.device)), (True, "cuda:0"))
        self.assertFalse(torch.zeros_like(x, device="cpu").is_cuda)
        self.assertRaises(TypeError, x.numpy)

    def test_is_pinned_depends_on_the_address(self):
        pinned = torch.zeros(4, pin_memory=True)
        download = cuda_tensor(1.0).to("cpu", non_blocking=True)
        for tensor in (pinned, pinned[1:], torch.from_numpy(pinned.numpy()[2:]), download):
            self.assertTrue(tensor.is_pinned())
        for tensor in (torch.zeros(4), pinned.clone(), pinned + 1, cuda_tensor(1.0).cpu()):
            self.assertFalse(tensor.is_pinned())

    def test_mixing_host_and_device_tensors_raises(self):
        x, host, index = cuda_tensor(1.0, 2.0), torch.ones(2), cuda_tensor(0)
        mixed_operations = (
            lambda: x + host,
            lambda: host + x,
            lambda: host.pin_memory() * x,
            lambda: x @ host,
            lambda: torch.cat([x, host]),
            lambda: host[index],
            lambda: torch.tensor(1.0).add_(x[0]),
            lambda: torch.add(x, x, out=host),
            lambda: x.index_select(0, index.cpu()),
            lambda: torch.rand(1, device="cuda", generator=torch.Generator()),
        )
        for operation in mixed_operations:
            self.assertRaises(RuntimeError, operation)

    def test_host_scalars_and_indices_are_allowed_with_device_tensors(self):
        x = cuda_tensor(1.0, 2.0)
        self.assertEqual((x * torch.tensor(3.0)).tolist(), [3, 6])
        self.assertEqual(x[torch.tensor([1, 0])].tolist(), [2, 1])

    def test_outputs_and_tensors_are_resized(self):
        x, out = cuda_tensor(1.0, 2.0), torch.empty(0, device="cuda")
        self.assertEqual(torch.mul(x, 2, out=out).tolist(), [2, 4])
        self.assertEqual(x.resize_(5)[:2].tolist(), [1, 2])
        self.assertEqual(x.new_empty(0).set_(out.untyped_storage(), 1, (1,)).tolist(), [4])

    def test_device_has_its_own_random_generator(self):
        def random_values(seed):
            generator = torch.Generator(device="cuda").manual_seed(seed)
            return torch.rand(4, device="cuda", generator=generator).tolist()

        self.assertEqual(random_values(1), random_values(1))
        self.assertNotEqual(random_values(1), random_values(2))
        host_state = torch.get_rng_state()
        torch.cuda.manual_seed(1)
        self.assertEqual(torch.rand(4, device="cuda").tolist(), random_values(1))
        self.assertTrue(torch.equal(torch.get_rng_state(), host_state))

    def test_output_is_undefined_before_the_first_replay(self):
        x = cuda_tensor(3.25)
        graph, y = captured(lambda: x * 7)
        self.assertNotEqual(y.item(), 22.75)
        graph.replay()
        self.assertEqual(y.item(), 22.75)

    def test_addresses_and_shapes_are_frozen(self):
        weight, rows = cuda_tensor(1.0), cuda_tensor(1.0, 2.0)
        kept_alive = weight.data
        graph, y = captured(lambda: weight * rows)
        weight.data = cuda_tensor(50.0)
        rows.unsqueeze_(1)
        graph.replay()
        self.assertEqual(y.tolist(), [kept_alive.item(), 2])

    def test_host_work_runs_during_capture_and_not_at_replay(self):
        x, host, scalar = cuda_tensor(1.0), torch.tensor([1, 4]), torch.tensor(2.0)
        graph, y = captured(lambda: x * host.add_(1).tolist()[1] * host.numpy()[0] * scalar)
        scalar += 100
        graph.replay()
        self.assertEqual((y.item(), host.tolist()), (20, [2, 5]))

    def test_a_captured_copy_reads_and_writes_pinned_memory_at_replay(self):
        source, destination = (torch.zeros(1, pin_memory=True) for _ in range(2))
        graph, _ = captured(lambda: destination.copy_(source.cuda(non_blocking=True) + 1, True))
        source += 5
        graph.replay()
        torch.cuda.synchronize()
        self.assertEqual(destination.item(), 6)

    def test_graphs_in_one_pool_share_what_was_freed(self):
        x, pool = torch.ones(1 << 20, device="cuda"), torch.cuda.graph_pool_handle()
        first, address = captured(lambda: (x * 2).data_ptr(), pool)
        second, y = captured(lambda: x * 3, pool)
        _, elsewhere = captured(lambda: x * 4)
        self.assertEqual((y.data_ptr() == address, elsewhere.data_ptr() == address), (True, False))
        second.replay()
        first.replay()
        self.assertEqual(y[0].item(), 2)

    def test_a_capture_spreads_only_to_a_stream_that_waits_on_it(self):
        joined, independent, side = cuda_tensor(0.0), cuda_tensor(0.0), torch.cuda.Stream()

        def fork_and_join():
            with torch.cuda.stream(side):
                independent.add_(1)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                joined.add_(1)
            torch.cuda.current_stream().wait_stream(side)

        graph, _ = captured(fork_and_join)
        graph.replay()
        graph.replay()
        self.assertEqual((joined.item(), independent.item()), (2, 1))

    @unittest.skipUnless(IS_VIRTUAL, "a GPU leaves whatever was there")
    def test_uninitialised_memory_is_poisoned(self):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            self.assertTrue(torch.empty(3, dtype=dtype, device="cuda").isnan().all())
        self.assertGreater(torch.empty_like(cuda_tensor(1)).item(), 1 << 40)

    def test_compiled_code_takes_device_tensors(self):
        compiled = torch.compile(lambda x: x * torch.ones(2, device=x.device) + 1, fullgraph=True)
        self.assertEqual(compiled(cuda_tensor(1.0, 2.0)).tolist(), [2, 3])

    def test_an_event_orders_two_streams(self):
        x, side, ready = cuda_tensor(1.0), torch.cuda.Stream(), torch.cuda.Event()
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
