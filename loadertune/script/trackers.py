"""The variables that keep experiment trackers from recording our few steps as a run."""

from pathlib import Path

NAMES = ("W&B", "MLflow", "Comet", "Neptune", "ClearML", "SwanLab")


def switched_off(scratch: Path) -> dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'mlflow.db'}",  # it has no switch
        "MLFLOW_RUN_ID": "",
        "MLFLOW_EXPERIMENT_ID": "",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_OFFLINE_DIRECTORY": str(scratch),
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
    }
