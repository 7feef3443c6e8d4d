"""A script with and without races between CUDA streams, for `ehs-repro exec --races`.

Exactly the lines that end in a "races" comment must be reported as the later access of a race.
"""

import queue
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import triton
import triton.language as tl

main, side = torch.cuda.current_stream(), torch.cuda.Stream()


@triton.jit
def fill_front(out):
    tl.store(out + tl.arange(0, 4), 1.0)


def read_on_the_side(part=slice(None)):
    torch.cuda.synchronize()
    values = torch.ones(8, device="cuda")
    side.wait_stream(main)
    with side:
        values[part].sum()
    return values


kept = read_on_the_side()
kept.zero_()  # races

kept = read_on_the_side()
main.wait_stream(side)
kept.zero_()

kept = read_on_the_side(slice(4, None))
kept[:4] = 0
fill_front[1,](kept)
kept[torch.tensor([3], device="cuda")] = 0
fill_front[1,](kept[4:])  # races

kept = read_on_the_side()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    kept.add_(1)  # races
with side:
    kept.sum()
graph.replay()

kept = read_on_the_side()
torch.ops._C.rms_norm(kept[None], torch.ones(1, 8, device="cuda"), None, 1e-6)  # races

read_on_the_side().record_stream(side)
torch.empty(8, device="cuda")
freed = torch.ones(8, device="cuda")
side.wait_stream(main)
with side:
    freed.sum()
del freed
torch.empty(8, device="cuda")  # races


def copy_out_and_free():
    torch.cuda.synchronize()
    values = torch.ones(8, device="cuda")
    side.wait_stream(main)
    with side:
        copy = values.to("cpu", non_blocking=True)
    return copy


copy_out_and_free()
torch.empty(8, device="cuda")
copied = copy_out_and_free()
torch.empty(8, device="cuda")  # races
torch.cuda.synchronize()

host = torch.zeros(8, pin_memory=True)
array = host.numpy()
kept.copy_(host, non_blocking=True)
array.sum()
array[2] = 1  # races
host[3] = 1  # races
main.synchronize()
host.fill_(2)

host.copy_(kept, non_blocking=True)
done = main.record_event()
array.tolist()  # races
(waiter := threading.Thread(target=done.synchronize)).start()
waiter.join()
array.tolist()

# Iterating over a matrix only takes views of its rows. The read comes when a row is used.
host.copy_(kept, non_blocking=True)
first_row, second_row = array.reshape(2, 4)
first_row.tolist()  # races
list(second_row)  # races
main.synchronize()
second_row.tolist()


def synchronize_and_linger():
    done.synchronize()
    synchronized.set()
    synchronized.clear()
    lingering.append(True)
    release.wait()
    finished.set_result(result=None)


host.copy_(kept, non_blocking=True)
done = main.record_event()
synchronized, release, finished, lingering = threading.Event(), threading.Event(), Future(), []
(waiter := threading.Thread(target=synchronize_and_linger)).start()
while not lingering:
    time.sleep(0.01)
waiter.join(timeout=0)
synchronized.wait(timeout=0)
array.max()  # races
release.set()
finished.result()
array.max()

host.copy_(kept, non_blocking=True)
with ThreadPoolExecutor(1) as pool:
    waited = pool.submit(main.record_event().synchronize)
    while not waited.done():
        time.sleep(0.01)
    array.min()


def fill_on_the_side(inbox, outbox):
    with side:
        inbox.get().fill_(1)
    outbox.put(None)


# The thread starts first, so only the queue can tell it that the main thread has waited.
inbox, outbox = queue.SimpleQueue(), queue.SimpleQueue()
threading.Thread(target=fill_on_the_side, args=(inbox, outbox)).start()
kept.zero_()
main.synchronize()
inbox.put(kept)
outbox.get()
torch.cuda.synchronize()
