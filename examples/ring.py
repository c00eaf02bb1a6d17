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


def wait_for_free_slot(free, stop):
    """Returns the number of a buffer that is free to write, or None if the consumer has stopped or died."""
    while not stop.is_set() and mp.parent_process().is_alive():
        try:
            return free.get(timeout=0.1)
        except queue.Empty:
            continue
    return None


def produce(buffers, free, full, stop, frames, interval):
    """Writes a frame into a free buffer every `interval` seconds, and sends the buffer's number to `full`."""
    torch.set_num_threads(1)
    picture = torch.rand(FRAME)  # This stands in for a camera or a decoder.
    next_frame_at = time.perf_counter()
    try:
        for number in range(frames):
            slot = wait_for_free_slot(free, stop)
            if slot is None:
                return
            buffers[slot].copy_(picture)
            buffers[slot, -1, -1] = number  # The last pixel lets the consumer check that it has this frame.
            full.put((slot, number))
            next_frame_at += interval
            time.sleep(max(0, next_frame_at - time.perf_counter()))
    except KeyboardInterrupt:
        pass  # The consumer gets the same Ctrl-C, and stops every producer.


def receive(producers, frames, interval=0.0):
    """Starts the producers, and yields `(number, frame)` for every frame that they send.

    A frame's buffer is reused as soon as you ask for the next frame, so clone a frame to keep it.
    """
    context = mp.get_context("spawn")
    buffers = torch.zeros(2 * producers + 2, *FRAME).share_memory_()
    free = context.Queue()  # This holds the numbers of the buffers that a producer may write.
    full = context.Queue()  # This holds the numbers of the buffers that the consumer may read.
    stop = context.Event()
    for slot in range(len(buffers)):
        free.put(slot)
    arguments = buffers, free, full, stop, frames, interval
    processes = [context.Process(target=produce, args=arguments) for _ in range(producers)]
    for process in processes:
        process.start()
    try:
        frames_left = producers * frames
        while frames_left:
            try:
                slot, number = full.get(timeout=0.1)
            except queue.Empty:
                if any(process.exitcode for process in processes):
                    raise RuntimeError("a producer died") from None
                continue
            yield number, buffers[slot]
            free.put(slot)
            frames_left -= 1
    finally:
        stop.set()
        for process in processes:
            process.join()


def frames_per_second(arrival_times):
    """Returns the rate over the middle half of the run, since producers start and end at different times."""
    quarter = len(arrival_times) // 4
    middle = arrival_times[quarter : len(arrival_times) - quarter]
    seconds = middle[-1] - middle[0]
    if seconds == 0:
        seconds = 1  # A single frame has no rate to measure.
    return len(middle) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--producers", type=int, default=2)
    parser.add_argument("--frames", type=int, default=1000, help="from each producer")
    parser.add_argument("--rate", type=float, help="frames a second from all together; flat out if not given")
    options = parser.parse_args()
    torch.set_num_threads(1)
    interval = options.producers / options.rate if options.rate else 0.0
    arrival_times = []
    for number, frame in receive(options.producers, options.frames, interval):
        has_its_number = frame[-1, -1, 0] == number
        has_a_picture = frame.sum() > 0  # This reads the whole frame, as real work would.
        if not (has_its_number and has_a_picture):
            raise RuntimeError(f"frame {number} is not what was sent")
        arrival_times.append(time.perf_counter())
    print(f"{len(arrival_times)} frames, {frames_per_second(arrival_times):.0f} a second")


if __name__ == "__main__":
    main()
