"""What the caches share: one store, the `--cache` option, and the means to notice a change.

This folder is no remedy itself. The remedies that subclass `base.Cache` print these files with their own:

    printed_shared_file.py   has a file that a machine's workers and ranks share, in memory or on a disk.
    printed_store.py         keeps a hash table of bounded size in that file.
    printed_sharing.py       has the base class of the wrappers, which passes the store to new workers.
    printed_entries.py       keeps a value together with the versions of the files that it came from.
    printed_values.py        turns a value into bytes and back, with its class, dtype and strides.
    printed_versions.py      tells one version of a file from the next.
    printed_files.py         notes the files that a call uses, and says later whether they are the same.
    printed_changes.py       warns that a library no longer has a name that is relied on.
    printed_state.py         makes a digest of an object, its code and that code's globals.

printed_decorator.py puts the same pieces around a function of the user's, for `loadertune decorator`.
"""
