"""Keeps experiment trackers from recording the few steps of a tuning as a training run."""

from pathlib import Path

NAMES = ("W&B", "MLflow", "Comet", "Neptune", "ClearML", "SwanLab")


def switched_off(scratch: Path) -> dict[str, str]:
    """Return environment variables that turn the trackers off, or send their records to `scratch`."""
    return {
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'mlflow.db'}",  # MLflow cannot be switched off.
        "MLFLOW_RUN_ID": "",
        "MLFLOW_EXPERIMENT_ID": "",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_OFFLINE_DIRECTORY": str(scratch),
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
    }
