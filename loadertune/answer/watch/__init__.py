"""`loadertune watch` really trains, changes nothing, and reports how long training waited for its loaders.

1. command.py starts the script as a child, in the way that `exec` does, and child.py waits for it.
2. In each training process, recorder.py times the loaders, and keeps the figures in the files of records.py.
3. Once the script has ended, summary.py adds those up and report.py words them. If torchrun has started one
   `watch` for each rank, ranks.py first gathers their figures.

Only recorder.py and identity.py run in the training processes and import torch.
"""
