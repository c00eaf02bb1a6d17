import cv2


def init_worker(worker_id: int) -> None:
    cv2.setNumThreads(0)  # OpenCV's threads would fight for cores.
