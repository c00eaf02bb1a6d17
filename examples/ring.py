"""Several producers, one consumer, and a ring of shared buffers that are reused.

    python examples/ring.py --producers 2 --rate 400

A Queue allocates new shared memory for every tensor and copies into it. Here the buffers are shared once, a
producer writes straight into one, and only its number travels. Producers wait when all are in use, so memory
stays bounded however slow the consumer is.
"""

import argparse
import queue
import time

import torch
import torch.multiprocessing as mp

FRAME = (720, 1280, 3)


def produce(buffers, free, full, stop, frames, interval):
    torch.set_num_threads(1)
    picture = torch.rand(FRAME)  # stands in for a camera or a decoder
    due = time.perf_counter()
    try:
        for number in range(frames):
            while True:
                if stop.is_set() or not mp.parent_process().is_alive():
                    return
                try:
                    slot = free.get(timeout=0.1)  # back-pressure
                    break
                except queue.Empty:
                    continue
            buffers[slot].copy_(picture)
            buffers[slot, -1, -1] = number
            full.put((slot, number))
            due += interval
            time.sleep(max(0, due - time.perf_counter()))
    except KeyboardInterrupt:
        pass  # the consumer has it too, and stops us all


def receive(producers, frames, interval=0.0):
    """Yields (number, frame). A frame is valid until the next one is asked for: clone it to keep it."""
    context = mp.get_context("spawn")
    buffers = torch.zeros(2 * producers + 2, *FRAME).share_memory_()
    free, full, stop = context.Queue(), context.Queue(), context.Event()
    for slot in range(len(buffers)):
        free.put(slot)
    arguments = buffers, free, full, stop, frames, interval
    processes = [context.Process(target=produce, args=arguments) for _ in range(producers)]
    for process in processes:
        process.start()
    try:
        left = producers * frames
        while left:
            try:
                slot, number = full.get(timeout=0.1)
            except queue.Empty:
                if any(process.exitcode for process in processes):
                    raise RuntimeError("a producer died") from None
                continue
            yield number, buffers[slot]
            free.put(slot)
            left -= 1
    finally:
        stop.set()
        for process in processes:
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--producers", type=int, default=2)
    parser.add_argument("--frames", type=int, default=1000, help="from each producer")
    parser.add_argument("--rate", type=float, help="frames a second from all together; flat out if not given")
    options = parser.parse_args()
    torch.set_num_threads(1)
    interval = options.producers / options.rate if options.rate else 0.0
    times = []
    for number, frame in receive(options.producers, options.frames, interval):
        if frame[-1, -1, 0] != number or not frame.sum() > 0:  # reads all of it
            raise RuntimeError(f"frame {number} is not what was sent")
        times.append(time.perf_counter())
    middle = times[len(times) // 4 : -(len(times) // 4) or None]  # producers start and end apart
    print(f"{len(times)} frames, {len(middle) / (middle[-1] - middle[0] or 1):.0f} a second")


if __name__ == "__main__":
    main()
