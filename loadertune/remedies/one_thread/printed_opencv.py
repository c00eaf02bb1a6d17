import cv2


def init_worker(worker_id: int) -> None:
    cv2.setNumThreads(0)  # no thread pool in each worker
