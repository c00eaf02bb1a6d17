"""The dataset offers a way to change its samples, which a training script would use and workers would miss.

With a TARGET or a live object there is no script to read. So a method such as `set_size` is taken to be
called between epochs, as `set_epoch` is, and a model that is ready to train is taken to be trained.
"""
